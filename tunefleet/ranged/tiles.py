"""Writes a reduction that reuses its operands, in the loop nest that the search tuned:

    panels (parallel) > reduction blocks > tiles of a panel > reduction > one register tile

Whole tiles away from any border take the tuned register tile. The others take smaller ones.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from tunefleet.compiler.patches.prefetching import CACHE_LINE
from tunefleet.core.dtypes import IN_A_WORD
from tunefleet.ranged import boxes
from tunefleet.ranged.boxes import Box, Span
from tunefleet.ranged.evaluation import Evaluator, Source
from tunefleet.ranged.indices import Index, product_of
from tunefleet.ranged.lookahead import Cursor
from tunefleet.ranged.memory import Lanes, Stored, dense, item_bytes, temporary, working_type
from tunefleet.ranged.padding import interior_of
from tunefleet.ranged.program import Block, Load, Tensor
from tunefleet.ranged.register_tiles import Cell, sum_cells
from tunefleet.ranged.rows import copy_of, last_long_axis, vector_points, write_elements
from tunefleet.ranged.stages import Tiles
from tunefleet.ranged.strips import StripCopy, TransposingCopy
from tunefleet.search.cpu.tiles import Placement

_BUSY_SUMS = 8
"""So many independent sums keep the multipliers busy."""
_FEW_ROWS = 4
_SHORT_EPILOGUE = 24

Columns = Sequence[tuple[Index, Lanes]]


def write_tiles(
    values: Evaluator, stage: Tiles, inlined: frozenset[Block], packed: Mapping[Tensor, Stored]
) -> None:
    """Producers that run up front have run."""
    TileWriter(stage, inlined).write(replace(values, copies=packed))


class TileWriter:
    def __init__(self, stage: Tiles, inlined: frozenset[Block]) -> None:
        self.stage, self.block, self.tile = stage, stage.block, stage.panels.tile
        self.loads = stage.block.loads(inlined)
        self.last = stage.epilogue or copy_of(stage.block.output)
        self.width, self.output_axis = (
            self.tile[stage.vector_axis],
            last_long_axis(self.last.extents),
        )
        parts = self.last.value.parts
        self.stores_directly = (
            stage.blocking is None
            and self.output_axis == stage.vector_axis
            and len(parts) <= _SHORT_EPILOGUE
            and not any(part.kind == "call" for part in parts)
        )

    def write(self, values: Evaluator) -> None:
        code, stage, block = values.code, self.stage, self.block
        spatial, reduction = block.extents[: block.rank], boxes.whole(block.extents[block.rank :])
        values = values.with_sources({b.output: b for b in self._producers(Placement.INLINED)})
        everything = boxes.whole(block.extents)
        values = self.prepare(values, Placement.UP_FRONT, everything, stage.panels.cores)
        for panel in stage.panels.each(code, spatial):
            if stage.blocking is None:
                self.write_panel(values, [*panel, *reduction], None)
                continue
            sums, (axis, size) = self._sums(values, panel), stage.blocking
            assert block.start
            start = values.value(block.start, {}, Lanes())
            for at, lanes in vector_points(code, panel, stage.vector_axis, stage.lanes):
                sums.store(code, at, start, lanes)
            for box in boxes.pieces(code, [*panel, *reduction], [size] * len(block.axes), [axis]):
                self.write_panel(values, box, sums)
            self._finish(values, panel, sums)

    def _producers(self, placement: Placement) -> list[Block]:
        return [block for block, placed in self.stage.producers if placed is placement]

    def _loads_of(self, tensor: Tensor) -> list[Load]:
        return [load for load in self.loads if load.tensor is tensor]

    def prepare(self, values: Evaluator, place: Placement, box: Box, cores: int = 0) -> Evaluator:
        """Computes and copies the parts of the operands that a box reads."""
        code = values.code
        for producer in self._producers(place):
            region = boxes.footprint(code, self.block, self._loads_of(producer.output), box)
            shape, origin = [span.room for span in region], [span.start for span in region]
            own = temporary(code, producer.output.dtype, product_of(shape), dense(shape, origin))
            values = values.with_sources({producer.output: own})
            write_elements(values, producer, region, self.stage.lanes)
        for pack in self.stage.packs:
            if pack.placement is place:
                (load,) = self._loads_of(pack.tensor)
                region = boxes.footprint(code, self.block, [load], box)
                # A strip and a word must start where the tiles' do.
                for dimension in (pack.strips.dimension, pack.strips.word_dimension):
                    if dimension is not None:
                        (axis,) = load.at[dimension].atoms
                        region[dimension] = box[self.block.axes.index(axis)]
                kind = TransposingCopy if pack.is_transposed else StripCopy
                copy = kind(pack.tensor, pack.strips, region).make(values, cores)
                values = replace(values, copies={**values.copies, pack.tensor: copy})
        return values

    def _sums(self, values: Evaluator, box: Box) -> Stored:
        """A buffer with the vector axis last, and room for whole vectors along any axis."""
        axis, lanes = self.stage.vector_axis, self.stage.lanes
        order = [*(a for a in range(self.block.rank) if a != axis), axis]
        shape = [box[a].room for a in order]
        is_padded = self.width % lanes == 0
        if is_padded and self.output_axis not in (None, axis):
            at = order.index(self.output_axis)
            shape[at] = shape[at].ceil_div(step := boxes.lanes_for(shape[at].high, lanes)) * step
        place = dense(shape, [box[a].start for a in order])
        dtype, count = working_type(self.block.output.dtype), product_of(shape)
        return temporary(
            values.code, dtype, count, lambda at: place([at[a] for a in order]), is_padded
        )

    def _finish(self, values: Evaluator, box: Box, sums: Stored) -> None:
        target, code = values.stored(self.last.output), values.code
        values = values.with_sources({self.block.output: sums})
        for at, lanes in vector_points(code, box, self.output_axis, self.stage.lanes):
            target.store(code, at, values.element(self.last, at, lanes), lanes)

    def write_panel(self, values: Evaluator, box: Box, earlier: Stored | None) -> None:
        code, rank = values.code, self.block.rank
        values = self.prepare(values, Placement.IN_PANEL, box)
        for tile in boxes.pieces(code, box, self.tile, self.stage.tile_order):
            inner = self.prepare(values, Placement.IN_TILE, tile)
            whole = [
                Span(span.start, Index.of(size), span.room)
                for span, size in zip(tile, self.tile, strict=False)
            ]
            conditions, interior = self._interior([*whole, *tile[rank:]])
            conditions += [tile[axis].count - size for axis, size in enumerate(self.tile)]
            sums = earlier or self._sums(inner, tile)
            for is_usual in code.cases(conditions):
                if is_usual:
                    ahead = self._cursor(inner, box, tile)
                    self._write_usual(inner.with_sources(interior), tile, sums, ahead)
                else:
                    self._write_unusual(inner, tile, sums, at_border=bool(interior))
                if self.stores_directly and not is_usual:
                    self._finish(inner, tile[:rank], sums)
            if not (self.stores_directly or earlier):
                self._finish(inner, tile[:rank], sums)

    def _interior(self, box: Box) -> tuple[list[Index], dict[Tensor, Source]]:
        """When a box is clear of the inlined paddings' borders, and what they are then."""
        conditions, sources = [], dict[Tensor, Source]()
        for producer in self._producers(Placement.INLINED):
            if found := interior_of(producer, self.block, self._loads_of(producer.output), box):
                conditions += found[0]
                sources[producer.output] = replace(producer, value=found[1])
        return conditions, sources

    def _cursor(self, values: Evaluator, panel: Box, tile: Box) -> Cursor | None:
        stage, block = self.stage, self.block
        pack = next((each for each in stage.packs if each.placement is None), None)
        if not (stage.prefetch and pack):
            return None
        (load,), packed = self._loads_of(pack.tensor), values.copies[pack.tensor]

        def offset(columns_on: int) -> Index:
            corner = {axis: span.start for axis, span in zip(block.axes, tile, strict=True)}
            corner[block.axes[stage.vector_axis]] += columns_on
            place = packed.place([index.substitute(corner) for index in load.at])
            return place * item_bytes(packed.dtype)

        passes, number = Index.of(1), Index.of(0)
        for axis in stage.tile_order[stage.tile_order.index(stage.vector_axis) + 1 :]:
            count = panel[axis].count.ceil_div(self.tile[axis])
            number = number * count + (tile[axis].start - panel[axis].start) // self.tile[axis]
            passes *= count
        step_bytes = self.width * item_bytes(packed.dtype)
        at_once = 1 if stage.dot_axis is None else IN_A_WORD[pack.tensor.dtype]
        steps = product_of(span.count for span in tile[block.rank :]).ceil_div(at_once)
        share = Index.of(step_bytes).ceil_div(passes).min(CACHE_LINE)
        start = (
            offset(self.width) if stage.prefetch == "next strip" else offset(0) + steps * step_bytes
        )
        return Cursor(values.code, packed, start + number * steps * share, share)

    def _write_usual(
        self, values: Evaluator, tile: Box, sums: Stored, ahead: Cursor | None
    ) -> None:
        stage, code = self.stage, values.code
        columns = self._columns(values, tile[stage.vector_axis].start, self.width)
        if not self.stores_directly:
            self._sum(values, tile, None, columns, sums, stage.unroll, ahead)
            return
        cells, target = self._cells(tile, None, columns), values.stored(self.last.output)
        totals = sum_cells(values, stage, cells, tile[self.block.rank :], stage.unroll, None, ahead)
        for cell, total in zip(cells, totals, strict=True):
            finishing = values.with_sources({self.block.output: total})
            target.store(
                code, cell.at, finishing.element(self.last, cell.at, cell.lanes), cell.lanes
            )

    def _write_unusual(self, values: Evaluator, tile: Box, sums: Stored, at_border: bool) -> None:
        code, stage = values.code, self.stage
        span, extent = tile[stage.vector_axis], self.block.extents[stage.vector_axis]
        for is_wide in code.cases([span.count - self.width]):
            if is_wide or extent.number is not None:
                width = self.width if is_wide else (extent % self.width).high
                each: Iterator[Columns] = iter(
                    [self._columns(values, span.start, width)] * bool(width)
                )
            else:
                each = self._single_vectors(values, span)
            for columns in each:
                for rows in self._rows(values, tile, len(columns), at_border or not is_wide):
                    self._sum(values, tile, rows, columns, sums, stage.unroll if at_border else 1)

    def _columns(self, values: Evaluator, start: Index, width: int) -> Columns:
        most, columns = self.stage.lanes, []
        for offset in range(0, width, most):
            count = most if self.stage.dot_axis else boxes.lanes_for(width - offset, most)
            lanes = Lanes.first(values.code, Index.of(width - offset), count)
            columns.append((start + offset + lanes.position, lanes))
        return columns

    def _single_vectors(self, values: Evaluator, span: Span) -> Iterator[Columns]:
        for (piece,) in boxes.pieces(values.code, [span], [self.stage.lanes], [0]):
            lanes = Lanes.first(values.code, piece.count, self.stage.lanes)
            yield [(piece.start + lanes.position, lanes)]

    def _rows(
        self, values: Evaluator, tile: Box, vectors: int, may_be_whole: bool
    ) -> Iterator[list[Index] | None]:
        """The tile's rows in groups. A group that is too short repeats its last row."""
        code, axis = values.code, self.stage.row_axis
        if axis is None:
            if may_be_whole:
                yield None
            return
        span, size = tile[axis], self.tile[axis]
        if (left := (self.block.extents[axis] % size).number) is not None:
            for is_whole in code.cases([span.count - size]):
                if count := size * may_be_whole if is_whole else left:
                    yield [span.start + row for row in range(count)]
            return
        beside = vectors * math.prod(self.tile) // (self.width * size)
        most = min(size, max(_FEW_ROWS, _BUSY_SUMS // beside))
        for (group,) in boxes.pieces(code, [span], [most], [0]):
            for has_several in code.cases([group.count - 2]):
                rows = range(most if has_several else 1)
                yield [
                    group.start + (row if row < 2 else (group.count - 1).min(row)) for row in rows
                ]

    def _cells(self, tile: Box, rows: list[Index] | None, columns: Columns) -> list[Cell]:
        stage, axis = self.stage, self.stage.vector_axis
        along = [[tile[a].start + n for n in range(size)] for a, size in enumerate(self.tile)]
        along[axis] = [tile[axis].start]
        if rows is not None and stage.row_axis is not None:
            along[stage.row_axis] = rows
        return [
            Cell([*at[:axis], column, *at[axis + 1 :]], lanes)
            for at in itertools.product(*along)
            for column, lanes in columns
        ]

    def _sum(
        self,
        values: Evaluator,
        tile: Box,
        rows: list[Index] | None,
        columns: Columns,
        sums: Stored,
        unroll: int,
        ahead: Cursor | None = None,
    ) -> None:
        cells, earlier = self._cells(tile, rows, columns), sums if self.stage.blocking else None
        totals = sum_cells(
            values, self.stage, cells, tile[self.block.rank :], unroll, earlier, ahead
        )
        for cell, total in zip(cells, totals, strict=True):
            sums.store(values.code, cell.at, total, cell.lanes)
