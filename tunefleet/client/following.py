"""Waits for a job to end."""

import math
import time
from collections.abc import Callable

from tunefleet.client.connection import Connection
from tunefleet.errors import Unreachable
from tunefleet.protocol.views import JobView

_POLL_S, _POLL_S_PER_TASK, _LONGEST_POLL_S = 0.25, 0.06, 5.0
_PATIENCE_S = 60.0
"""How long a server may be away, as for a restart."""


def follow(
    connection: Connection,
    job: JobView,
    show: Callable[[JobView], None],
    meanwhile: Callable[[], None] = lambda: None,
    timeout_s: float = math.inf,
) -> JobView:
    answered, pause_s = time.monotonic(), _POLL_S
    deadline = answered + timeout_s
    while not job.finished:
        if (left_s := deadline - time.monotonic()) <= 0:
            raise TimeoutError(
                f"job {job.id} is still {job.state} after {timeout_s:g} s, and goes on"
            )
        time.sleep(min(pause_s, left_s))
        meanwhile()
        try:
            job, answered = connection.job(job.id), time.monotonic()
            # Describing many tasks takes the server a while, perhaps on the device's cores.
            pause_s = min(max(_POLL_S, _POLL_S_PER_TASK * len(job.tasks)), _LONGEST_POLL_S)
        except Unreachable as error:
            if time.monotonic() - answered > _PATIENCE_S:
                raise Unreachable(f"{error}; job {job.id} is kept there") from None
        if not job.finished:
            show(job)
    return job
