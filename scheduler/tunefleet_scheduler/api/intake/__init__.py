"""From a submitted job to its rows."""
