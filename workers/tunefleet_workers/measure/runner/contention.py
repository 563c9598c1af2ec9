"""How long this process's threads had to wait for their cores, as Linux counts it."""

from contextlib import suppress
from pathlib import Path

BUSY_ABOVE = 0.4
"""A thread that shares its core with one other program waits half of the time."""
_BUSY_THREAD = 0.2
"""Of the busiest thread's time. One that only wakes now and then says little."""


class Contention:
    """Counts from its creation."""

    def __init__(self) -> None:
        self._before = _by_thread()

    def share(self) -> float:
        """Of the time that a working thread wanted its core, for the one that fared worst."""
        spans = []
        for thread, (ran_ns, waited_ns) in _by_thread().items():
            ran_before, waited_before = self._before.get(thread, (0, 0))
            spans.append(
                (waited_ns - waited_before, ran_ns - ran_before + waited_ns - waited_before)
            )
        least_ns = _BUSY_THREAD * max((wanted for _, wanted in spans), default=0)
        return max((waited / wanted for waited, wanted in spans if wanted > least_ns), default=0)


def _by_thread() -> dict[str, tuple[int, int]]:
    found = {}
    for path in Path("/proc/self/task").glob("*/schedstat"):
        # The thread may have ended.
        with suppress(OSError):
            ran_ns, waited_ns, _ = map(int, path.read_text().split())
            found[path.parent.name] = ran_ns, waited_ns
    return found
