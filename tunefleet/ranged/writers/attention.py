"""Attention as one kernel, whose scores never leave a core's own caches:

    heads (parallel) > a few rows of queries > their scores, their shares, their mix of the values

The function's blocks say what is computed. Each row of a block needs only that row of the others.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from tunefleet.core.hardware import Hardware
from tunefleet.ranged import boxes
from tunefleet.ranged.boxes import Box, Span
from tunefleet.ranged.evaluation import Evaluator
from tunefleet.ranged.indices import ZERO, Index
from tunefleet.ranged.memory import Place, Stored, dense, temporary, unravelled
from tunefleet.ranged.panels import Panels
from tunefleet.ranged.program import Block, Program, Tensor
from tunefleet.ranged.rows import Reduction, write_elements
from tunefleet.ranged.stages import Pack, Strips, Tiles
from tunefleet.ranged.tiles import TileWriter
from tunefleet.ranged.writers.job import Job
from tunefleet.search.choices import ceil_div
from tunefleet.search.cpu.tiles import Placement

_ROWS_AT_ONCE = 24
_ROWS_WORTH_PACKING = 16
"""With fewer, as in a decoder's step, the keys and the values are read where they lie."""
_KEYS_AT_ONCE = 4
_PARTIAL_RESULTS = 4
_UNROLL = 4


def write_attention(job: Job) -> None:
    _Attention(job.program, [*map(int, job.facts["order"])], job.hardware).write(job.values)


