"""The HTTP API and the search loop."""
