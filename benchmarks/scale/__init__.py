"""`make bench-scale`: how the cluster bears more devices, more trials and more time."""
