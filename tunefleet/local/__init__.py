"""The whole cluster on one host."""
