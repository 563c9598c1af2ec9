"""The control loop: which task is searched next, what is sent, and when a job moves on."""
