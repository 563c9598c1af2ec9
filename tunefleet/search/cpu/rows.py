"""Elementwise work and reductions along rows: softmax, norms, gathers, dot products, long sums.

Blocks that share their leading axes run back to back on a few rows at a time, which then stay in
cache. A reduction keeps one partial result in each vector lane.
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from tvm import s_tir

from tunefleet.core.hardware import Hardware
from tunefleet.search import loops as rewrite
from tunefleet.search.analysis.blocks import Block
from tunefleet.search.analysis.rows import row_depth, shared_depth
from tunefleet.search.choices import Chooser, ceil_div, divisors, imbalance

_LAST_PARTIALS = 4
_SHORT_ROW = 4096


class RowStage:
    def __init__(self, blocks: list[Block], hardware: Hardware) -> None:
        self.blocks = blocks
        self.hardware = hardware
        self.depth = shared_depth(blocks) if len(blocks) > 1 else row_depth(blocks[0])
        self.rows = blocks[0].extents[: self.depth]

    def decide(self, chooser: Chooser) -> "RowPlan":
        cores = rewrite.choose_cores(chooser, self.hardware, sum(b.size for b in self.blocks))
        tiles = [1] * self.depth
        room = self.hardware.vector_registers
        for axis in self._tiled_axes():
            tiles[axis] = chooser.choose(f"rows{axis}", divisors(self.rows[axis], min(room, 16)))
            room //= tiles[axis]
        widths = [
            chooser.choose(f"width{position}", self._widths(block))
            for position, block in enumerate(self.blocks)
        ]
        chunks = chooser.choose("chunks", self._chunk_counts(cores, widths[0]))
        return RowPlan(self, cores, tiles, widths, chunks)

    def lanes(self, block: Block) -> int:
        return rewrite.lanes_of(self.hardware, block.writes[0].item_size)

    def _tiled_axes(self) -> list[int]:
        long_axes = [axis for axis, extent in enumerate(self.rows) if extent > 1]
        reuses_rows = any(
            block.reduced and len(read.axes) < len(block.extents)
            for block in self.blocks
            for read in block.reads
        )
        return long_axes[-2:] if reuses_rows else long_axes[-1:]

    def _widths(self, block: Block) -> list[int]:
        if len(block.extents) == self.depth:
            return [1]
        extent, lanes = block.extents[-1], self.lanes(block)
        widths = [lanes * count for count in (1, 2, 4) if lanes * count <= extent]
        if extent % lanes:
            widths += [d for d in divisors(extent, 2 * lanes) if d >= lanes // 2 or d == extent]
        return sorted(set(widths)) or [extent]

    def _chunk_counts(self, cores: int, width: int) -> list[int]:
        """Where there are too few rows for the cores, the columns are shared out as well."""
        block, rows = self.blocks[0], math.prod(self.rows)
        if len(self.blocks) > 1 or len(block.extents) == self.depth or rows >= 8 * cores:
            return [1]
        extent = block.extents[self.depth]
        step = width if len(block.extents) == self.depth + 1 else 1
        counts = [cores * times for times in (1, 2, 4) if cores * times * step <= extent]
        if cores == 1 or not counts:
            return [1]
        return [1, *counts] if rows >= cores or block.size < _SHORT_ROW else counts


@dataclass
class _Nest:
    """A block with its loops in the order: parallel, rows of the tile, columns."""

    source: Block
    handle: Any
    width: int
    """Lanes of its last loop; 1 leaves that loop scalar."""
    reduction_loops: int = 0
    """How many loops, just outside the tile's rows, feed the partial results."""
    has_tail: bool = False


