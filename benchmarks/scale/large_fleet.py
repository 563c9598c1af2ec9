"""One task on many simulated devices, behind PgBouncer."""

import json
import pickle
import resource
import statistics
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from benchmarks.scale import simulated
from benchmarks.scale.cluster import Cluster, running
from benchmarks.scale.examples import proposals_for
from tests.support.waiting import wait_for
from tunefleet.search.allocation import LARGEST_BATCH

TRIAL_S = 5.0
CONTROL_PLANE = ("scheduler", "PostgreSQL", "PgBouncer", "Redis")

_OPERATOR = "matmul:m=128,n=768,k=768"
_DEVICES_PER_PROCESS = 125
_BUILD_S, _BUILD_CHILDREN, _DEVICES_PER_BUILD_SLOT = 0.2, 8, 80
_SEARCH_S, _SEARCH_CHILDREN = 0.015, 8
_WINDOW_S = 100
"""Longer than a batch, so that every device has to get another."""
_LOOK_EVERY_S = 2.0
_IDLE_LOOKS, _IDLE_PAUSE_S = 20, 0.3


@dataclass(frozen=True)
class Found:
    start_s: float
    """From the submit until every device had a batch."""
    busy_share: float
    trials_per_s: float
    cpu_ms_per_trial: dict[str, float]
    server_connections: int
    lost_leases: int
    requests_s: dict[str, tuple[float, float]]
    """The median under load, and with everything but the API and the database stopped."""
    cancel_s: float


def run(folder: Path, devices: int) -> Found:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with running(
        folder, pooled=True, search_children=_SEARCH_CHILDREN, log_level="WARNING"
    ) as cluster:
        _start_services(cluster, devices)
        submitted, job_id = time.monotonic(), cluster.submit(_OPERATOR, trials=1_000_000)
        claimed = "SELECT count(*) FROM batches WHERE worker_id IS NOT NULL AND stage = 'measure'"
        wait_for(lambda: cluster.value(claimed) >= 0.99 * devices, "the devices to start", 600)
        start_s, loaded, connections = time.monotonic() - submitted, _Requests(cluster, job_id), 0
        at_the_start = f"{claimed} AND size < {LARGEST_BATCH}"
        wait_for(
            lambda: cluster.value(at_the_start) <= 0.05 * devices,
            "the first, small batches to end",
            600,
        )
        started, before, cpu_before = time.monotonic(), cluster.finished(), cluster.cpu_seconds()
        while time.monotonic() < started + _WINDOW_S:
            loaded.look()
            connections = max(connections, cluster.server_connections())
            time.sleep(_LOOK_EVERY_S)
        trials, window_s = cluster.finished() - before, time.monotonic() - started
        cpu = {name: s - cpu_before[name] for name, s in cluster.cpu_seconds().items()}
        lost = cluster.value("SELECT count(*) FROM batches WHERE attempt > 2")
        with cluster.suspended("scheduler", "build", "devices"):
            idle = _Requests(cluster, job_id)
            for _ in range(_IDLE_LOOKS):
                idle.look()
                time.sleep(_IDLE_PAUSE_S)
        cancelled = time.monotonic()
        if cluster.api.cancel(job_id).state != "cancelled":
            raise RuntimeError(f"the job did not run through; see {folder}")
        return Found(
            start_s,
            trials * TRIAL_S / (devices * window_s),
            trials / window_s,
            {name: 1000 * seconds / trials for name, seconds in cpu.items()},
            connections,
            lost,
            {name: (loaded.median_s(name), idle.median_s(name)) for name in idle.times_s},
            time.monotonic() - cancelled,
        )


def _start_services(cluster: Cluster, devices: int) -> None:
    ids = [simulated.register_device(cluster.database, number) for number in range(devices)]
    epoch, slots = time.time(), max(2, devices // _DEVICES_PER_BUILD_SLOT)
    for start in range(0, devices, _DEVICES_PER_PROCESS):
        own = ids[start : start + _DEVICES_PER_PROCESS]
        options = {"step_s": TRIAL_S, "epoch": epoch, "device_ids": own}
        cluster.run("devices", ["benchmarks.scale.crowds", json.dumps(options)])
    cluster.simulate("build", step_s=_BUILD_S, epoch=epoch, slots=slots, children=_BUILD_CHILDREN)
    example = cluster.folder / "proposal.pickle"
    example.write_bytes(pickle.dumps(proposals_for(_OPERATOR, 1)[0]))
    cluster.simulate("scheduler", example=str(example), search_s=_SEARCH_S)
    cluster.wait_for_workers(devices + 1)


class _Requests:
    def __init__(self, cluster: Cluster, job_id: str) -> None:
        self._paths = {"a job": f"/v1/jobs/{job_id}", "jobs": "/v1/jobs", "devices": "/v1/devices"}
        self._paths["metrics"] = "/metrics"
        self._http = cluster.http
        self.times_s: dict[str, list[float]] = defaultdict(list)

    def look(self) -> None:
        for name, path in self._paths.items():
            self.times_s[name].append(
                self._http.get(path).raise_for_status().elapsed.total_seconds()
            )

    def median_s(self, name: str) -> float:
        return statistics.median(self.times_s[name])
