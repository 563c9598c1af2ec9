"""Turns an ONNX model into a graph of primitives."""
