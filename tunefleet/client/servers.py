"""Finds the server that a command or a client should talk to."""

from collections.abc import Iterator
from contextlib import contextmanager

from tunefleet.client.connection import Connection
from tunefleet.errors import Unreachable
from tunefleet.host.cores import device_cores
from tunefleet.local import reader
from tunefleet.local.home import Home, Running
from tunefleet.service.settings import Settings


@contextmanager
def find_server(settings: Settings) -> Iterator[tuple[Connection, Running | None] | None]:
    """With the record of the home's cluster, unless a server was named."""
    home, token = Home(settings), settings.token or settings.admin_token
    secret = token.get_secret_value() if token else None
    if settings.server is not None:
        # The home's token goes only to the home's own cluster.
        if secret is None and (local := home.running()) and _same(settings.server, local.url):
            secret = local.token
        with Connection(settings.server, secret) as connection:
            yield connection, None
        return
    with home.visit() as running:
        if running is None:
            yield None
            return
        secret = settings.token.get_secret_value() if settings.token else running.token
        with Connection(running.url, secret, use_proxy=False) as connection:
            yield connection, running


@contextmanager
def require_server(settings: Settings) -> Iterator[Connection]:
    """For what needs no worker. If the home's cluster is not running, its results are served."""
    with find_server(settings) as found:
        if found is not None:
            yield found[0]
        elif reader.has_results(settings):
            with reader.reading(settings) as (url, token), Connection(url, token, False) as own:
                yield own
        else:
            raise no_cluster(settings)


def no_cluster(settings: Settings) -> Unreachable:
    return Unreachable(
        f"no cluster is running in {settings.home}; start one with `tunefleet up`, or give --server"
    )


def _same(given: str, local: str) -> bool:
    address = given.removeprefix("http://").rstrip("/").replace("localhost:", "127.0.0.1:")
    return address == local.removeprefix("http://")


def own_cpu_class(connection: Connection, settings: Settings) -> str:
    """Of a cluster just started here. Its home may know others, from other cores or machines."""
    identity = settings.machine, list(device_cores(settings.cores))
    ours = [device for device in connection.devices() if (device.host, device.cores) == identity]
    return max(ours, key=lambda device: device.last_seen_at).device_class
