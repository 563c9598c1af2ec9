"""What crosses from one process to another: jobs, views, queue messages, steps and tokens."""
