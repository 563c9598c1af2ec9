"""Building for CUDA, which needs no GPU."""
