"""The schedule space made for the device: it cuts a function into stages by their structure."""

import math
from collections.abc import Sequence
from dataclasses import replace

import tvm
from tvm import s_tir

from tunefleet.kernel import Hardware
from tunefleet_scheduler.search import vector_math
from tunefleet_scheduler.search.blocks import (
    Block,
    Unrecognised,
    consumers_of,
    is_output,
    read_blocks,
)
from tunefleet_scheduler.search.choices import Candidate, Chooser, Stage
from tunefleet_scheduler.search.rows import RowStage, shared_depth
from tunefleet_scheduler.search.tile_schedule import TileStage
from tunefleet_scheduler.search.tiles import Contraction

_FEW_ROWS = 16


class DeviceSpace:
    """Raises `Unrecognised` for a function that it has no stages for."""

    name = "device/1"

    def __init__(
        self, module: tvm.IRModule, hardware: Hardware, constants: Sequence[int] = ()
    ) -> None:
        self._hardware = hardware
        self._inlined = s_tir.Schedule(module, seed=1, error_render_level="fast")
        self._blocks = _inline_cheap_blocks(self._inlined)
        self._constants = frozenset(self._inlined.mod["main"].params[n] for n in constants)
        tileable = {b.name: work for b in self._blocks if (work := self._contraction(b))}
        needed = {name: work for name, work in tileable.items() if not _is_dot(work.block)}
        self._sketches = [self._stages(tileable)]
        if len(needed) < len(tileable):
            self._sketches.append(self._stages(needed))

    def candidate(self, chooser: Chooser) -> Candidate:
        sketch = chooser.choose("sketch", range(len(self._sketches)))
        candidate = Candidate(chooser.decisions, chooser.options, 0.0, {"sketch": sketch})
        stages = self._sketches[sketch]
        for position, stage in enumerate(stages):
            chooser.prefix = f"{sketch}.{position}."
            plan = stage.decide(chooser)
            cycles, features = plan.describe()
            candidate.plans.append(plan)
            candidate.cycles += cycles
            if position:
                features = {f"{name}.{position}": value for name, value in features.items()}
            candidate.features |= features
        return candidate

    def schedule(self, candidate: Candidate) -> s_tir.Schedule:
        schedule = self._inlined.copy()
        for plan in candidate.plans:
            plan.apply(schedule)
        if any(block.costly for block in self._blocks):
            vector_math.import_definitions(schedule)
        return schedule

    def _contraction(self, block: Block) -> Contraction | None:
        if not block.reduced or len(block.writes) > 1:
            return None
        if not set(block.spatial) - _unit_axes(block) <= set(block.writes[0].plain):
            return None
        earlier = self._blocks[: self._blocks.index(block)]
        producers = [
            other
            for other in earlier
            if self._only_consumer(other) is block and other.extents and not other.reduced
        ]
        work = Contraction(
            block, producers, self._epilogue(block, earlier), self._hardware, self._constants
        )
        reuses = any(
            axis not in read.axes for read in block.reads for axis in work.long_axes
        ) and any(read.axes.issuperset(block.reduced) for read in block.reads)
        if not work.vector_axes or (_is_dot(block) and not (reuses and _has_two_operands(block))):
            return None
        return work

    def _only_consumer(self, block: Block) -> Block | None:
        consumers = consumers_of(block, self._blocks)
        return consumers[0] if len(consumers) == 1 and not is_output(block, self._inlined) else None

    def _epilogue(self, block: Block, earlier: list[Block]) -> Block | None:
        """The consumer, if it maps each sum to one element and needs nothing computed later."""
        consumer = self._only_consumer(block)
        if consumer is None or consumer.reduced or consumer.in_place:
            return None
        if consumer.extents != block.writes[0].shape:
            return None
        own_element = all(
            axis == position or consumer.extents[position] == 1
            for read in consumer.reads_of(block)
            for position, axis in enumerate(read.plain)
        )
        later = self._blocks[len(earlier) + 1 :]
        return consumer if own_element and not any(map(consumer.reads_of, later)) else None

    def _stages(self, tiled: dict[str, Contraction]) -> list[Stage]:
        epilogues = {work.epilogue.name for work in tiled.values() if work.epilogue}
        absorbed = epilogues | {b.name for work in tiled.values() for b in work.producers}
        stages: list[Stage] = []
        for block in self._blocks:
            if work := tiled.get(block.name):
                producers = [b for b in work.producers if b.name not in epilogues]
                stages.append(TileStage(replace(work, producers=producers)))
            elif block.name in absorbed:
                continue
            elif stages and isinstance(stages[-1], RowStage) and self._joins(stages[-1], block):
                stages[-1] = RowStage([*stages[-1].blocks, block], self._hardware)
            else:
                stages.append(RowStage([block], self._hardware))
        return stages

    def _joins(self, stage: RowStage, block: Block) -> bool:
        """Whether the block follows the stage directly and leaves rows enough for the cores."""
        if self._blocks[self._blocks.index(block) - 1] is not stage.blocks[-1]:
            return False
        depth = shared_depth([*stage.blocks, block])
        rows = math.prod(block.extents[:depth])
        return depth > 0 and (rows >= self._hardware.cores or block.size < _FEW_ROWS * 1024)


def _unit_axes(block: Block) -> set[int]:
    return {axis for axis, extent in enumerate(block.extents) if extent == 1}


def _is_dot(block: Block) -> bool:
    """Whether every operand that runs along the reduction is contiguous in it."""
    last = len(block.extents) - 1
    along = [read for read in block.reads if last in read.axes]
    windowed = any(len(terms) > 1 for read in along for terms in read.terms)
    return last in block.reduced and not windowed and all(r.stride(last) == 1 for r in along)


def _has_two_operands(block: Block) -> bool:
    """Whether two different operands run along the reduction, unlike in a row's statistics."""
    return len({read.name for read in block.reads if block.reduced[-1] in read.axes}) > 1


def _inline_cheap_blocks(schedule: s_tir.Schedule) -> list[Block]:
    """Fold elementwise blocks into their consumers where that repeats no real work."""
    refused: set[str] = set()
    while True:
        blocks = read_blocks(schedule)
        if any(b.reads_of(later) for n, b in enumerate(blocks) for later in blocks[n + 1 :]):
            raise Unrecognised
        block = next(
            (b for b in blocks if b.name not in refused and _is_cheap(b, blocks, schedule)), None
        )
        if block is None:
            return blocks
        try:
            schedule.compute_inline(schedule.get_sblock(block.name))
        except s_tir.ScheduleError:
            refused.add(block.name)


def _is_cheap(block: Block, blocks: list[Block], schedule: s_tir.Schedule) -> bool:
    if block.reduced or block.in_place or is_output(block, schedule):
        return False
    uses = sum(other.size * len(other.reads_of(block)) for other in blocks)
    if block.costly or block.branch_axes is not None:
        return 0 < uses <= block.size
    only_forwards = len(block.reads) == 1 and not any(
        b.reduced for b in consumers_of(block, blocks)
    )
    return uses > 0 and (only_forwards or uses <= 4 * block.size)
