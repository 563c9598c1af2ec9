"""Which ONNX operators are accepted, in which forms, and the primitives that each becomes."""
