"""Writes a job's files."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tunefleet.cli.options import command_line
from tunefleet.cli.own_cluster import own_cluster
from tunefleet.client.attachment import Attachment
from tunefleet.client.connection import Connection
from tunefleet.client.servers import require_server
from tunefleet.service.settings import Settings


@contextmanager
def able_to_export(settings: Settings, job: str) -> Iterator[tuple[Connection, str]]:
    """With the job's id. Only an older release's kernels may need workers, to be checked again."""
    with require_server(settings) as connection:
        if not (found := connection.job(job)).awaits_recheck:
            yield connection, found.id
            return
    with Attachment(settings, own_cluster) as cluster:
        yield cluster.connection, found.id


def save(connection: Connection, settings: Settings, job_id: str, folder: Path) -> list[str]:
    """Returns their names."""
    again = command_line(settings, "export", job_id, "--out", "DIR")
    return connection.export_to(job_id, folder, f"run {again} with another folder")