class _Attention:
    def __init__(self, program: Program, order: Sequence[int], hardware: Hardware) -> None:
        """`order` has the axes of the transpose that gives the result."""
        named = {block.name: block for block in program.blocks}
        self._scores, self._mix, self._result = named["matmul"], named["matmul2"], named["y"]
        self._queries, self._keys, self._shares, self._values = (
            named[name] for name in ("queries", "keys", "shares", "values")
        )
        ends = self._scores, self._mix, self._result, self._queries, self._keys, self._values
        self._between = [block for block in program.blocks if block not in ends]
        self._order, self._hardware, self._lanes = order, hardware, hardware.vector_bits // 32
        self._leading = self._scores.output.shape[:-1]

    def write(self, values: Evaluator) -> None:
        code, batch = values.code, [1] * (len(self._leading) - 1)
        tile_rows = self._tile_of(self._scores)[0]
        panels = Panels(
            (*batch, tile_rows),
            (*batch, max(1, self._leading[-1].high)),
            tuple(range(len(self._leading))),
            self._hardware.cores,
        )
        for panel in panels.each(code, self._leading):
            for is_packed in code.cases([self._leading[-1] - _ROWS_WORTH_PACKING]):
                self._write_head(values, panel, is_packed)

    def _write_head(self, values: Evaluator, panel: Box, is_packed: bool) -> None:
        code = values.code
        scoring = self._writer(self._scores, self._keys, is_packed)
        mixing = self._writer(self._mix, self._values, is_packed)
        for writer in (scoring, mixing):
            values = writer.prepare(values, Placement.UP_FRONT, _box(writer.block, panel))
        queries, scores, mixed = (
            self._rows_of(values, block.output, _ROWS_AT_ONCE)
            for block in (self._queries, self._scores, self._mix)
        )
        held = {self._queries: queries, self._scores: scores, self._mix: mixed}
        # The shares take the scores' place if they can.
        is_alike = (shares := self._shares.output).dtype == scores.dtype
        held[self._shares] = scores if is_alike else self._rows_of(values, shares, _ROWS_AT_ONCE)
        own = {b: self._rows_of(values, b.output, 1) for b in self._between if b not in held}
        for rows in boxes.pieces(code, panel, [_ROWS_AT_ONCE] * len(panel), [len(panel) - 1]):
            first = rows[-1].start
            tiled = values.with_sources(
                {b.output: _placed(x, lambda at: at[-2] - first) for b, x in held.items()}  # noqa: B023
            )
            write_elements(tiled, self._queries, self._queries_in(rows), self._lanes)
            if is_packed:
                scoring.write_panel(tiled, _box(self._scores, rows), None)
            else:
                dots = Reduction(tiled, self._scores, self._lanes, 1)
                for box in boxes.pieces(
                    code, _box(self._scores, rows), [_KEYS_AT_ONCE] * (len(rows) + 1), [len(rows)]
                ):
                    dots.write(box, [*[1] * len(rows), _KEYS_AT_ONCE])
            for row in boxes.points(code, rows):
                self._write_row(values, row, row[-1] - first, held, own)
            mixing.write_panel(tiled, _box(self._mix, rows), None)
            for row in boxes.points(code, rows):
                self._write_result(values, row, row[-1] - first, mixed)

    def _queries_in(self, rows: Box) -> Box:
        """Heads may share them."""
        *leading, depth = self._queries.extents
        spans = zip(rows[len(rows) - len(leading) :], leading, strict=True)
        return [*(Span.single(ZERO) if size == 1 else s for s, size in spans), Span.whole(depth)]

    def _write_row(
        self,
        values: Evaluator,
        row: Sequence[Index],
        number: Index,
        held: Mapping[Block, Stored],
        own: Mapping[Block, Stored],
    ) -> None:
        values = values.with_sources(
            {b.output: _placed(x, lambda _: number) for b, x in held.items()}
            | {b.output: replace(x, place=_in_one_row(b)) for b, x in own.items()}
        )
        for block in self._between:
            *leading, length = block.extents
            box = [*map(Span.single, self._same_row(row, leading)), Span.whole(length)]
            if block.combiner:
                Reduction(values, block, self._lanes, _PARTIAL_RESULTS).write(box, ())
            else:
                write_elements(values, block, box, 1 if length == 1 else self._lanes)

    def _write_result(
        self, values: Evaluator, row: Sequence[Index], number: Index, mixed: Stored
    ) -> None:
        extents, (*order, _) = self._result.extents, self._order
        at = self._same_row(row, [extents[order.index(axis)] for axis in range(len(order))])
        box = [*(Span.single(at[axis]) for axis in order), Span.whole(extents[-1])]
        values = values.with_sources({self._mix.output: _placed(mixed, lambda _: number)})
        write_elements(values, self._result, box, self._lanes)

    def _same_row(self, row: Sequence[Index], shape: Sequence[Index]) -> Sequence[Index]:
        """Among rows that a reshape has numbered in another way."""
        return row if (*shape,) == self._leading else unravelled(dense(self._leading)(row), shape)

    def _rows_of(self, values: Evaluator, tensor: Tensor, count: int) -> Stored:
        """Room for so many of its rows, each of whole vectors."""
        pitch = tensor.shape[-1].ceil_div(self._lanes) * self._lanes
        return temporary(values.code, tensor.dtype, pitch * count, dense([ZERO, pitch]), True)

    def _tile_of(self, block: Block) -> tuple[int, int]:
        """Its rows and its columns."""
        registers = self._hardware.vector_registers
        vectors = min(registers // 8, ceil_div(max(1, block.output.shape[-1].high), self._lanes))
        return 6 if vectors == registers // 8 else 8, vectors * self._lanes

    def _writer(self, block: Block, operand: Block, is_packed: bool) -> TileWriter:
        (rows, width), rank = self._tile_of(block), block.rank
        tile, order = (*[1] * (rank - 2), rows, width), (*range(rank - 2), rank - 1, rank - 2)
        rows_axis: int | None = rank - 2
        if block.extents[rank - 2] == 1:
            tile, rows_axis = (*[1] * (rank - 1), width), None
        strips = Strips(operand.rank - 1, width, self._lanes)
        if in_words := is_packed and operand.output.dtype == "bfloat16":
            strips = replace(strips, word_dimension=operand.rank - 2)
        pack = Pack(operand.output, strips, Placement.UP_FRONT, operand.transposes)
        stage = Tiles(
            block=block,
            epilogue=None,
            panels=Panels(tile, (1,) * rank, order, 0),
            tile_order=order,
            vector_axis=rank - 1,
            lanes=self._lanes,
            row_axis=rows_axis,
            blocking=None,
            unroll=_UNROLL,
            dot_axis=rank if in_words else None,
            packs=(pack,) * is_packed,
            producers=(),
        )
        return TileWriter(stage, frozenset())


def _box(block: Block, rows: Box) -> list[Span]:
    return [*rows, *boxes.whole(block.extents[len(rows) :])]


def _placed(rows: Stored, row_of: Callable[[Sequence[Index]], Index]) -> Stored:
    return replace(rows, place=lambda at: rows.place([row_of(at), at[-1]]))


def _in_one_row(block: Block) -> Place:
    return lambda at: ZERO if block.combiner else at[-1]
