"""The schedule space for CPUs."""
