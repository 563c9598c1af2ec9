"""Threads for each kind of slow request, so that no kind queues behind another.

A route that only reads is a plain function, which runs in the framework's own threads. A route that
writes, or starts a child, must run in one of these lanes. A request that waits for its lane holds
no thread and no connection to the database.
"""

from collections.abc import Callable
from functools import partial
from typing import ParamSpec, TypeVar

from anyio import CapacityLimiter, to_thread

SUBMITS = 4

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


class Lane:
    def __init__(self, threads: int) -> None:
        self._limiter = CapacityLimiter(threads)

    async def run(
        self,
        work: Callable[_Parameters, _Result],
        *arguments: _Parameters.args,
        **options: _Parameters.kwargs,
    ) -> _Result:
        return await to_thread.run_sync(partial(work, *arguments, **options), limiter=self._limiter)


class Lanes:
    """They are narrow, because their threads share one interpreter with the reads."""

    def __init__(self) -> None:
        # Of tokens and of readiness, which must not wait even for large reads.
        self.checks = Lane(8)
        self.request_bodies = Lane(4)
        # Each thread of these three has a child, which may take gigabytes.
        self.submits = Lane(SUBMITS)
        self.exports = Lane(2)
        self.kernel_listings = Lane(2)
        self.uploads = Lane(2)
        # It reads a whole upload back, to check its hash.
        self.joins = Lane(2)
        self.downloads = Lane(4)
        self.cancels = Lane(4)
        self.upkeep = Lane(2)
        self.tokens = Lane(2)
