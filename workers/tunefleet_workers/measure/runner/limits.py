"""The most arithmetic and the most reading that a CPU's cores do in a second."""

import math
import time
from collections.abc import Callable
from functools import cache, cached_property
from typing import Any

import numpy as np
import tvm
from tvm import s_tir, te

from tunefleet.core.hardware import BFLOAT16_DOT, BYTE_DOT, Hardware
from tunefleet.core.profiles import Bound
from tunefleet.search.analysis.work import Work

_SUMS = 12
"""Enough to fill two multiply-add units, in sixteen registers."""
_STEPS = 1 << 18
_STREAMS = 4
_FEWEST_BYTES, _MOST_BYTES = 32 << 10, 256 << 20
_BYTES_A_TIMING = 16 << 20
_TIMINGS = 7


class Limits:
    """Each is measured when it is first needed, on TVM's threads, as the best of a few timings."""

    def __init__(self, hardware: Hardware) -> None:
        self._hardware, self._lanes = hardware, hardware.vector_bits // 32
        self._read_rate = cache(self._measure_reading)

    def least_s(self, work: Work, weight_bytes: int) -> tuple[float, Bound]:
        """`weight_bytes` are the whole model's, which decide the cache that weights come from."""
        products = sum(n / self._products_at_once(dtype) for dtype, n in work.products.items())
        arithmetic_s = 2 * products / self.peak_flops
        memory_s = max(
            work.all_bytes / self.bytes_per_s(work.all_bytes),
            work.constant_bytes / self.bytes_per_s(weight_bytes),
        )
        return (arithmetic_s, "arithmetic") if arithmetic_s > memory_s else (memory_s, "memory")

    def bytes_per_s(self, size: int) -> float:
        return self._read_rate(1 << min(max(size, _FEWEST_BYTES), _MOST_BYTES).bit_length() - 1)

    @cached_property
    def peak_flops(self) -> float:
        cores, width = self._hardware.cores, _SUMS * self._lanes
        x, step = te.placeholder((2,), "float32"), te.reduce_axis((0, _STEPS))
        # Each step needs the last one's result, so the compiler can fold none away.
        steps = te.comm_reducer(lambda total, _: total * x[0] + x[1], lambda _: x[0])
        kernel = self._summing(x, te.compute((cores, width), lambda *_: steps(x[1], step), "sums"))
        return (
            2
            * cores
            * width
            * _STEPS
            / _shortest_s(kernel, np.full(2, 0.5, "float32"), cores, width)
        )

    def _products_at_once(self, dtype: str) -> float:
        """In the time of one in float32."""
        features = self._hardware.features
        if dtype == "int16":
            return 2
        if dtype in ("uint8", "int8"):
            return 4 if BYTE_DOT in features else 2
        return 2 if dtype == "bfloat16" and BFLOAT16_DOT in features else 1

    def _measure_reading(self, size: int) -> float:
        cores, width = self._hardware.cores, _STREAMS * self._lanes
        steps, passes = math.ceil(size / (4 * cores * width)), max(1, _BYTES_A_TIMING // size)
        values = np.ones((cores, steps, width), "int32")
        axes = [te.reduce_axis((0, passes)), te.reduce_axis((0, steps))]
        x = te.placeholder(values.shape, "int32")
        sums = te.compute((cores, width), lambda n, lane: te.sum(x[n, axes[1], lane], axes), "sums")
        return passes * values.nbytes / _shortest_s(self._summing(x, sums), values, cores, width)

    def _summing(self, x: te.Tensor, sums: te.Tensor) -> Any:
        """Each core keeps its row of the sums in registers."""
        schedule = s_tir.Schedule(te.create_prim_func([x, sums]))
        block = schedule.get_sblock("sums")
        store = schedule.cache_write(block, 0, "global")
        core, row, *steps = schedule.get_loops(block)
        vectors, lanes = schedule.split(row, [None, self._lanes])
        schedule.reorder(*steps, vectors, lanes)
        schedule.reverse_compute_at(store, core)
        schedule.parallel(core)
        schedule.unroll(vectors)
        schedule.vectorize(lanes)
        schedule.decompose_reduction(block, steps[0])
        return tvm.tirx.build(schedule.mod, target=self._hardware.target)["main"]


def _shortest_s(kernel: Callable[..., object], values: Any, *shape: int) -> float:
    arguments = tvm.runtime.tensor(values), tvm.runtime.empty(shape, str(values.dtype))
    times = []
    for _ in range(_TIMINGS):
        started = time.perf_counter()
        kernel(*arguments)
        times.append(time.perf_counter() - started)
    return min(times)
