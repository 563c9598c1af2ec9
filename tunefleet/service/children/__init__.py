"""Supervised children: where all native and user code runs."""
