"""Every read and write, by name. What to ask for, and when, is the services' to decide."""
