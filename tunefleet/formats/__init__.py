"""The files that users bring and get: documents, job files, ONNX, stock databases, exports."""
