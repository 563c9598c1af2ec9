"""The schedule space for GPUs."""