@dataclass
class RowPlan:
    stage: RowStage
    cores: int
    tiles: list[int]
    widths: list[int]
    chunks: int

    def describe(self) -> tuple[float, dict[str, float]]:
        stage, tile = self.stage, math.prod(self.tiles)
        rows = math.prod(stage.rows)
        jobs = rows // tile * self.chunks
        cycles = folding = 0.0
        features: dict[str, float] = {}
        for position, (block, width) in enumerate(zip(stage.blocks, self.widths, strict=True)):
            vectors = ceil_div(width, stage.lanes(block))
            step = vectors * (len(block.reads) + 1) / 2 + 0.5
            if block.reduced:
                loaded = sum(
                    math.prod(t for axis, t in enumerate(self.tiles) if axis in read.axes)
                    for read in block.reads
                )
                step = max(4 / tile, vectors * loaded / tile, vectors / 2)
                step *= 1.5 if vectors * tile > stage.hardware.vector_registers else 1
                # Folding the lanes is a chain of dependent steps, which only other rows can hide.
                folding += (10 + 70 / tile) * rows * self.chunks
            tail = block.extents[-1] % width if len(block.extents) > stage.depth else 0
            cycles += block.size / width * step + rows * (
                ceil_div(tail, stage.lanes(block)) + 2 * tail.bit_count()
            )
            features |= {f"width{position}": float(width), f"tail{position}": float(tail)}
        features["folding_share"] = folding / cycles
        cycles = (cycles + folding) * imbalance(jobs, self.cores) / self.cores
        features |= {"row_tile": tile, "jobs": jobs, "chunks": self.chunks, "cores": self.cores}
        features |= {f"row_tile{axis}": size for axis, size in enumerate(self.tiles[::-1][:2])}
        features |= self._demands(jobs)
        return cycles + (rewrite.LAUNCH_CYCLES if self.cores > 1 else 0), features

    def _demands(self, jobs: int) -> dict[str, float]:
        """As shares of what the device has."""
        stage, hardware, tile = self.stage, self.stage.hardware, math.prod(self.tiles)
        touched = {a.name: a for block in stage.blocks for a in (*block.reads, *block.writes)}
        size = sum(math.prod(access.shape) * access.item_size for access in touched.values())
        features = {
            "panels_a_core": jobs / self.cores,
            "rows_l1": size / jobs / hardware.l1_bytes,
            "rows_l2": size / hardware.l2_bytes,
            "row_vectors": max(b.size / stage.lanes(b) for b in stage.blocks) / jobs / tile,
        }
        kinds: dict[str, list[tuple[Block, int]]] = defaultdict(list)
        for block, width in zip(stage.blocks, self.widths, strict=True):
            if len(block.extents) > stage.depth:
                kind = "sum" if block.reduced else "costly" if block.costly else "plain"
                kinds[kind].append((block, width))
        for kind, members in kinds.items():
            features[f"{kind}_vectors"] = fmean(w / stage.lanes(b) for b, w in members)
            features[f"{kind}_tail"] = fmean(b.extents[-1] % w / b.extents[-1] for b, w in members)
        if sums := features.get("sum_vectors"):
            features["register_share"] = sums * tile / hardware.vector_registers
        return features

    def apply(self, schedule: s_tir.Schedule) -> None:
        nests = [
            nest
            for block, width in zip(self.stage.blocks, self.widths, strict=True)
            for nest in self._arrange(schedule, block, width)
        ]
        if not nests:
            return
        outer = [schedule.get_loops(nest.handle)[0] for nest in nests]
        shared = schedule.merge(*outer) if len(outer) > 1 else outer[0]
        if self.cores > 1 and rewrite.extent_of(schedule, shared) > 1:
            schedule.parallel(shared)
        for nest in nests:
            last = schedule.get_loops(nest.handle)[-1]
            if nest.width > 1 and nest.source.reduced:
                schedule.vectorize(last)
            elif nest.width > 1:
                rewrite.vectorize_block(schedule, nest.source, last, nest.width)
        # Last, because TVM vectorises only under reductions that still have their init.
        for nest in nests:
            if nest.reduction_loops:
                _, *loops = schedule.get_loops(nest.handle)
                for row in loops[nest.reduction_loops : -1]:
                    schedule.unroll(row)
                if nest.has_tail:
                    rewrite.peel_tail(schedule, loops[nest.reduction_loops - 1], loops[-1])
                else:
                    schedule.decompose_reduction(nest.handle, loops[0])

    def _arrange(self, schedule: s_tir.Schedule, block: Block, width: int) -> list[_Nest]:
        handle = schedule.get_sblock(block.name)
        if not block.extents:
            return []
        if block.in_place:
            rewrite.hide_own_read(schedule, handle, block)
        loops = list(schedule.get_loops(handle))
        outer, inner, columns = loops[: self.stage.depth], [], loops[self.stage.depth :]
        for axis, tile in enumerate(self.tiles):
            if tile > 1:
                outer[axis], rows = schedule.split(outer[axis], [None, tile])
                inner.append(rows)
        has_tail = bool(columns) and block.extents[-1] % width != 0
        if self.chunks > 1:
            step = width if len(columns) == 1 else 1
            extent = block.extents[self.stage.depth]
            length = ceil_div(extent, self.chunks * step) * step
            has_tail |= extent % length != 0
            chunk, columns[0] = schedule.split(columns[0], [None, length])
            outer.append(chunk)
        if inner:
            schedule.reorder(*outer, *inner, *columns)
        if self.chunks > 1 and self.stage.depth in block.reduced:
            handle = schedule.rfactor(outer[-1], 0)
            loops = list(schedule.get_loops(handle))
            outer, inner, columns = _cut(loops, len(outer), len(inner))
        if outer:
            rewrite.fuse(schedule, outer)
        else:
            schedule.add_unit_loop(loops[0])
        if not block.reduced:
            return [_Nest(block, handle, width if columns else 1)]
        if width == 1 or block.reduced != tuple(range(self.stage.depth, len(block.extents))):
            return [_Nest(block, handle, 1)]
        return self._in_lanes(schedule, _Nest(block, handle, width, len(columns), has_tail))

    def _in_lanes(self, schedule: s_tir.Schedule, first: _Nest) -> list[_Nest]:
        """Reduce into `width` partial results, fold those in vector steps, and add up the rest."""
        lanes, handle = self.stage.lanes(first.source), first.handle
        widths = [first.width]
        widths += [w for w in (lanes, _LAST_PARTIALS) if first.width > w and first.width % w == 0]
        nests: list[_Nest] = []
        for width in dict.fromkeys(widths):
            count = 1 if nests else first.reduction_loops
            _, lane = schedule.split(schedule.get_loops(handle)[-1], [None, width])
            partial = schedule.rfactor(lane, -1)
            _, *loops, lane = schedule.get_loops(partial)
            schedule.reorder(*loops[-count:], *loops[:-count], lane)
            nests.append(_Nest(first.source, partial, width, count, first.has_tail and not nests))
        return [*nests, _Nest(first.source, handle, 1)]


def _cut(loops: list[Any], first: int, second: int) -> tuple[list[Any], list[Any], list[Any]]:
    return loops[:first], loops[first : first + second], loops[first + second :]
