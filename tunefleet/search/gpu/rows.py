"""Reductions along rows with the work around them, as one kernel: softmax, norms, dot products.

A row belongs to one group of threads, which reduce it together. They can hold it in their
registers, so that it is loaded once, in vectors.
"""

import math
from dataclasses import dataclass
from typing import Any

from tvm import s_tir

from tunefleet.core.hardware import Hardware
from tunefleet.search import loops as rewrite
from tunefleet.search.analysis.blocks import Access, Block
from tunefleet.search.analysis.rows import row_depth, shared_depth
from tunefleet.search.choices import Chooser, ceil_div
from tunefleet.search.gpu import machine, threads

_MOST_THREADS = 1024
_MOST_HELD = 96
"""Elements in one thread's registers."""
_SMALL_BLOCK = 256


def depth_of(blocks: list[Block]) -> int | None:
    """How many leading axes count rows, if the blocks can be one kernel."""
    depth = shared_depth(blocks) if len(blocks) > 1 else row_depth(blocks[0])
    reductions = [block for block in blocks if block.reduced]
    has_one_result = all(
        len(block.writes) == 1
        and all(block.extents[axis] == 1 for axis in block.spatial if axis >= depth)
        for block in reductions
    )
    is_plain = not any(block.in_place for block in blocks)
    return depth if depth and reductions and has_one_result and is_plain else None


