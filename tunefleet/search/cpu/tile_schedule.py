"""Turns a tiling into schedule instructions.

Every buffer is in the `global` scope. On a CPU that is the only one that TVM puts on the stack,
when it is small; `local` always costs a call to the allocator.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tvm import s_tir

from tunefleet.compiler.patches import prefetching, repeated_rows, zero_terms
from tunefleet.search import loops as rewrite
from tunefleet.search.analysis.blocks import Access, Block
from tunefleet.search.choices import Chooser
from tunefleet.search.cpu import dot_products
from tunefleet.search.cpu.tile_estimate import describe_tiling
from tunefleet.search.cpu.tiles import Contraction, Placement, Tiling, decide_tiling

_MAX_PEELED_AXES = 2
"""Each one triples the code."""


class TileStage:
    def __init__(self, work: Contraction) -> None:
        self.work = work

    def decide(self, chooser: Chooser) -> "TilePlan":
        return TilePlan(self.work, decide_tiling(self.work, chooser))


@dataclass
class TilePlan:
    work: Contraction
    tiling: Tiling

    def describe(self) -> tuple[float, dict[str, float]]:
        return describe_tiling(self.work, self.tiling)

    def apply(self, schedule: s_tir.Schedule) -> None:
        _Scheduler(schedule, self.work, self.tiling).run()


@dataclass
class _Loops:
    panels: Any
    reduction_block: Any | None
    tiles: list[Any]
    tiles_of: dict[int, Any]
    reduction: list[Any]
    unrolled: list[Any]
    vector: Any

    @property
    def panel_body(self) -> Any:
        """The loop at whose start a panel's operands are prepared."""
        return self.panels if self.reduction_block is None else self.reduction_block


