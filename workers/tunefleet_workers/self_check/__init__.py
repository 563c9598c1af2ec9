"""A check of the measuring path that can be carried to a host with nothing installed."""
