"""Options that several commands share, and the server that they lead to."""

import os
import shlex
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Annotated

import typer

from tunefleet.client.servers import require_server
from tunefleet.core import catalog
from tunefleet.errors import BadInput, TunefleetError
from tunefleet.service.settings import Settings, load_settings

_COMPLETED_JOBS = 20


def complete_workload(incomplete: str) -> list[str]:
    """With no match, the shell offers files."""
    return [f"{name}:" for name in catalog.OPERATORS if incomplete and name.startswith(incomplete)]


def _complete_job(incomplete: str) -> list[str]:
    with suppress(TunefleetError), require_server(load_settings()) as connection:
        return [job.id for job in islice(connection.jobs(), _COMPLETED_JOBS)]
    return []


Server = Annotated[
    str | None,
    typer.Option(
        metavar="URL", help="The server. Default: TUNEFLEET_SERVER, else the cluster running here."
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else.")]
JobId = Annotated[
    str, typer.Argument(metavar="JOB", help="The job's id.", autocompletion=_complete_job)
]
Out = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="Where the files go. Default: tunefleet-out/<job id>."),
]
Plugins = Annotated[
    list[Path] | None,
    typer.Option(metavar="FILE.py", help="Python to run in every child of the job, or C to link."),
]
Replace = Annotated[bool, typer.Option("--overwrite", help="Replace FILE.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Write into a folder in use.")]


def require_writable(file: Path, overwrite: bool) -> None:
    if file.is_dir() or (file.exists() and not overwrite):
        raise BadInput(f"{file} exists; choose another name, or give --overwrite to replace a file")
    if not os.access(file.parent, os.W_OK):
        raise BadInput(f"{file} cannot be written; choose a folder that exists and is yours")


def names_a_folder(job_or_folder: str) -> bool:
    return (path := Path(job_or_folder)).exists() or path.name != job_or_folder


def command_line(settings: Settings, *words: str) -> str:
    """A command to advise, which reaches the same server as this one."""
    server = ("--server", settings.server) if settings.server else ()
    return f"`tunefleet {shlex.join([*words, *server])}`"


def client_settings(context: typer.Context, server: str | None) -> Settings:
    """`--server` may come before the command or after it."""
    return load_settings(server=server or context.obj)
