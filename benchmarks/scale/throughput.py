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

_BUILD_S, _BUILD_CHILDREN = 0.2, 8
_WARM_UP_TRIALS = 64
"""Of each task. Its earlier batches are small."""
_WINDOW_S = 30
_CORES = len(os.sched_getaffinity(0))
_CONTROL_PLANE_DEVICES = 8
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


def with_search(folder: Path, devices: int, tasks: int, trial_s: float) -> Throughput:
    with running(folder, search_children=_CORES) as cluster:
        _add_workers(cluster, devices, _BUILD_S, trial_s)
        cluster.start("scheduler")
        return _run(cluster, tasks)


def control_plane(folder: Path) -> Throughput:
    with running(folder, search_children=_CORES) as cluster:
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
        return time.monotonic(), cluster.finished(), cluster.cpu_seconds()

    job_id = cluster.submit(*_operators(tasks), trials=1_000_000)
    while cluster.finished() < _WARM_UP_TRIALS * tasks and not cluster.api.job(job_id).finished_at:
        time.sleep(2)
    started, before, cpu_before = so_far()
    time.sleep(_WINDOW_S)
    ended, after, cpu_after = so_far()
    connections = cluster.server_connections()
    job = cluster.api.cancel(job_id)
    if job.state != "cancelled" or any(task.outcomes["ok"] < task.trials for task in job.tasks):
        raise RuntimeError(f"the job did not run through; see {cluster.folder}")
    if cluster.value("SELECT count(*) FROM trials WHERE is_anchor") != tasks:
        raise RuntimeError("a task has no anchor, so its batches were measured one at a time")
    trials = after - before
    return Throughput(
        trials / (ended - started),
        {name: 1000 * (cpu_after[name] - cpu_before[name]) / trials for name in cpu_after},
        connections,
    )
