"""Which ONNX operators are accepted, in which forms, and how each becomes Relax."""
