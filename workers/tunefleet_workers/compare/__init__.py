"""`tunefleet compare`: races two exports on this host."""
