"""What a function computes, read from its structure and never from its name."""
