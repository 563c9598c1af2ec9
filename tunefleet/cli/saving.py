"""Writes a job's files."""

from pathlib import Path

from tunefleet.cli.options import command_line
from tunefleet.client.attachment import Attachment
from tunefleet.formats import exports


def save(cluster: Attachment, job_id: str, folder: Path) -> list[str]:
    """Returns their names."""
    archive = cluster.call(lambda connection: connection.export(job_id))
    again = command_line(cluster.settings, "export", job_id, "--out", "DIR")
    return exports.write_export(archive, folder, f"run {again} with another folder")
