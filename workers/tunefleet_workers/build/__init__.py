"""The build worker: it compiles a batch's traces, several at once."""
