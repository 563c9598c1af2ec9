"""The steps that check a model's library against onnxruntime, and time the two."""
