"""The embedded cluster of a command that finds no other."""

import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tunefleet.cli.streams import say
from tunefleet.client.attachment import Attachment
from tunefleet.client.servers import own_cpu_class
from tunefleet.errors import TunefleetError
from tunefleet.host.gpus import HostGpu
from tunefleet.local import devices
from tunefleet.local.cluster import LocalCluster
from tunefleet.service.settings import Settings


@contextmanager
def own_cluster(settings: Settings, device: str = "cpu") -> Iterator[Callable[[], None]]:
    """A `Starter`. After Ctrl-C it stops at once, and a `tune` that was using it takes over."""
    own = settings.model_copy(update={"host": "127.0.0.1", "port": 0})
    # Elsewhere, the cluster itself says what to do.
    measured = devices.for_job(settings, device) if sys.platform == "linux" else []
    if not any(isinstance(each, HostGpu) for each in measured):
        # Trying a compiler would hold up the start.
        own.cuda_compiler = "none"
    with LocalCluster(own, measured, temporary=True) as cluster:
        cluster.wait_until_ready()
        try:
            yield cluster.check
        except TunefleetError:
            _stay_for_visitors(cluster)
            raise
        _stay_for_visitors(cluster)


def own_class(cluster: Attachment, device: str) -> str | None:
    """What a kind of device means in a cluster that this command has started, if it has."""
    if not cluster.is_own:
        return None
    if device.lower() in ("cpu", "llvm"):
        return own_cpu_class(cluster.connection, cluster.settings)
    return devices.gpu_class(device) or device


def take_signals_as_ctrl_c() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # Under nohup it stays ignored.
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
        signal.signal(signal.SIGHUP, _hang_up)


def _hang_up(number: int, _: object) -> None:
    # A closing terminal and its shell each send one, and the second would cut the clean-up short.
    signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt


def _stay_for_visitors(cluster: LocalCluster) -> None:
    notices = ["Another command is using this cluster; it stops when that one is done."]

    def meanwhile() -> None:
        if notices:
            say(notices.pop())
        cluster.check()

    cluster.home.wait_for_visitors(meanwhile)
