"""Files that carry kernels, and the code to measure them, to a host with nothing installed."""
