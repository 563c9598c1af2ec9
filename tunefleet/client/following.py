"""Waits for a job to end."""

import math
import time
from collections.abc import Callable

from tunefleet.client.attachment import Attachment
from tunefleet.client.uploading import PATIENCE_S
from tunefleet.errors import Unreachable
from tunefleet.protocol.views import JobView

_POLL_S, _POLL_S_PER_TASK, _LONGEST_POLL_S = 0.25, 0.01, 3.0


def follow(
    cluster: Attachment, job: JobView, show: Callable[[JobView], None], timeout_s: float = math.inf
) -> JobView:
    deadline, pause_s = time.monotonic() + timeout_s, _POLL_S
    away_since: float | None = None
    while not job.finished:
        if (left_s := deadline - time.monotonic()) <= 0:
            raise TimeoutError(
                f"job {job.id} is still {job.state} after {timeout_s:g} s, and goes on"
            )
        time.sleep(min(pause_s, left_s))
        cluster.check()
        try:
            job, away_since = cluster.poll(job.id), None
            # Describing many tasks takes the server a while, perhaps on the device's cores.
            pause_s = min(max(_POLL_S, _POLL_S_PER_TASK * len(job.tasks)), _LONGEST_POLL_S)
        except Unreachable as error:
            if away_since is None:
                away_since = time.monotonic()
                cluster.say(f"Job {job.id} waits for up to {PATIENCE_S:g} s: {error}")
            elif time.monotonic() - away_since > PATIENCE_S:
                raise Unreachable(f"{error}; job {job.id} is kept there") from None
        if not job.finished:
            show(job)
    return job
