"""Keeps builds and searches off the cores where a timing is being taken.

Each core has three bytes in one file. Byte locks work between containers that share the folder,
and the kernel frees them when their process dies.

- `work` is held shared by builds and searches, and exclusively by a timing.
- `gate` is passed on the way to `work`. A timing closes it first, so it waits only for the steps
  already running: shared locks alone would starve it.
- `device` is held by a measure worker for life, so that other work can go elsewhere.
"""

import fcntl
import os
from collections.abc import Iterable
from pathlib import Path

from tunefleet.errors import BadInput
from tunefleet.protocol.children import Turn

_GATE, _WORK, _DEVICE = range(3)


class CoreLock:
    """One for each process: closing any handle of the file drops all of a process's locks."""

    def __init__(self, folder: Path) -> None:
        flags = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._file = os.open(folder / "cores.lock", flags, 0o666)
        except OSError as error:
            raise BadInput(
                f"the core lock in {folder} cannot be opened ({error.strerror}); "
                "set another TUNEFLEET_LOCK_DIR"
            ) from None
        self._held: list[int] = []

    @property
    def held(self) -> bool:
        return bool(self._held)

    def acquire(self, cores: Iterable[int], turn: Turn) -> None:
        mode = fcntl.LOCK_EX if turn == "exclusive" else fcntl.LOCK_SH
        self._held = sorted(cores)
        for core in self._held:
            self._lock(core, _GATE, mode)
            self._lock(core, _WORK, mode)
            if turn == "shared":
                self._lock(core, _GATE, fcntl.LOCK_UN)

    def release(self) -> None:
        for core in reversed(self._held):
            self._lock(core, _WORK, fcntl.LOCK_UN)
            self._lock(core, _GATE, fcntl.LOCK_UN)
        self._held = []

    def mark_device(self, cores: Iterable[int]) -> None:
        for core in cores:
            self._lock(core, _DEVICE, fcntl.LOCK_SH)

    def spare_cores(self, cores: Iterable[int]) -> list[int]:
        """Those that no other process has marked as a device's."""
        spare = []
        for core in cores:
            try:
                self._lock(core, _DEVICE, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError:
                continue
            self._lock(core, _DEVICE, fcntl.LOCK_UN)
            spare.append(core)
        return spare

    def _lock(self, core: int, purpose: int, mode: int) -> None:
        fcntl.lockf(self._file, mode, 1, 3 * core + purpose)
