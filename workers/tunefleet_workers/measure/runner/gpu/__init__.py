"""The parts of the runner that only a GPU needs."""
