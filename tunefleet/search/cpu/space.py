"""The schedule space made for a CPU: it cuts a function into stages by their structure."""

import math
from collections.abc import Sequence
from dataclasses import replace

import tvm
from tvm import s_tir

from tunefleet.compiler.patches import vector_math
from tunefleet.core.hardware import Hardware
from tunefleet.search.analysis.blocks import Block
from tunefleet.search.analysis.outline import Outline
from tunefleet.search.analysis.rows import shared_depth
from tunefleet.search.analysis.sieves import sieves_of
from tunefleet.search.choices import Candidate, Chooser, Stage, decide_stages
from tunefleet.search.cpu.rows import RowStage
from tunefleet.search.cpu.tile_schedule import TileStage
from tunefleet.search.cpu.tiles import Contraction
from tunefleet.search.messages import OWN_CPU_SPACE

_FEW_ROWS = 16


class DeviceSpace:
    """Raises `Unrecognised` for a function that it has no stages for."""

    name = OWN_CPU_SPACE

    def __init__(
        self, module: tvm.IRModule, hardware: Hardware, constants: Sequence[int] = ()
    ) -> None:
        self._hardware = hardware
        self._outline = Outline(module)
        self._inlined, self._blocks = self._outline.schedule, self._outline.blocks
        self._constants = frozenset(self._inlined.mod["main"].params[n] for n in constants)
        for block in self._blocks:
            is_fixed = block.reads and all(read.buffer in self._constants for read in block.reads)
            if is_fixed and self._outline.only_consumer(block):
                self._constants |= {write.buffer for write in block.writes}
        tileable = {b.name: work for b in self._blocks if (work := self._contraction(b))}
        needed = {name: work for name, work in tileable.items() if not _is_dot(work.block)}
        self._sketches = [self._stages(tileable)]
        if len(needed) < len(tileable):
            self._sketches.append(self._stages(needed))

    def candidate(self, chooser: Chooser) -> Candidate:
        sketch = chooser.choose("sketch", range(len(self._sketches)))
        return decide_stages(self._sketches[sketch], chooser, sketch)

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
        producers, epilogue = self._outline.producers(block), self._outline.epilogue(block)
        sieves = sieves_of(block, self._blocks, self._inlined)
        work = Contraction(block, producers, epilogue, self._hardware, self._constants, sieves)
        reuses = any(
            axis not in read.axes for read in block.reads for axis in work.long_axes
        ) and any(read.axes.issuperset(block.reduced) for read in block.reads)
        if not work.vector_axes or (_is_dot(block) and not (reuses and _has_two_operands(block))):
            return None
        return work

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
