"""Loads kernels and times them on the runner's cores."""

import math
import resource
import tempfile
import time

import tvm

from tunefleet.core.libraries import PACK_ENTRY, PACKED_ENTRY, Library
from tunefleet_workers.measure.runner.buffers import Buffers

FLUSH = "cache_flush_cpu_non_first_arg"

_LONG_RUN_S = 0.01
"""Past this, a run warms the caches itself, and a run before it would double the cost."""
_ATTEMPTS = 4
_HARMLESS_DELAY = 1.1
_MAX_RUNS = 100_000


def load_library(content: bytes) -> tvm.runtime.Module:
    # The name is new each time, because the loader would answer an old one from its cache.
    with tempfile.NamedTemporaryFile(suffix=".so") as file:
        file.write(content)
        file.flush()
        return tvm.runtime.load_module(file.name)


def _preemptions() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_nivcsw


class Kernel:
    """If the library packs constants, that is done once, here, and `main_packed` is timed."""

    def __init__(self, binary: Library, buffers: Buffers, entry: str = "main") -> None:
        self._module = self._load(binary.content)
        packed = [tvm.runtime.empty(x.shape, x.dtype, buffers.device) for x in binary.packed]
        if packed:
            self._module[PACK_ENTRY](*buffers.constants, *packed)
        self._entry = PACKED_ENTRY if packed else entry
        self._function = self._module[self._entry]
        self._tensors = [*buffers.tensors, *packed]
        self._buffers = buffers
        conditions = buffers.conditions
        self._cold = self._tensors if conditions.flush_cache else []
        if conditions.cold_constants and not self._cold:
            self._cold = packed or buffers.constants
        self.latest_s = self._shortest_s = math.inf

    def run(self) -> float:
        """One run on the buffers as they are. Returns its time."""
        tensors = self._tensors
        if self._cold:
            # TVM's flush leaves out its first argument.
            tvm.get_global_func(FLUSH)(tensors[0], *self._cold)
        started = time.perf_counter()
        self._function(*tensors)
        self.latest_s = time.perf_counter() - started
        self._shortest_s = min(self._shortest_s, self.latest_s)
        return self.latest_s

    def sample(self, at_least_s: float) -> float:
        """The mean time of as many runs as fill the interval.

        Another process that takes a core, even to answer a poll, stalls a short kernel for many
        times its length. Such a sample is taken again, unless it is about as fast as any.
        """
        fastest_s = math.inf
        for _ in range(_ATTEMPTS):
            preemptions, usual_s = _preemptions(), _HARMLESS_DELAY * self._shortest_s
            fastest_s = min(fastest_s, self._mean_time(at_least_s))
            self._shortest_s = min(self._shortest_s, fastest_s)
            is_undisturbed = _preemptions() == preemptions or fastest_s <= usual_s < math.inf
            if is_undisturbed or self._shortest_s > _LONG_RUN_S:
                break
        self.latest_s = fastest_s
        return fastest_s

    def _load(self, content: bytes) -> tvm.runtime.Module:
        return load_library(content)

    def _mean_time(self, at_least_s: float) -> float:
        self._buffers.reset("inout")
        if self._cold or self.latest_s > _LONG_RUN_S:
            return self.run()
        count = min(max(1, math.ceil(at_least_s / self.latest_s)), _MAX_RUNS)
        self.latest_s = max(self._mean_of(count), 1e-10)
        return self.latest_s

    def _mean_of(self, count: int) -> float:
        timer = self._module.time_evaluator(self._entry, tvm.cpu(), number=count, repeat=1)
        return float(timer(*self._tensors).mean)
