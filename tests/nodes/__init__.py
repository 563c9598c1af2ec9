"""ONNX's own tests of single nodes. `make test-nodes` runs them."""
