"""Cuts a function into kernels by its structure, each with the ways to schedule it."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import tvm
from tvm import s_tir

from tunefleet.core.hardware import Hardware
from tunefleet.core.model_program import IS_ATTENTION, LOGITS
from tunefleet.search.analysis.blocks import Block, consumers_of, is_output
from tunefleet.search.analysis.outline import Outline
from tunefleet.search.choices import Candidate, Chooser, Plan, Stage, decide_stages
from tunefleet.search.gpu import attention, pipelines, rows, tensor_cores
from tunefleet.search.gpu.points import PointStage
from tunefleet.search.gpu.products import COLUMNS, ROWS, Product
from tunefleet.search.gpu.tiles import TileStage
from tunefleet.search.messages import OWN_GPU_SPACE

TILES, TENSOR_CORES, DIRECT, PIPELINES = range(4)
"""The ways to compute a product. A pipeline's is the last one plus its unit."""
_NARROW = 16
"""A product with fewer rows or columns reuses so little that it may do without shared tiles."""


class GpuSpace:
    """Raises `Unrecognised` for a function that it has no stages for."""

    name = OWN_GPU_SPACE

    def __init__(
        self, module: tvm.IRModule, hardware: Hardware, constants: Sequence[int] = ()
    ) -> None:
        self._hardware = hardware
        is_attention = IS_ATTENTION in module["main"].attrs
        self.outline = Outline(module, kept=[LOGITS] * is_attention)
        self._constants = {str(module["main"].params[n].name) for n in constants}
        self._blocks = self.outline.blocks
        self._sketches = [self._stages(self._blocks)]
        if runs := self._row_runs():
            fused = [rows.RowStage(run, depth, hardware) for run, depth in runs]
            others = [block for block in self._blocks if not any(block in run for run, _ in runs)]
            self._sketches.append([*self._stages(others), *fused])
        if is_attention and (whole := self._attention()):
            self._sketches.append([whole])

    def candidate(self, chooser: Chooser) -> Candidate:
        sketch = chooser.choose("sketch", range(len(self._sketches)))
        return decide_stages(self._sketches[sketch], chooser, sketch)

    def schedule(self, candidate: Candidate) -> s_tir.Schedule:
        schedule = self.outline.schedule.copy()
        for plan in candidate.plans:
            plan.apply(schedule)
        return schedule

    def _stages(self, blocks: list[Block]) -> list[Stage]:
        """A kernel for each reduction with what it can absorb, and for each block left over."""
        stages: list[Stage] = []
        free = [block for block in blocks if not block.reduced]
        for block in blocks:
            if block.reduced:
                epilogue = self.outline.epilogue(block) if len(block.writes) == 1 else None
                epilogue = epilogue if epilogue in free else None
                producers = [b for b in self.outline.producers(block) if b in free and _is_light(b)]
                free = [b for b in free if b is not epilogue and b not in producers]
                stages.append(self._reduction(block, producers, epilogue))
        return [*stages, *(PointStage(block, [], None, self._hardware) for block in free)]

    def _reduction(self, block: Block, producers: list[Block], epilogue: Block | None) -> Stage:
        direct = PointStage(block, producers, epilogue, self._hardware)
        if (work := self._product(block, producers, epilogue)) is None:
            return direct
        ways: dict[int, Stage] = {TILES: TileStage(work)}
        units = pipelines.units_for(work)
        if tensor_cores.can_take(work) and not units:
            ways[TENSOR_CORES] = tensor_cores.TensorCoreStage(work)
        if _is_narrow(work):
            ways[DIRECT] = direct
        for unit in units:
            ways[PIPELINES + unit] = pipelines.PipelineStage(work, unit, self._constants)
        return _OneOf(ways)

    def _product(
        self, block: Block, producers: Sequence[Block] = (), epilogue: Block | None = None
    ) -> Product | None:
        with suppress(ValueError):
            return Product(block, list(producers), epilogue, self._hardware)
        return None

    def _attention(self) -> attention.AttentionStage | None:
        ends = [
            self._product(block, self.outline.producers(block), self.outline.epilogue(block))
            for block in self._blocks
            if block.is_product and block.reduced
        ]
        if len(ends) != 2 or (scoring := ends[0]) is None or (mixing := ends[1]) is None:
            return None
        mixing.producers = [
            b for b in mixing.producers if b.writes[0].name != mixing.operands[0].read.name
        ]
        taken = [b for x in (scoring, mixing) for b in (*x.producers, x.block, x.epilogue)]
        softmax = [block for block in self._blocks if block not in taken]
        depth, unit = rows.depth_of(softmax), attention.unit_for(scoring, mixing)
        if (
            not depth
            or unit is None
            or [b for b in softmax if b.name.startswith((LOGITS, "reused"))]
        ):
            return None
        return attention.AttentionStage(
            scoring, rows.RowStage(softmax, depth, self._hardware), mixing, unit
        )

    def _row_runs(self) -> list[tuple[list[Block], int]]:
        """The longest runs of blocks that can share their rows, each with its depth."""
        runs, start = [], 0
        while start < len(self._blocks):
            ends = range(len(self._blocks), start, -1)
            possible = (self._blocks[start:end] for end in ends)
            found = next(((run, d) for run in possible if (d := self._row_depth(run))), None)
            runs += [found] if found else []
            start += len(found[0]) if found else 1
        return runs

    def _row_depth(self, run: list[Block]) -> int | None:
        for block in run:
            if (work := self._product(block)) and not _is_narrow(work):
                return None
        for block in run[:-1]:
            consumers = consumers_of(block, self._blocks)
            is_private = consumers and all(consumer in run for consumer in consumers)
            if not is_private or is_output(block, self.outline.schedule):
                return None
        return rows.depth_of(run)


def _is_narrow(work: Product) -> bool:
    return min(work.sizes[ROWS], work.sizes[COLUMNS]) < _NARROW


def _is_light(producer: Block) -> bool:
    """Whether it does little more than move data, so that it can be computed at each use."""
    return not producer.costly and not producer.in_place and len(producer.reads) <= 2


@dataclass
class _OneOf:
    ways: dict[int, Stage]

    def decide(self, chooser: Chooser) -> Plan:
        way = chooser.choose("way", list(self.ways))
        chooser.prefix += f"{way}."
        return self.ways[way].decide(chooser)
