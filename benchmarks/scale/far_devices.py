"""Real workers on hosts of their own, near the head and behind a delay. It needs root."""

import shutil
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from tests.fleet import rig
from tests.support.program import matmul

DELAY_S = 0.05
"""Each way."""
_ROUNDS, _FIRST_TRIALS, _WINDOW_S = 2, 100, 30
_DEPTHS = range(200, 296, 8)
"""One task would converge before the time is up."""


def rates(folder: Path) -> Iterator[tuple[list[float], list[float]]]:
    """Each device's trials a second, near and then far, in each round."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    with rig.running(folder) as fleet:
        fleet.start_head()
        far = fleet.start_delay(DELAY_S)
        for n in range(_ROUNDS):
            # Two shapes of one cost, so that neither side finds the other's results.
            shapes = [(128 + 32 * n, 256), (256, 128 + 32 * n)][:: -1 if n % 2 else 1]
            yield _rates(fleet, {}, *shapes[0]), _rates(fleet, far, *shapes[1])


def _rates(fleet: rig.Fleet, settings: Mapping[str, str], m: int, n: int) -> list[float]:
    def counts() -> dict[int, int]:
        return dict(fleet.query("SELECT device_id, count(*) FROM measurements GROUP BY 1"))

    for host in rig.WORKERS:
        fleet.start_worker(host, **settings)
    fleet.wait_for_workers()
    job_id = fleet.cluster.submit(*(matmul(m, n, k) for k in _DEPTHS), trials=100_000)
    fleet.cluster.wait(job_id, until=lambda job: job["trials"] >= _FIRST_TRIALS)
    before = counts()
    time.sleep(_WINDOW_S)
    after = counts()
    if fleet.cluster.http.post(f"/v1/jobs/{job_id}/cancel").json()["state"] != "cancelled":
        raise RuntimeError("the job ended by itself")
    fleet.stop(*rig.WORKERS)
    return [(after[device] - before.get(device, 0)) / _WINDOW_S for device in sorted(after)]
