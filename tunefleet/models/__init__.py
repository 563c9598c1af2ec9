"""Turns a model into kernels to tune, and tuned kernels into one library."""
