"""Trials a second through simulated builders and devices."""

import itertools
import os
import pickle
import time
from dataclasses import dataclass
from pathlib import Path

from benchmarks.scale import simulated
from benchmarks.scale.cluster import Cluster, running
from benchmarks.scale.examples import proposals_for
from tests.support.waiting import wait_for

TRIAL_S = 0.1
_BUILD_S, _BUILD_CHILDREN = 0.2, 8
_WARM_UP_S, _WINDOW_S = 15, 30
_CONTROL_PLANE_DEVICES = 4
_OPERATORS = (
    "matmul:m={n},n=768,k=768",
    "conv2d:h=28,w=28,ci=128,co={n},kh=3,kw=3,padding=1,bias=true,relu=true",
    "dense:m=128,n={n},k=3072,bias=true",
    "batch_matmul:b=12,m={n},n=128,k=64",
)


@dataclass(frozen=True)
class Throughput:
    trials_per_s: float
    cpu_ms_per_trial: dict[str, float]
    """By service, with its children."""
    connections: int


def with_search(folder: Path, devices: int, tasks: int) -> Throughput:
    with running(folder) as cluster:
        _add_workers(cluster, devices, _BUILD_S, TRIAL_S)
        cluster.start("scheduler", search_children=len(os.sched_getaffinity(0)))
        return _run(cluster, tasks)


def control_plane(folder: Path) -> Throughput:
    with running(folder) as cluster:
        _add_workers(cluster, _CONTROL_PLANE_DEVICES, 0, 0)
        example = folder / "proposal.pickle"
        example.write_bytes(pickle.dumps(proposals_for(_operators(1)[0], 1)[0]))
        cluster.simulate("scheduler", example=str(example))
        return _run(cluster, _CONTROL_PLANE_DEVICES)


def _operators(count: int) -> list[str]:
    cycle = zip(range(count), itertools.cycle(_OPERATORS))
    return [text.format(n=128 + 64 * (number // len(_OPERATORS))) for number, text in cycle]


def _add_workers(cluster: Cluster, devices: int, build_s: float, trial_s: float) -> None:
    epoch = time.time()
    for number in range(devices):
        device_id = simulated.register_device(cluster.database, number)
        cluster.simulate("measure", step_s=trial_s, epoch=epoch, device_id=device_id)
    cluster.simulate("build", step_s=build_s, epoch=epoch, slots=devices, children=_BUILD_CHILDREN)
    cluster.wait_for_workers(devices + 1)


def _run(cluster: Cluster, tasks: int) -> Throughput:
    def so_far() -> tuple[float, float, dict[str, float]]:
        finished = cluster.value("SELECT sum(value) FROM tallies WHERE name = 'trials'") or 0
        return time.monotonic(), finished, cluster.cpu_seconds()

    job_id = cluster.submit(*_operators(tasks), trials=1_000_000)
    wait_for(lambda: so_far()[1], "the first trial")
    time.sleep(_WARM_UP_S)
    started, before, cpu_before = so_far()
    time.sleep(_WINDOW_S)
    ended, after, cpu_after = so_far()
    connections = cluster.value("SELECT count(*) FROM pg_stat_activity WHERE datname = 'scale'")
    job = cluster.api.cancel(job_id)
    if job.state != "cancelled" or any(task.outcomes["ok"] < task.trials for task in job.tasks):
        raise RuntimeError(f"the job did not run through; see {cluster.folder}")
    trials = after - before
    return Throughput(
        trials / (ended - started),
        {name: 1000 * (cpu_after[name] - cpu_before[name]) / trials for name in cpu_after},
        connections,
    )