class RowStage:
    """Only the last block's result may be needed elsewhere."""

    def __init__(self, blocks: list[Block], depth: int, hardware: Hardware) -> None:
        self.blocks, self.depth, self.hardware = blocks, depth, hardware
        self.rows = math.prod(blocks[0].extents[:depth])
        self.length = max(block.size for block in blocks) // self.rows
        self.full = [b for b in blocks if b.size > self.rows]
        inner = {write.name for block in blocks for write in block.writes}
        summed = {read.name: read for b in blocks for read in b.reads if read.name not in inner}
        self.holdable = [
            read
            for read in summed.values()
            if self._follows_columns(read)
            and any(r.name == read.name for block in blocks[:-1] or blocks for r in block.reads)
        ]
        self.kept = [block for block in self.full if not block.reduced and block is not blocks[-1]]
        self.can_hold = all(block.extents[-1] == self.length for block in self.full) and all(
            self._follows_columns(block.writes[0]) for block in self.kept
        )

    def decide(self, chooser: Chooser) -> "RowPlan":
        widths = machine.powers_of_two(
            min(8, machine.covering(self.length)), min(_MOST_THREADS, machine.covering(self.length))
        )
        width = chooser.choose("width", widths)
        heights = machine.powers_of_two(1, _SMALL_BLOCK // width)
        height = chooser.choose("height", [n for n in heights if self.rows % n == 0])
        held = ceil_div(self.length, width) * (len(self.holdable) + len(self.kept))
        holds = chooser.flag("holds", self.can_hold and 0 < held <= _MOST_HELD)
        options = min((threads.lane_options(block, self.length) for block in self.blocks), key=len)
        lanes = chooser.choose("lanes", options if holds else [1])
        return RowPlan(self, width, height, lanes, holds)

    def _follows_columns(self, access: Access) -> bool:
        """Whether every use of the buffer takes the same row's element in the column at hand."""
        uses = [
            (block, use)
            for block in self.blocks
            for use in (*block.reads, *block.writes)
            if use.name == access.name
        ]
        return access.shape[-1:] == (self.length,) and all(
            block.size > self.rows
            and use.plain[-1] == len(block.extents) - 1
            and use.plain[:-1] == access.plain[:-1]
            and all(
                size == 1 or (axis is not None and axis < self.depth)
                for axis, size in zip(use.plain[:-1], use.shape, strict=False)
            )
            for block, use in uses
        )


@dataclass
class RowPlan:
    stage: RowStage
    width: int
    """Threads of one row."""
    height: int
    """Rows of one block."""
    lanes: int
    holds: bool

    def describe(self) -> tuple[float, dict[str, float]]:
        stage = self.stage
        own = ceil_div(stage.length, self.width * self.lanes) * self.lanes
        reductions = sum(bool(block.reduced) for block in stage.blocks)
        passes = 1 if self.holds else reductions + 1
        arithmetic = sum(2 + 10 * block.costly * (1 if self.holds else 2) for block in stage.full)
        folding = reductions * (2 * self.width.bit_length() + 20 * (self.width > machine.WARP))
        issued = own * (arithmetic + 4 * (passes + 1) / self.lanes) + folding + 20
        count = self.width * self.height
        inner = {write.name for block in stage.blocks[:-1] for write in block.writes}
        accesses = [a for b in stage.blocks for a in (*b.reads, *b.writes) if a.name not in inner]
        is_strided = any(
            read.stride(len(block.extents) - 1) not in (0, 1)
            for block in stage.full
            for read in block.reads
        )
        distinct = threads.distinct_bytes(accesses)
        waits = 1 if self.holds else passes * ceil_div(own, 4)
        kernel = machine.Kernel(
            stage.hardware,
            blocks=stage.rows // self.height,
            threads=count,
            registers=20 + own * (len(stage.holdable) + len(stage.kept)) * self.holds,
            busy_cycles=ceil_div(count, machine.WARP) * issued / machine.SCHEDULERS,
            stalled_cycles=machine.MEMORY_LATENCY * waits + 12 * folding,
            loaded_bytes=4 * self.height * stage.length * (passes + 1) * (8 if is_strided else 1),
            distinct_bytes=distinct,
        )
        cycles, features = kernel.describe()
        features |= {"row_threads": self.width, "lanes": self.lanes, "holds": self.holds}
        return cycles, features | {"own": own}

    def apply(self, schedule: s_tir.Schedule) -> None:
        stage, (*earlier, last) = self.stage, self.stage.blocks
        kept = stage.kept if self.holds else []
        threads.inline(schedule, (b for b in earlier if not b.reduced and b not in kept))
        blocks = [block for block in earlier if block.reduced or block in kept]
        handles = [schedule.get_sblock(block.name) for block in (*blocks, last)]
        held = [self._hold(schedule, read, handles) for read in stage.holdable if self.holds]

        rows = rewrite.fuse(schedule, list(schedule.get_loops(handles[-1])[: stage.depth]))
        grid, row = schedule.split(rows, [None, self.height])
        for handle in [*reversed(handles[:-1]), *held]:
            schedule.compute_at(handle, row, preserve_unit_loops=True)
        threads.bind_grid(schedule, grid)
        schedule.bind(row, "threadIdx.y")
        for handle in handles[:-1]:
            schedule.set_scope(handle, 0, "local")
        for handle in held:
            self._spread(schedule, handle, 1, is_reduction=False)
        for block, handle in zip((*blocks, last), handles, strict=True):
            if block in stage.full:
                columns = len(block.reduced) or len(block.extents) - stage.depth
                self._spread(schedule, handle, columns, bool(block.reduced))
        for handle in [*held, *(schedule.get_sblock(block.name) for block in kept)]:
            schedule.transform_layout(
                handle, ("write", 0), self._by_thread, assume_injective_transform=True
            )

    def _hold(self, schedule: s_tir.Schedule, read: Access, handles: list[Any]) -> Any:
        readers = [
            handle
            for handle in handles
            if any(region.source.name == read.name for region in schedule.get(handle).reads)
        ]
        index = rewrite.read_position(schedule, readers[0], read.buffer)
        return schedule.cache_read(readers[0], index, "local", readers)

    def _spread(
        self, schedule: s_tir.Schedule, handle: Any, columns: int, is_reduction: bool
    ) -> None:
        fused = rewrite.fuse(schedule, list(schedule.get_loops(handle)[-columns:]))
        steps, workers, lanes = schedule.split(fused, [None, self.width, self.lanes])
        schedule.reorder(workers, steps)
        schedule.bind(workers, "threadIdx.x")
        if self.holds:
            threads.unroll(schedule, steps)
        (threads.unroll if is_reduction else threads.vectorize)(schedule, lanes)

    def _by_thread(self, *index: Any) -> list[Any]:
        """Without the thread's number: each has its own buffer, which then fits its registers."""
        *row, column = index
        return [*row, column // (self.lanes * self.width), column % self.lanes]
