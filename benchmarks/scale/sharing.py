"""How long a small job waits behind a huge one, and a cancel for the workers to stop. All real."""

import time
from pathlib import Path

from benchmarks.scale.cluster import Cluster, running
from tests.support.waiting import wait_for

_ROUNDS = 3
_HUGE = "matmul:m=1024,n=1024,k={k}"
_SMALL = "softmax:m=64,n={n}"
_IDLE_WINDOW_S, _IDLE_SHARE = 0.5, 0.1


def waits(folder: Path) -> dict[str, list[float]]:
    first_result_s, cancel_s = [], []
    with running(folder) as cluster:
        cluster.start_real_services()
        for number in range(_ROUNDS):
            huge = cluster.submit(_HUGE.format(k=512 + 64 * number), trials=100_000)
            _time_to_reach(cluster, huge, trials=64)
            small = cluster.submit(_SMALL.format(n=64 + 16 * number), trials=4)
            first_result_s.append(_time_to_reach(cluster, small, trials=1))
            cluster.api.cancel(small)
            _time_to_reach(cluster, huge, trials=cluster.api.job(huge).trials + 1)
            cancel_s.append(_time_to_stop(cluster, huge))
    return {"a small job's first result": first_result_s, "cancel to idle workers": cancel_s}


def _time_to_reach(cluster: Cluster, job_id: str, trials: int) -> float:
    started = time.monotonic()
    wait_for(lambda: cluster.api.job(job_id).trials >= trials, f"{trials} trials", 600)
    return time.monotonic() - started


def _time_to_stop(cluster: Cluster, job_id: str) -> float:
    def busy_s() -> float:
        return sum(cluster.cpu_seconds()[name] for name in ("scheduler", "build", "measure"))

    started = time.monotonic()
    cluster.api.cancel(job_id)
    while True:
        elapsed_s, before = time.monotonic() - started, busy_s()
        time.sleep(_IDLE_WINDOW_S)
        if busy_s() - before < _IDLE_SHARE * _IDLE_WINDOW_S:
            return elapsed_s
