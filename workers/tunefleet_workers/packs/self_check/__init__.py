"""A check of the measuring path, for a host that has never run it."""
