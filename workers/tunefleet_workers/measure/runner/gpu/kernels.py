"""Tensors and kernels on a GPU."""

import math
import os
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

from tunefleet.core.tensors import Array
from tunefleet_workers.measure.messages import Setup, Verdict
from tunefleet_workers.measure.runner import accuracy, timing
from tunefleet_workers.measure.runner.buffers import Recipe, Reference
from tunefleet_workers.measure.runner.gpu.cuda_runtime import Graph, runtime
from tunefleet_workers.measure.runner.mirrors import MirroredBuffers

_MOST_THREADS = 8
_MOST_IN_A_GRAPH = 32


class GpuBuffers(MirroredBuffers):
    def __init__(self, setup: Setup, recipe: Recipe) -> None:
        cuda = runtime()
        super().__init__(setup, recipe, cuda.device, False, cuda.pinned_memory, _threads().map)
        self._judged: tuple[list[Array], Verdict] | None = None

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
