"""Shares the cores with timings on behalf of a child whose steps may take minutes.

A step cannot give up its turn from inside native code. So a second process, the warden, holds the
turn, and stops the child whenever it lets a timing have the cores.
"""

import os
import signal
import time
from collections.abc import Sequence
from typing import NoReturn

from tunefleet.host import processes
from tunefleet.service.children.core_lock import CoreLock

_SLICE_S = 1.0


def submit_to_warden(lock: CoreLock, cores: Sequence[int], patience_s: float) -> None:
    """Returns in the first turn. The caller must lead its process group, and have no threads."""
    child, (stopped, has_stopped) = os.getpid(), os.pipe()
    if os.fork() == 0:
        try:
            processes.die_with(child)
            os.setpgid(0, 0)
            os.killpg(child, signal.SIGSTOP)
            os.close(has_stopped)
            _take_turns(child, lock, cores, patience_s)
        finally:
            processes.kill_group(child)
            os._exit(1)
    os.close(has_stopped)
    os.read(stopped, 1)
    os.close(stopped)


def _take_turns(group: int, lock: CoreLock, cores: Sequence[int], patience_s: float) -> NoReturn:
    def resume(*_: object) -> None:
        os.killpg(group, signal.SIGCONT)

    signal.signal(signal.SIGALRM, resume)
    while True:
        signal.setitimer(signal.ITIMER_REAL, patience_s)
        lock.acquire(cores, "shared")
        signal.setitimer(signal.ITIMER_REAL, 0)
        resume()
        time.sleep(_SLICE_S)
        os.killpg(group, signal.SIGSTOP)
        # A timing that waits has closed the gate, so it comes before the next turn.
        lock.release()
