"""The measure worker: it owns one device, and verifies and times trials on it."""
