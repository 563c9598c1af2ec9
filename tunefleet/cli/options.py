"""Options that several commands share, and the server that they lead to."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from tunefleet.connection import Connection
from tunefleet.errors import Unreachable
from tunefleet.local.home import Home
from tunefleet.settings import Settings, load_settings

Server = Annotated[
    str | None,
    typer.Option(
        metavar="URL", help="The server. Default: TUNEFLEET_SERVER, else the cluster running here."
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else.")]
JobId = Annotated[str, typer.Argument(metavar="JOB", help="The job's id.")]
Out = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="Where the files go. Default: tunefleet-out/<job id>."),
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Write into a folder in use.")]


def client_settings(context: typer.Context, server: str | None) -> Settings:
    """`--server` may come before the command or after it."""
    return load_settings(server=server or context.obj)


@contextmanager
def find_server(settings: Settings) -> Iterator[Connection | None]:
    home, token = Home(settings), settings.token or settings.admin_token
    secret = token.get_secret_value() if token else None
    if settings.server is not None:
        # The home's token goes only to the home's own cluster.
        if secret is None and (local := home.running()) and _same(settings.server, local.url):
            secret = local.token
        with Connection(settings.server, secret) as connection:
            yield connection
        return
    with home.visit() as running:
        if running is None:
            yield None
            return
        secret = settings.token.get_secret_value() if settings.token else running.token
        with Connection(running.url, secret, use_proxy=False) as connection:
            yield connection


@contextmanager
def require_server(settings: Settings) -> Iterator[Connection]:
    with find_server(settings) as connection:
        if connection is None:
            raise Unreachable(
                f"no cluster is running in {settings.home}; start one with `tunefleet up`, "
                "or give --server"
            )
        yield connection


def _same(given: str, local: str) -> bool:
    address = given.removeprefix("http://").rstrip("/").replace("localhost:", "127.0.0.1:")
    return address == local.removeprefix("http://")
