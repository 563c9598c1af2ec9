"""Writes a job's files."""

from pathlib import Path

from tunefleet.cli.options import command_line
from tunefleet.client.attachment import Attachment


def save(cluster: Attachment, job_id: str, folder: Path) -> list[str]:
    """Returns their names."""
    again = command_line(cluster.settings, "export", job_id, "--out", "DIR")
    remedy = f"run {again} with another folder"
    return cluster.call(lambda connection: connection.export_to(job_id, folder, remedy))
