"""Linux process controls."""

import ctypes
import os
import signal
import sys
from contextlib import suppress

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def python_module(module: str, *arguments: str) -> list[str]:
    """The command that runs a module. `-P` keeps the working folder's files from shadowing it."""
    return [sys.executable, "-P", "-m", module, *arguments]


def die_with(parent_pid: int, death_signal: signal.Signals | None = None) -> None:
    """Have the kernel kill, or signal, this process when the thread that started it ends."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(death_signal or signal.SIGKILL), 0, 0, 0)
    if os.getppid() != parent_pid:
        os._exit(1)


def adopt_orphans() -> None:
    """Become the parent of orphaned descendants, since a container's init may not reap them."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def kill_group(leader_pid: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(leader_pid, signal.SIGKILL)


def reap_group(leader_pid: int) -> None:
    with suppress(ChildProcessError):
        while True:
            os.waitpid(-leader_pid, 0)
