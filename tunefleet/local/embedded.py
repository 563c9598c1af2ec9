"""A temporary cluster for a Python client, supervised by a process of its own.

A supervisor needs the main thread, signal handlers and orphans, which a library cannot ask of its
user's program. The cluster ends when its standard input does, however that program ends.
"""

import select
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from tunefleet.errors import BadInput, TunefleetError, Unreachable
from tunefleet.host import processes
from tunefleet.local import devices
from tunefleet.local.cluster import LocalCluster
from tunefleet.local.home import ClusterBusy
from tunefleet.service.settings import Settings, load_settings

_READY, _BUSY = "ready", "busy"
_CHECK_INTERVAL_S = 0.25
_STOP_WAIT_S = 10


@contextmanager
def embedded_cluster(settings: Settings) -> Iterator[Callable[[], None]]:
    """A `Starter`, whose check has nothing to do."""
    if sys.platform != "linux":
        raise BadInput("the services run only on Linux; use `docker compose up`, and give a server")
    supervisor = subprocess.Popen(
        processes.python_module(__name__),
        env=settings.as_environment(),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        # Ctrl-C, or a notebook's interrupt, then stops the waiting and not the cluster.
        start_new_session=True,
    )
    assert supervisor.stdin and supervisor.stdout
    try:
        if (answer := supervisor.stdout.readline().strip()) == _BUSY:
            raise ClusterBusy("another cluster took the home first")
        if answer != _READY:
            raise Unreachable(answer or "the embedded cluster did not start")
        yield lambda: None
    finally:
        supervisor.stdin.close()
        supervisor.stdout.close()
        # It stays longer if others are using it.
        with suppress(subprocess.TimeoutExpired):
            supervisor.wait(_STOP_WAIT_S)


def _supervise() -> None:
    settings = load_settings(host="127.0.0.1", port=0)
    measured = devices.for_cluster(settings, None, lambda _: None)
    if len(measured) == 1:
        # With no GPU, trying a compiler would only hold up the start.
        settings.cuda_compiler = "none"
    with LocalCluster(settings, measured, temporary=True) as cluster:
        cluster.wait_until_ready()
        print(_READY, flush=True)
        while not select.select([sys.stdin], [], [], _CHECK_INTERVAL_S)[0]:
            cluster.check()
        cluster.home.wait_for_visitors(cluster.check)


if __name__ == "__main__":
    with suppress(BrokenPipeError):
        try:
            _supervise()
        except TunefleetError as error:
            print(
                _BUSY if isinstance(error, ClusterBusy) else " ".join(str(error).split()),
                flush=True,
            )