class _Scheduler:
    def __init__(self, schedule: s_tir.Schedule, work: Contraction, tiling: Tiling) -> None:
        self.schedule, self.work, self.tiling = schedule, work, tiling
        self.block = work.block
        self.handle = schedule.get_sblock(work.block.name)
        self.width = tiling.tile[tiling.vector_axis]
        self.padded = {a for a, size in enumerate(tiling.extents) if size != work.block.extents[a]}

    def run(self) -> None:
        schedule, tiling = self.schedule, self.tiling
        if self.padded:
            self._pad()
        packs = [
            (read, self._copy_of(read), placement)
            for read, placement in zip(self.block.reads, tiling.packs, strict=True)
            if placement
        ]
        store = self._store()
        loops = self._tile_loops()
        finished = loops.panels if loops.reduction_block is not None else loops.tiles[-1]
        schedule.reverse_compute_at(store, finished, preserve_unit_loops=True)
        for _, handle, placement in packs:
            if placement is Placement.IN_PANEL:
                schedule.compute_at(handle, loops.panel_body, preserve_unit_loops=True)
        for producer, placement in zip(self.work.producers, tiling.producers, strict=True):
            self._place_producer(producer, placement, loops)

        if tiling.cores > 1 and rewrite.extent_of(schedule, loops.panels) > 1:
            schedule.parallel(loops.panels)
        for loop in loops.unrolled:
            schedule.unroll(loop)
        if tiling.dot is None:
            self._vectorize_tile(loops.vector)
        self._shape_store(store)
        for read, handle, placement in packs:
            self._shape_copy(read, handle, placement)
        first = loops.reduction[0] if loops.reduction_block is None else loops.reduction_block
        init = schedule.decompose_reduction(self.handle, first)
        if loops.reduction_block is not None and tiling.vector_tiles_first:
            self._clear_by_rows(init, loops)
        if tiling.dot:
            self._vectorize_tile(schedule.get_loops(init)[-1])
            vectors, lanes = schedule.split(loops.vector, [None, dot_products.DOT_LANES])
            schedule.unroll(vectors)
            update = schedule.get_sblock(f"{self.block.name}_update")
            dot_products.tensorize(schedule, update, lanes, tiling.dot, self.work.lanes)
        elif self._is_guarded():
            real = {a: self.block.extents[a] for a in sorted(self.padded)}
            repeated_rows.mark(schedule, schedule.get_sblock(f"{self.block.name}_update"), real)
        if sieves := [(s.modulus, s.offset, *s.factors) for s in tiling.sieves]:
            zero_terms.mark(schedule, schedule.get_sblock(f"{self.block.name}_update"), sieves)
        if tiling.prefetched is not None:
            self._prefetch(self.block.reads[tiling.prefetched], loops)

    def _is_guarded(self) -> bool:
        placed = zip(self.block.reads, self.tiling.packs, strict=True)
        return any(read.axes & self.padded and not placement for read, placement in placed)

    def _prefetch(self, read: Access, loops: _Loops) -> None:
        schedule = self.schedule
        rolled = [loop for loop in loops.reduction if not any(map(loop.same_as, loops.unrolled))]
        if rolled:
            turns = math.prod(rewrite.extent_of(schedule, loop) for loop in rolled)
            strip_bytes = self.width * read.item_size
            strip_bytes *= math.prod(self.tiling.panel[axis] for axis in self.block.reduced)
            prefetching.mark(
                schedule, rolled[-1], f"{read.name}_", len(rolled), strip_bytes // turns
            )

    def _clear_by_rows(self, init: Any, loops: _Loops) -> None:
        """LLVM unrolls a panel's columns into thousands of stores, which take seconds to emit."""
        tiles = list(self.schedule.get_loops(init)[1 : 1 + len(loops.tiles)])
        along_vector = loops.tiles_of[self.tiling.vector_axis]
        vector_tiles = tiles.pop([t.same_as(along_vector) for t in loops.tiles].index(True))
        self.schedule.reorder(*tiles, vector_tiles)

    def _pad(self) -> None:
        """`pad_einsum` takes only plain indices, so a window hides behind a copy meanwhile."""
        schedule = self.schedule
        stand_ins = [
            schedule.reindex(self.handle, ("read", self._position_of(read)))
            for read in self.block.reads
            if not read.is_plain
        ]
        multiples = [n * self.tiling.steps_at_once(a) for a, n in enumerate(self.tiling.tile)]
        schedule.pad_einsum(self.handle, multiples)
        for read, placement in zip(self.block.reads, self.tiling.packs, strict=True):
            if read.axes & self.padded and not placement:
                name = f"{read.name}_pad" if read.is_plain else f"{read.name}_reindex_pad"
                schedule.compute_inline(schedule.get_sblock(name))
        for stand_in in stand_ins:
            schedule.compute_inline(stand_in)

    def _copy_of(self, read: Access) -> Any:
        if read.axes & self.padded:
            return self.schedule.get_sblock(f"{read.name}_pad")
        return self.schedule.cache_read(self.handle, self._position_of(read), "global")

    def _position_of(self, read: Access) -> int:
        return rewrite.read_position(self.schedule, self.handle, read.buffer)

    def _store(self) -> Any:
        """The block that moves finished sums from the accumulator to their destination."""
        schedule, epilogue = self.schedule, self.work.epilogue
        if self.padded & self.work.output.axes:
            (store,) = schedule.get_consumers(self.handle)
            if epilogue is not None:
                schedule.compute_inline(store)
        elif epilogue is None:
            return schedule.cache_write(self.handle, 0, "global")
        return store if epilogue is None else schedule.get_sblock(epilogue.name)

    def _tile_loops(self) -> _Loops:
        schedule, tiling, vector_axis = self.schedule, self.tiling, self.tiling.vector_axis
        loops = schedule.get_loops(self.handle)
        split, phases = {}, []
        for axis in self.block.spatial:
            counts = [None, tiling.panel[axis] // tiling.tile[axis], tiling.tile[axis]]
            split[axis] = list(schedule.split(loops[axis], counts))
            if (period := tiling.phases[axis]) > 1:
                split[axis][-1], phase = schedule.split(split[axis][-1], [None, period])
                phases.append(phase)
        rows = [axis for axis in self.block.spatial if axis != vector_axis]
        # Axes that every operand has, such as a batch, share nothing and so go outermost.
        batch = [a for a in rows if all(a in r.plain for r in self.block.reads)]
        rows = [axis for axis in rows if axis not in batch]

        def level(position: int, vector_first: bool) -> list[Any]:
            order = [vector_axis, *rows] if vector_first else [*rows, vector_axis]
            return [split[axis][position] for axis in (*batch, *order)]

        reduction = {axis: loops[axis] for axis in tiling.reduced}
        blocks = []
        if (blocked := tiling.blocked_axis) is not None:
            outer, reduction[blocked] = schedule.split(
                loops[blocked], [None, tiling.panel[blocked]]
            )
            blocks.append(outer)
        within_lane = []
        if dot := tiling.dot:
            parts = schedule.split(reduction[dot.axis], [None, dot.length])
            reduction[dot.axis], *within_lane = parts
        steps, unrolled = self._unroll_reduction(reduction)
        panels, tiles = level(0, tiling.vector_panels_first), level(1, tiling.vector_tiles_first)
        *tile_rows, vector = level(2, vector_first=False)
        schedule.reorder(
            *panels, *blocks, *tiles, *phases, *steps, *tile_rows, vector, *within_lane
        )
        fused = rewrite.fuse(schedule, panels)
        block, tiles_of = next(iter(blocks), None), {a: parts[1] for a, parts in split.items()}
        return _Loops(fused, block, tiles, tiles_of, steps, unrolled + tile_rows, vector)

    def _unroll_reduction(self, reduction: dict[int, Any]) -> tuple[list[Any], list[Any]]:
        """The reduction's loops in order, and those among them to unroll."""
        steps: list[Any] = []
        unrolled: list[Any] = []
        remaining = self.tiling.unroll
        for axis, loop in reversed(reduction.items()):
            extent = self.tiling.panel[axis] // self.tiling.steps_at_once(axis)
            parts = [loop]
            if 1 < remaining < extent:
                parts = list(self.schedule.split(loop, [None, remaining]))
            if remaining > 1:
                unrolled.append(parts[-1])
            remaining = max(1, remaining // extent)
            steps = parts + steps
        return steps, unrolled

    def _place_producer(self, producer: Block, placement: Placement, loops: _Loops) -> None:
        schedule = self.schedule
        handle = schedule.get_sblock(producer.name)
        if placement is Placement.INLINED:
            schedule.compute_inline(handle)
            self._peel_borders(producer, loops)
            return
        if placement is not Placement.UP_FRONT:
            home = loops.tiles[-1] if placement is Placement.IN_TILE else loops.panel_body
            schedule.compute_at(handle, home, preserve_unit_loops=True)
        *outer, last = schedule.get_loops(handle)[-len(producer.extents) :]
        if placement is Placement.UP_FRONT:
            rewrite.parallelize_outer(schedule, outer, self.tiling.cores)
        elif placement is Placement.IN_TILE:
            # Unrolled, its values can stay in registers.
            for loop in outer:
                if rewrite.extent_of(schedule, loop) > 1:
                    schedule.unroll(loop)
        vectors = 1 if self.width & (self.width - 1) else 4
        rewrite.vectorize_block(schedule, producer, last, vectors * self.work.lanes)

    def _peel_borders(self, producer: Block, loops: _Loops) -> None:
        """Tiles at a border get code of their own, so that the others check nothing."""
        axes = sorted(self.work.border_axes(producer) & loops.tiles_of.keys())
        for axis in axes[-_MAX_PEELED_AXES:]:
            if rewrite.extent_of(self.schedule, loops.tiles_of[axis]) > 2:
                rewrite.peel(self.schedule, loops.tiles_of[axis])

    def _shape_store(self, store: Any) -> None:
        schedule, output, vector_axis = self.schedule, self.work.output, self.tiling.vector_axis
        if output.plain[-1] != vector_axis:
            layout = _with_last(output.plain.index(vector_axis))
            schedule.transform_layout(
                self.handle, ("write", 0), layout, assume_injective_transform=True
            )
        rank = len(schedule.get(store).iter_vars)
        *rows, last = schedule.get_loops(store)[-rank:]
        if self.tiling.blocked_axis is None and output.plain[-1] == vector_axis:
            for loop in rows:
                schedule.unroll(loop)
        if output.plain[-1] == vector_axis and vector_axis not in self.padded:
            self._vectorize_tile(last)

    def _vectorize_tile(self, loop: Any) -> None:
        """LLVM keeps one wide vector in registers only if its width is a power of two."""
        is_one_tile = rewrite.extent_of(self.schedule, loop) == self.width
        if self.width & (self.width - 1) and (is_one_tile or self.width % self.work.lanes == 0):
            rewrite.vectorize(self.schedule, loop, self.work.lanes, unroll=is_one_tile)
        else:
            rewrite.vectorize(self.schedule, loop, self.width)

    def _shape_copy(self, read: Access, handle: Any, placement: Placement) -> None:
        """Lay a streamed operand out as strips one tile wide, in the order they are read."""
        schedule, vector_axis = self.schedule, self.tiling.vector_axis
        loops = list(schedule.get_loops(handle)[-len(read.shape) :])
        last_axis = read.plain[-1]
        sizes = {read.plain.index(vector_axis): self.width} if vector_axis in read.plain else {}
        if (dot := self.tiling.dot) and (sizes or read.stride(dot.axis) != 1):
            sizes[read.plain.index(dot.axis)] = dot.length
        if sizes:
            # The reduction's sieved axes have moved outward, and their dimensions follow.
            late = [a for a in self.tiling.reduced if self.tiling.sieves and a in read.plain]
            layout = _in_strips(sizes, [read.plain.index(axis) for axis in late])
            schedule.transform_layout(handle, ("write", 0), layout, assume_injective_transform=True)
            for dimension, size in sizes.items():
                loops[dimension], inner = schedule.split(loops[dimension], [None, size])
                loops.append(inner)
                last_axis = read.plain[dimension]
            schedule.reorder(*loops)
        *outer, last = loops
        if placement is Placement.UP_FRONT:
            rewrite.parallelize_outer(schedule, outer, self.tiling.cores)
        # A bounds check inside the loop would make TVM scalarise it; LLVM masks it instead.
        if last_axis in self.padded:
            return
        if last_axis == vector_axis:
            self._vectorize_tile(last)
        elif dot and last_axis == dot.axis and read.stride(dot.axis) != 1:
            # LLVM then interleaves whole vectors, where TVM would gather each lane's few values.
            schedule.unroll(last)
        else:
            rewrite.vectorize(schedule, last, 4 * self.work.lanes)


def _with_last(moved: int) -> Callable[..., list[Any]]:
    return lambda *index: [*index[:moved], *index[moved + 1 :], index[moved]]


def _in_strips(sizes: dict[int, int], late: list[int]) -> Callable[..., list[Any]]:
    """Cut these dimensions into pieces of these sizes, which go last. The first counts strips.

    The `late` dimensions come just before the pieces, in that order.
    """
    strips = next(iter(sizes))

    def layout(*index: Any) -> list[Any]:
        outer = [i // sizes[n] if n in sizes else i for n, i in enumerate(index)]
        inner = [index[dimension] % size for dimension, size in sizes.items()]
        order = [strips, *(n for n in range(len(index)) if n not in (strips, *late)), *late]
        return [*(outer[n] for n in order), *inner]

    return layout
