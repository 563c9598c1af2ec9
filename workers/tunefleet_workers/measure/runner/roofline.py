"""Measures the most arithmetic and the most reading that a CPU's cores do in a second."""

import math
import time
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np
import tvm
from tvm import s_tir, te, tirx

from tunefleet.compiler import libraries
from tunefleet.compiler.host_tensors import as_array, as_tensor
from tunefleet.core.hardware import Hardware
from tunefleet.core.rooflines import LARGEST_READ, Roofline
from tunefleet.core.tensors import Array
from tunefleet_workers.measure.runner import places
from tunefleet_workers.measure.runner.board import link
from tunefleet_workers.measure.runner.board.kernels import mean_time

_SUMS = 12
"""Enough to fill two multiply-add units, in sixteen registers."""
_STEPS = 1 << 18
_STREAMS = 4
_FEWEST_BYTES = 32 << 10
_BYTES_A_TIMING = 16 << 20
_FEWEST_TIMINGS, _TIME_FOR_EACH_S = 2, 0.004


def measure_roofline(hardware: Hardware) -> Roofline:
    """Each figure is from the best of a few timings."""
    places.start_threads()
    place = _OnBoard(link.current) if link.current else _Here()
    return Roofline(
        peak_flops=_peak_flops(place, hardware), read_rates=_read_rates(place, hardware)
    )


class _Here:
    device = tvm.cpu()

    def timer(self, built: Any) -> Callable[..., float]:
        main = built["main"]

        def run(*arguments: object) -> float:
            started = time.perf_counter()
            main(*arguments)
            return time.perf_counter() - started

        return run

    def filled(self, shape: tuple[int, ...]) -> tvm.runtime.Tensor:
        return as_tensor(self._memory[: math.prod(shape)].reshape(shape))

    @cached_property
    def _memory(self) -> Array:
        memory = as_array(tvm.runtime.empty((LARGEST_READ // 4,), "int32"))
        memory[:] = 1
        return memory


class _OnBoard:
    def __init__(self, board: link.Link) -> None:
        self._board, self.device = board, board.device

    def timer(self, built: Any) -> Callable[..., float]:
        library = libraries.link(built, self._board.linker, hooked=False)
        return partial(mean_time, self._board.load(library), "main", 1)

    def filled(self, shape: tuple[int, ...]) -> tvm.runtime.Tensor:
        tensor = tvm.runtime.empty(shape, "int32", self.device)
        self._board.call("fill", tensor, 4 * math.prod(shape))
        return tensor


def _peak_flops(place: _Here | _OnBoard, hardware: Hardware) -> float:
    shape = hardware.cores, _SUMS * hardware.vector_bits // 32
    x, step = te.placeholder((2,), "float32"), te.reduce_axis((0, _STEPS))
    # Each step needs the last one's result, so the compiler can fold none away.
    steps = te.comm_reducer(lambda total, _: total * x[0] + x[1], lambda _: x[0])
    kernel = _summing([x, te.compute(shape, lambda *_: steps(x[1], step), "sums")], hardware)
    halves = tvm.runtime.tensor(np.full(2, 0.5, "float32"), place.device)
    run = partial(place.timer(kernel), halves, tvm.runtime.empty(shape, "float32", place.device))
    return 2 * shape[0] * shape[1] * _STEPS / _shortest_s(run, 10 * _TIME_FOR_EACH_S)


def _read_rates(place: _Here | _OnBoard, hardware: Hardware) -> dict[int, float]:
    cores, width = shape = hardware.cores, _STREAMS * hardware.vector_bits // 32
    length, passes = tirx.Var("length", "int32"), tirx.Var("passes", "int32")
    axes = [te.reduce_axis((0, passes)), te.reduce_axis((0, length))]
    x = te.placeholder((cores, length, width), "int32")
    sums = te.compute(shape, lambda n, lane: te.sum(x[n, axes[1], lane], axes), "sums")
    timer = place.timer(_summing([x, sums, passes], hardware))
    out = tvm.runtime.empty(shape, "int32", place.device)
    rates, size = {}, max(_FEWEST_BYTES, 4 * cores * width)
    while size <= LARGEST_READ:
        read, count = (cores, size // (4 * cores * width), width), max(1, _BYTES_A_TIMING // size)
        seconds = _shortest_s(partial(timer, place.filled(read), out, count), _TIME_FOR_EACH_S)
        rates[size], size = count * 4 * math.prod(read) / seconds, 2 * size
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
    return tvm.tirx.build(schedule.mod, target=hardware.target)


def _shortest_s(run: Callable[[], float], at_least_s: float) -> float:
    times: list[float] = []
    while len(times) < _FEWEST_TIMINGS or sum(times) < at_least_s:
        times.append(run())
    return min(times)
