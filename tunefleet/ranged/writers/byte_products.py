"""A matmul or a convolution of bytes on AVX2, with the weights of `core.byte_pairs`:

some rows (parallel) > a band of columns > its strips, and then its results > a tile
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from tunefleet.compiler.patches import safe_pairs_dot
from tunefleet.compiler.patches.masked_vectors import Definition
from tunefleet.compiler.patches.prefetching import CACHE_LINE
from tunefleet.core.byte_pairs import LANES, QUAD, STRIP, VECTORS
from tunefleet.core.model_plan import WEIGHTS
from tunefleet.ranged import boxes
from tunefleet.ranged.boxes import Span
from tunefleet.ranged.code import Value, number, vector_type
from tunefleet.ranged.indices import ZERO, Index, product_of
from tunefleet.ranged.lookahead import Cursor
from tunefleet.ranged.memory import (
    Lanes,
    Register,
    Stored,
    dense,
    reinterpreted,
    temporary,
    unravelled,
)
from tunefleet.ranged.panels import Panels, plain_panels
from tunefleet.ranged.rows import vector_points, write_elements
from tunefleet.ranged.writers.job import Job

_TILE_ROWS, _UNROLL = 4, 2
_FEW_TILES, _MANY_TILES = 12, 80
_BAND = 4 * STRIP
"""Rounding a result to bytes is a long chain of slow instructions, which only others can hide."""
_BYTES_AT_ONCE = 32


def write_byte_product(job: Job) -> None:
    _Product(job).write()


class _Product:
    """Whatever the function's axes, its input is a matrix with a row for each row of sums."""

    def __init__(self, job: Job) -> None:
        program, self._values, self._code = job.program, job.values, job.values.code
        self._hardware, self._blocks = job.hardware, program.blocks
        (self._sums,) = (block for block in program.blocks if block.combiner)
        *_, self._words, self._leftovers, self._depths, self._starts, _ = map(
            job.values.stored, program.parameters.values()
        )
        *self._rows, self._columns = self._sums.output.shape
        self._terms = self._sums.extents[self._sums.rank :]
        self._depth = math.prod(extent.high for extent in self._terms)
        loads = (part for part in self._sums.value.parts if part.kind == "load")
        self._input = next(x for x in loads if x.detail is not program.parameters[WEIGHTS])
        self._is_matrix = (
            program.is_parameter(self._input.detail)
            and len(self._terms) == 1
            and self._input.operands[-1].detail == Index.of(self._sums.axes[-1])
        )

    def write(self) -> None:
        code = self._code
        self._round_image()
        for columns, rows in self._panels().each(code, [self._columns, product_of(self._rows)]):
            matrix = None if self._is_matrix else self._gather(rows)
            shape = [rows.room, Index.of(_BAND)]
            room = temporary(code, "int32", product_of(shape), dense(shape), is_padded=True)
            for (band,) in boxes.pieces(code, [columns], [_BAND], [0]):
                sums = replace(room, place=dense(shape, [rows.start, band.start]))
                for (strip,) in boxes.pieces(code, [band], [STRIP], [0]):
                    self._write_strip(matrix, sums, rows, strip.start)
                self._write_results(sums, rows, band)

    def _panels(self) -> Panels:
        """Weights that stay in a core's cache meet a few rows at a time, and others many."""
        room, cores = self._hardware.l2_bytes // 2, self._hardware.cores
        stay = self._depth * self._columns.high <= room
        fitting = max(1, room // (self._depth * _TILE_ROWS))
        tiles = (
            self._columns.ceil_div(_BAND).high,
            min(fitting, _FEW_TILES if stay else _MANY_TILES),
        )
        return Panels((_BAND, _TILE_ROWS), tiles, (1, 0) if stay else (0, 1), cores)

    def _round_image(self) -> None:
        """A window would otherwise round each pixel many times."""
        for block in self._blocks[: self._blocks.index(self._sums)]:
            if block.output is not self._input.detail:
                shape = block.output.shape
                image = temporary(self._code, block.output.dtype, product_of(shape), dense(shape))
                self._values = self._values.with_sources({block.output: image})
                tile = [*[1] * (block.rank - 1), shape[-1].high]
                for panel in plain_panels(tile, self._hardware.cores).each(self._code, shape):
                    write_elements(self._values, block, panel, _BYTES_AT_ONCE)

    def _gather(self, rows: Span) -> Stored:
        code, box = self._code, boxes.whole(self._terms)
        place = dense([rows.room, Index.of(self._depth)], [rows.start, ZERO])
        matrix = temporary(code, "uint8", rows.room * self._depth, place)
        for (row,) in boxes.points(code, [rows]):
            own = self._axes_of(row)
            for at, lanes in vector_points(code, box, len(box) - 1, _BYTES_AT_ONCE):
                matrix.store(
                    code, [row, dense(self._terms)(at)], self._bytes(own, at, lanes), lanes
                )
        return matrix

    def _axes_of(self, row: Index) -> list[Index]:
        if sum(size != 1 for size in self._rows) <= 1:
            return [row if size != 1 else ZERO for size in self._rows]
        places = zip(unravelled(row, self._rows), self._rows, strict=True)
        return [self._code.settle(at, 0, size.high - 1) for at, size in places]

    def _bytes(self, row: Sequence[Index], terms: Sequence[Index], lanes: Lanes) -> Value:
        point = dict(zip(self._sums.axes, [*row, ZERO, *terms], strict=True))
        return self._values.value(self._input, point, lanes)

    def _write_strip(self, matrix: Stored | None, sums: Stored, rows: Span, column: Index) -> None:
        """Meanwhile, each tile fetches its share of the next one."""
        code, whole = self._code, rows.count // _TILE_ROWS
        share = Index.of(QUAD * STRIP).ceil_div(whole.max(1))
        for tile in code.loop(whole):
            start = (column + STRIP) * self._depth + tile * share * (self._depth // QUAD)
            ahead = Cursor(code, self._words, start, (share * _UNROLL).min(CACHE_LINE))
            own = [rows.start + tile * _TILE_ROWS + n for n in range(_TILE_ROWS)]
            self._write_tile(matrix, sums, own, column, ahead)
        for row in code.loop(rows.count % _TILE_ROWS):
            self._write_tile(matrix, sums, [rows.start + whole * _TILE_ROWS + row], column, None)

    def _write_tile(
        self,
        matrix: Stored | None,
        target: Stored,
        rows: Sequence[Index],
        column: Index,
        ahead: Cursor | None,
    ) -> None:
        code, lanes, four = self._code, Lanes(LANES), Lanes(QUAD)
        places = [[row] if matrix else self._axes_of(row) for row in rows]
        sums = [[Register(code, number(0, "int32"), LANES) for _ in range(VECTORS)] for _ in rows]

        def add(dot: Definition, depth: Index, weights: Mapping[int, Value]) -> None:
            for row, registers in zip(places, sums, strict=True):
                at = [depth + four.position]
                run = matrix.load(code, [*row, *at], four) if matrix else self._bytes(row, at, four)
                word = code.name(reinterpreted(run, "int32", 1))
                for n, vector in weights.items():
                    operands = (x.spread(LANES) for x in (registers[n].get(), word, vector))
                    total = code.call(dot, vector_type("int32", LANES), *operands)
                    registers[n].set(Value(total, "int32", LANES))

        def step(quad: Index) -> None:
            at = [[column // STRIP, quad, lanes.position + n * LANES] for n in range(VECTORS)]
            words = {n: self._words.load(code, each, lanes) for n, each in enumerate(at)}
            add(safe_pairs_dot.OF_WORDS, quad * QUAD, words)

        turns, rest = divmod(self._depth // QUAD, _UNROLL)
        for turn in code.loop(Index.of(turns)):
            if ahead:
                ahead.advance()
            for n in range(_UNROLL):
                step(turn * _UNROLL + n)
        for n in range(rest):
            step(Index.of(turns * _UNROLL + n))
        for n in range(VECTORS):
            start, end = (self._entry(self._starts, column // LANES + n + k) for k in (0, 1))
            for k in code.loop(end - start):
                leftover = self._leftovers.load(code, [start + k, lanes.position], lanes)
                add(
                    safe_pairs_dot.OF_LEFTOVERS, self._entry(self._depths, start + k), {n: leftover}
                )
        for row, registers in zip(rows, sums, strict=True):
            for n, register in enumerate(registers):
                target.store(
                    code, [row, column + n * LANES + lanes.position], register.get(), lanes
                )

    def _entry(self, table: Stored, at: Index) -> Index:
        return self._code.variable(table.load(self._code, [at], Lanes()), 0, 2**31 - 1)

    def _write_results(self, sums: Stored, rows: Span, band: Span) -> None:
        code, result = self._code, self._blocks[-1]
        for (row,) in boxes.points(code, [rows]):
            own = replace(sums, place=partial(_in_row, sums, row))
            values = self._values.with_sources({self._sums.output: own})
            box = [*map(Span.single, self._axes_of(row)), band]
            for at, live in vector_points(code, box, result.rank - 1, _BAND):
                values.stored(result.output).store(code, at, values.element(result, at, live), live)


def _in_row(sums: Stored, row: Index, at: Sequence[Index]) -> Index:
    return sums.place([row, at[-1]])
