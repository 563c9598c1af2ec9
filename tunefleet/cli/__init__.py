"""The `tunefleet` command."""
