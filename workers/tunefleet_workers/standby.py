"""Keeps a worker that is unfit from its queue.

A slot holds one message at a time, so one that waits here takes no more. The scheduler sends the
message in hand again.
"""

import os
import select
from collections.abc import Callable, Iterator


class Standby:
    """Made before Celery forks, so that its pool processes learn of a shutdown."""

    def __init__(self) -> None:
        self._stopping = os.eventfd(0)
        self.before_leaving: list[Callable[[], None]] = []

    def stop(self) -> None:
        os.eventfd_write(self._stopping, 1)

    def leave(self) -> None:
        """In a pool process that is about to end."""
        for finish in self.before_leaving:
            finish()

    def every(self, interval_s: float) -> Iterator[None]:
        """Yields at once and then after each interval, until the worker is told to stop."""
        yield
        while not select.select([self._stopping], [], [], interval_s)[0]:
            yield
