"""Starts TVM's thread pool, and pins its threads from outside.

Upstream, the pool takes half the machine's CPUs, and pins its threads from core 0 whatever the
process's affinity.
"""

import os
from functools import cache
from pathlib import Path

import tvm

_SPIN_COUNT = 20_000
"""TVM's own 300,000 would keep the cores busy well into the next build."""


@cache
def start_thread_pool() -> None:
    """Give each of this process's cores one of TVM's threads. Only once: it pins this one too."""
    cores = sorted(os.sched_getaffinity(0))
    os.environ["TVM_NUM_THREADS"] = str(len(cores))
    os.environ["TVM_BIND_THREADS"] = "0"
    os.environ["TVM_THREAD_POOL_SPIN_COUNT"] = str(_SPIN_COUNT)
    others = _threads()
    tvm.get_global_func("runtime.NumThreads")()
    for position, thread in enumerate([os.getpid(), *sorted(_threads() - others)]):
        os.sched_setaffinity(thread, {cores[position % len(cores)]})


def _threads() -> set[int]:
    return {int(task.name) for task in Path("/proc/self/task").iterdir()}
