"""Keeps a worker that is unfit from its queue.

A slot holds one message at a time, so one that waits here takes no more. The scheduler sends the
message in hand again.
"""

import os
import select
from collections.abc import Iterator


class Standby:
    """Made before Celery forks, so that its pool processes learn of a shutdown."""

    def __init__(self) -> None:
        self._stopping = os.eventfd(0)

    def stop(self) -> None:
        os.eventfd_write(self._stopping, 1)

    def every(self, interval_s: float) -> Iterator[None]:
        """Yields at once and then after each interval, until the worker is told to stop."""
        yield
        while not select.select([self._stopping], [], [], interval_s)[0]:
            yield
