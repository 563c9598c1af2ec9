"""Offline rounds: a job's next candidates, measured on a host that cannot reach the cluster."""
