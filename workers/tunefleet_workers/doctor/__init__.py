"""`tunefleet doctor`."""
