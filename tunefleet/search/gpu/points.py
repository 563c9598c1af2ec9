"""One block as a kernel of its own, with no shared tiles: elementwise work, windows, any sum.

Either each thread computes a few outputs alone, or several threads reduce each output together.
"""

import math
from dataclasses import dataclass
from typing import Any

from tvm import s_tir

from tunefleet.core.hardware import Hardware
from tunefleet.search import loops as rewrite
from tunefleet.search.analysis.blocks import Block
from tunefleet.search.choices import Chooser, ceil_div, divisors
from tunefleet.search.gpu import machine, threads

_MOST_THREADS = 512
_MOST_ROWS = 4
_LONGEST_UNROLLED = 49
_UNROLLED_STEPS = 4
_FEWEST_STEPS_A_CHUNK = 4
_SECTOR_BYTES = 32


class PointStage:
    def __init__(
        self, block: Block, producers: list[Block], epilogue: Block | None, hardware: Hardware
    ) -> None:
        self.block, self.producers, self.epilogue = block, producers, epilogue
        self.hardware = hardware
        self.axes = [axis for axis in block.spatial if block.extents[axis] > 1]
        self.outputs = math.prod(block.extents[axis] for axis in self.axes)
        self.length = block.size // self.outputs

    def decide(self, chooser: Chooser) -> "PointPlan":
        block, has_one_result = self.block, len(self.block.writes) == 1
        most = min(_MOST_THREADS, self.length // 2)
        reducers = chooser.choose("reducers", machine.powers_of_two(1, most))
        lanes = rows = chunks = 1
        if reducers == 1 and self.axes and has_one_result:
            lanes = chooser.choose(
                "lanes", threads.lane_options(block, block.extents[self.axes[-1]])
            )
            if len(self.axes) > 1:
                rows = chooser.choose("rows", divisors(block.extents[self.axes[-2]], _MOST_ROWS))
        needed = machine.covering(self.outputs // (lanes * rows))
        widths = machine.powers_of_two(
            max(1, min(needed, 2 * machine.WARP // reducers)),
            min(needed, _MOST_THREADS // reducers),
        )
        width = chooser.choose("width", widths)
        if reducers > 1 and has_one_result:
            wanted = 8 * self.hardware.cores // ceil_div(self.outputs, width)
            most = min(wanted, self.length // (reducers * _FEWEST_STEPS_A_CHUNK))
            # Only even chunks: with a short last one, TVM lets the threads race for the sum.
            counts = {divisors(self.length, n)[-1] for n in machine.powers_of_two(1, most)}
            chunks = chooser.choose("chunks", sorted(counts))
        return PointPlan(self, width, reducers, lanes, rows, chunks)

    @property
    def reads_along_reduction(self) -> bool:
        """Whether its largest operand does, so that neighbouring threads should share an output."""
        reads = sorted(self.block.reads, key=lambda read: math.prod(read.shape))
        return bool(reads and self.block.reduced) and reads[-1].stride(self.block.reduced[-1]) == 1


@dataclass
class PointPlan:
    stage: PointStage
    width: int
    """Threads of a block with outputs of their own."""
    reducers: int
    lanes: int
    rows: int
    chunks: int
    """Blocks that share an output. A second kernel then finishes the reduction."""

    def describe(self) -> tuple[float, dict[str, float]]:
        stage, block = self.stage, self.stage.block
        count, own = self.width * self.reducers, self.lanes * self.rows
        steps = ceil_div(stage.length, self.reducers * self.chunks)
        if self.reducers > 1 and stage.reads_along_reduction:
            axis, neighbours = block.reduced[-1], self.reducers
        else:
            axis, neighbours = (stage.axes or [0])[-1], self.width * self.lanes
        loads = loaded = 0.0
        for read in block.reads:
            vectors = self.rows if self.rows == 1 or stage.axes[-2] in read.axes else 1
            stride = read.stride(axis) if block.extents else 0
            loads += vectors * (1 if stride in (0, 1) else self.lanes)
            together = neighbours if stride == 1 else 1
            size = max(read.item_size, _SECTOR_BYTES / together) if stride != 0 else 0
            loaded += size * vectors * self.lanes
        issued = steps * (own * (1 + 8 * block.costly) + 3 * loads) + 20 + 12 * (self.reducers > 1)
        distinct = threads.distinct_bytes([*block.reads, *block.writes])
        kernel = machine.Kernel(
            stage.hardware,
            blocks=ceil_div(stage.outputs, self.width * own) * self.chunks,
            threads=count,
            registers=24 + 2 * own,
            busy_cycles=ceil_div(count, machine.WARP) * issued / machine.SCHEDULERS,
            stalled_cycles=machine.MEMORY_LATENCY * (1 + steps / _UNROLLED_STEPS)
            + 40 * self.reducers.bit_length(),
            # L1 serves most of what a window reads again.
            loaded_bytes=count * steps * loaded / (4 if steps <= _LONGEST_UNROLLED else 1),
            distinct_bytes=distinct,
        )
        cycles, features = kernel.describe()
        features |= {"reducers": self.reducers, "lanes": self.lanes, "own_rows": self.rows}
        second_launch = machine.LAUNCH_CYCLES if self.chunks > 1 else 0
        return cycles + second_launch, features | {"chunks": self.chunks, "steps": steps}

    def apply(self, schedule: s_tir.Schedule) -> None:
        stage, block = self.stage, self.stage.block
        threads.inline(schedule, stage.producers)
        handle = schedule.get_sblock(block.name)
        if block.in_place:
            rewrite.hide_own_read(schedule, handle, block)
        loops = list(schedule.get_loops(handle))
        outputs, reduction = ([loops[a] for a in axes] for axes in (block.spatial, block.reduced))
        if self.reducers == 1:
            self._alone(schedule, handle, loops)
            return
        schedule.reorder(*outputs, *reduction)
        steps, reducers = rewrite.fuse(schedule, reduction), self.reducers
        along = stage.reads_along_reduction
        if self.chunks > 1:
            chunk, _ = schedule.split(steps, [self.chunks, None])
            partial = schedule.rfactor(chunk, 0)
            *partial_outputs, partial_steps = schedule.get_loops(partial)
            if partial_outputs[:-1]:
                schedule.reorder(partial_outputs[-1], *partial_outputs[:-1])
            order = [partial_outputs[-1], *partial_outputs[:-1]]
            self._together(schedule, order, partial_steps, reducers, along)
            *outputs, steps = schedule.get_loops(handle)
            reducers, along = min(reducers, machine.covering(self.chunks)), stage.outputs == 1
        workers = self._together(schedule, outputs, steps, reducers, along)
        if stage.epilogue is not None:
            schedule.set_scope(handle, 0, "local")
            schedule.reverse_compute_at(schedule.get_sblock(stage.epilogue.name), workers)

    def _together(
        self, schedule: s_tir.Schedule, outputs: list[Any], steps: Any, reducers: int, along: bool
    ) -> Any:
        """Returns the loop over a block's outputs."""
        fused = threads.fuse_or_add(schedule, outputs, steps)
        blocks, workers = schedule.split(fused, [None, self.width])
        outer, inner, helpers = schedule.split(steps, [None, _UNROLLED_STEPS, reducers])
        schedule.reorder(helpers, outer, inner)
        threads.bind_grid(schedule, blocks)
        schedule.bind(workers, "threadIdx.y" if along else "threadIdx.x")
        schedule.bind(helpers, "threadIdx.x" if along else "threadIdx.y")
        threads.unroll(schedule, inner)
        return workers

    def _alone(self, schedule: s_tir.Schedule, handle: Any, loops: list[Any]) -> None:
        stage, block = self.stage, self.stage.block
        own = []
        for size, place in ((self.rows, -2), (self.lanes, -1)):
            if size > 1:
                axis = stage.axes[place]
                loops[axis], inner = schedule.split(loops[axis], [None, size])
                own.append(inner)
        outputs, reduction = ([loops[a] for a in axes] for axes in (block.spatial, block.reduced))
        if loops:
            schedule.reorder(*outputs, *reduction, *own)
        fused = threads.fuse_or_add(schedule, outputs, reduction[0] if reduction else handle)
        blocks, workers = schedule.split(fused, [None, self.width])
        if reduction and len(block.writes) == 1:
            self._sum_in_registers(schedule, handle, workers)
        threads.bind_grid(schedule, blocks)
        schedule.bind(workers, "threadIdx.x")
        if self.lanes > 1:
            schedule.vectorize(own.pop())
        threads.unroll(schedule, *own, *(reduction if stage.length <= _LONGEST_UNROLLED else ()))
        if reduction and len(block.writes) == 1:
            schedule.decompose_reduction(handle, reduction[0])

    def _sum_in_registers(self, schedule: s_tir.Schedule, handle: Any, workers: Any) -> None:
        if (epilogue := self.stage.epilogue) is None:
            store = schedule.cache_write(handle, 0, "local")
        else:
            store = schedule.get_sblock(epilogue.name)
            schedule.set_scope(handle, 0, "local")
        schedule.reverse_compute_at(store, workers)
        _, _, *own = schedule.get_loops(store)
        if self.lanes > 1:
            schedule.vectorize(own.pop())
        threads.unroll(schedule, *own)
