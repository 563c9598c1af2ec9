"""Measures the most arithmetic and the most reading that a CPU's cores do in a second."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import tvm
from tvm import s_tir, te, tirx

from tunefleet.compiler.host_tensors import as_array, as_tensor
from tunefleet.compiler.patches.thread_pool import start_thread_pool
from tunefleet.core.hardware import Hardware
from tunefleet.core.rooflines import LARGEST_READ, Roofline

_SUMS = 12
"""Enough to fill two multiply-add units, in sixteen registers."""
_STEPS = 1 << 18
_STREAMS = 4
_FEWEST_BYTES = 32 << 10
_BYTES_A_TIMING = 16 << 20
_FEWEST_TIMINGS, _TIME_FOR_EACH_S = 2, 0.004


def measure_roofline(hardware: Hardware) -> Roofline:
    """Each figure is from the best of a few timings."""
    start_thread_pool()
    return Roofline(peak_flops=_peak_flops(hardware), read_rates=_read_rates(hardware))


def _peak_flops(hardware: Hardware) -> float:
    shape = hardware.cores, _SUMS * hardware.vector_bits // 32
    x, step = te.placeholder((2,), "float32"), te.reduce_axis((0, _STEPS))
    # Each step needs the last one's result, so the compiler can fold none away.
    steps = te.comm_reducer(lambda total, _: total * x[0] + x[1], lambda _: x[0])
    kernel = _summing([x, te.compute(shape, lambda *_: steps(x[1], step), "sums")], hardware)
    run = partial(kernel, tvm.runtime.tensor(np.full(2, 0.5, "float32")), tvm.runtime.empty(shape))
    return 2 * shape[0] * shape[1] * _STEPS / _shortest_s(run, 10 * _TIME_FOR_EACH_S)


def _read_rates(hardware: Hardware) -> dict[int, float]:
    cores, width = shape = hardware.cores, _STREAMS * hardware.vector_bits // 32
    length, passes = tirx.Var("length", "int32"), tirx.Var("passes", "int32")
    axes = [te.reduce_axis((0, passes)), te.reduce_axis((0, length))]
    x = te.placeholder((cores, length, width), "int32")
    sums = te.compute(shape, lambda n, lane: te.sum(x[n, axes[1], lane], axes), "sums")
    kernel, out = _summing([x, sums, passes], hardware), tvm.runtime.empty(shape, "int32")
    memory = as_array(whole := tvm.runtime.empty((LARGEST_READ // 4,), "int32"))
    memory[:], rates, size = 1, {}, max(_FEWEST_BYTES, 4 * cores * width)
    while size <= 4 * whole.shape[0]:
        part = memory[: size // 4 - size // 4 % (cores * width)].reshape(cores, -1, width)
        count = max(1, _BYTES_A_TIMING // size)
        run = partial(kernel, as_tensor(part), out, count)
        rates[size], size = count * part.nbytes / _shortest_s(run, _TIME_FOR_EACH_S), 2 * size
    return rates


def _summing(parameters: list[Any], hardware: Hardware) -> Any:
    """Each core keeps its row of the sums in registers."""
    schedule = s_tir.Schedule(te.create_prim_func(parameters))
    block = schedule.get_sblock("sums")
    store = schedule.cache_write(block, 0, "global")
    core, row, *steps = schedule.get_loops(block)
    vectors, lanes = schedule.split(row, [None, hardware.vector_bits // 32])
    schedule.reorder(*steps, vectors, lanes)
    schedule.reverse_compute_at(store, core)
    schedule.parallel(core)
    schedule.unroll(vectors)
    schedule.vectorize(lanes)
    schedule.decompose_reduction(block, steps[0])
    return tvm.tirx.build(schedule.mod, target=hardware.target)["main"]


def _shortest_s(run: Callable[[], object], at_least_s: float) -> float:
    times: list[float] = []
    while len(times) < _FEWEST_TIMINGS or sum(times) < at_least_s:
        started = time.perf_counter()
        run()
        times.append(time.perf_counter() - started)
    return min(times)
