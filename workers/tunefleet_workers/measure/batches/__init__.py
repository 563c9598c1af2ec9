"""What a device does with each kind of batch. Each returns a line that says what came of it."""
