"""Tensors and kernels on a GPU."""

import math
import os
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import tvm

from tunefleet.core.tensors import Array
from tunefleet_workers.measure.messages import Setup, Verdict
from tunefleet_workers.measure.runner import accuracy, timing
from tunefleet_workers.measure.runner.buffers import Buffers, Recipe, Reference
from tunefleet_workers.measure.runner.gpu.cuda_runtime import Graph, runtime

_MOST_THREADS = 8
_MOST_IN_A_GRAPH = 32


class GpuBuffers(Buffers):
    """Each tensor has a twin on the host, where it is filled and checked as a CPU's would be."""

    def __init__(self, setup: Setup, recipe: Recipe) -> None:
        self._twins: list[tuple[str, tvm.runtime.Tensor, tvm.runtime.Tensor]] = []
        super().__init__(setup, recipe, memory=runtime().pinned_memory, each=_threads().map)
        self.device = runtime().device
        for position, (argument, on_host) in enumerate(
            zip(self._arguments, self.tensors, strict=True)
        ):
            self.tensors[position] = on_host.copyto(self.device)
            self._twins.append((argument.role, on_host, self.tensors[position]))
        self.constants = [self.tensors[position] for position in setup.conditions.constants]
        self._judged: tuple[list[Array], Verdict] | None = None

    def reset(self, *roles: str) -> None:
        super().reset(*roles)
        for role, on_host, on_device in self._twins:
            if role in roles:
                on_host.copyto(on_device)
        self.device.sync()

    def outputs(self) -> dict[int, Array]:
        self._fetch()
        return super().outputs()

    def check(self, reference: Reference) -> Verdict:
        self._fetch()
        return super().check(reference)

    def _fetch(self) -> None:
        for _, on_host, on_device in self._twins:
            on_device.copyto(on_host)
        self.device.sync()

    def _check_outputs(self, reference: Reference) -> Verdict:
        """Comparing takes far longer than a GPU's kernel, and most schedules give equal bits."""
        outputs = [self._views[position] for position in reference.outputs]
        differ = partial(accuracy.differ, each=self._each)
        if self._judged is None or any(map(differ, outputs, self._judged[0])):
            self._judged = [output.copy() for output in outputs], super()._check_outputs(reference)
        return self._judged[1]


class GpuKernel(timing.Kernel):
    _graph: Graph | None = None

    def run(self) -> float:
        if self._cold:
            runtime().flush_l2()
        self.latest_s = runtime().time(lambda: self._function(*self._tensors))
        return self.latest_s

    def _mean_of(self, count: int) -> float:
        """From a graph, since launching a kernel takes longer than a small one runs."""
        if self._graph is None:
            launch = partial(self._function, *self._tensors)
            self._graph = runtime().capture(launch, min(count, _MOST_IN_A_GRAPH))
        return runtime().mean_time(self._graph, math.ceil(count / self._graph.runs))


@cache
def _threads() -> ThreadPoolExecutor:
    """On all cores, although computing a reference has pinned this thread to one."""
    cores = os.sched_getaffinity(os.getppid())
    spread = partial(os.sched_setaffinity, 0, cores)
    return ThreadPoolExecutor(min(len(cores), _MOST_THREADS), initializer=spread)
