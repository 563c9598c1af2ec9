"""A matmul whose weights of 4 or 8 bits are unpacked in registers, and multiplied by bytes.

Each block of a row of the input is rounded once. A block's products are summed as integers, and
only that sum is scaled.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from tvm import ir

from tunefleet.compiler.patches import byte_dot, few_bits_dot
from tunefleet.core.few_bits import LARGEST_BYTE, STRIP, WORD_BITS
from tunefleet.core.hardware import BYTE_DOT, Hardware
from tunefleet.ranged import boxes
from tunefleet.ranged.boxes import Span
from tunefleet.ranged.code import Value, number, vector_type
from tunefleet.ranged.evaluation import Evaluator, lanes_at, operation
from tunefleet.ranged.indices import ZERO, Index, product_of
from tunefleet.ranged.lookahead import prefetch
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
from tunefleet.ranged.program import Program
from tunefleet.ranged.rows import folded, vector_points
from tunefleet.ranged.writers.job import Job
from tunefleet.search.cpu.dot_products import has_avx2

_LONGEST_RUN = 32
"""Of products that are summed as integers."""
_VECTORS = 2
_ROWS_IN_A_PANEL = 96
_ROWS_WORTH_SHARING = 4
"""Fewer are rounded by one core."""
_BYTES_AHEAD = 2048
_LOW_NIBBLES = 0x0F0F0F0F


@dataclass(frozen=True)
class _Rounded:
    """By row and run."""

    steps: Stored
    units: Stored
    totals: Stored
    """Of the steps, which the weights' zero point multiplies. A NaN in the run shows here."""


def write_few_bits(job: Job) -> None:
    product = _Product(job.values, job.program, job.facts, job.hardware)
    product.multiply(product.round_input())


class _Product:
    def __init__(
        self, values: Evaluator, program: Program, facts: Mapping[str, Any], hardware: Hardware
    ) -> None:
        named = {block.name: block for block in program.blocks}
        self._values, self._code, self._cores = values, values.code, hardware.cores
        self._input, self._sums, self._result = named["blocks"], named["matmul"], named["y"]
        self._bits, self._zero = int(facts["bits"]), int(facts.get("zero", 0))
        count = 2 if "zero" in facts else 3
        self._words, *self._factors = (
            values.stored(program.parameters[n]) for n in range(1, 1 + count)
        )
        self._rows, self._blocks, block = self._input.extents
        self._run = min(block.high, _LONGEST_RUN)
        self._runs = block.high // self._run
        has_vnni = BYTE_DOT in hardware.features
        self._lanes = 16 if has_vnni else 8 if has_avx2(hardware) else 4
        self._tile_rows, self._in_halves = 6 if has_vnni else 4, (self._lanes, self._bits) == (8, 4)
        self._dot = (byte_dot.instruction if self._lanes > 4 else few_bits_dot.portable)(
            self._lanes
        )
        self._dot = few_bits_dot.IN_HALVES if self._in_halves else self._dot

    def round_input(self) -> _Rounded:
        code, shape = self._code, [self._rows, self._blocks * self._runs]
        in_runs = [*shape, Index.of(self._run)]
        rounded = _Rounded(
            temporary(code, "int8", product_of(in_runs), dense(in_runs)),
            *(temporary(code, "float32", product_of(shape), dense(shape)) for _ in range(2)),
        )
        for is_shared in code.cases([self._rows - _ROWS_WORTH_SHARING]):
            for (rows,) in plain_panels([1], self._cores * is_shared).each(code, [self._rows]):
                for block in code.loop(self._blocks):
                    self._round_block(rounded, rows.start, block)
        return rounded

    def _round_block(self, rounded: _Rounded, row: Index, block: Index) -> None:
        code, lanes = self._code, Lanes(max(8, self._lanes))
        starts = range(0, self._run * self._runs, lanes.count)
        given = [
            self._values.element(self._input, [row, block, lanes.position + start], lanes)
            for start in starts
        ]
        peak = folded(code, "Max", [_applied("tirx.fabs", each) for each in given])
        most = number(LARGEST_BYTE, "float32")
        is_used = operation("GT", "bool", peak, number(0, "float32"))
        factor = code.name(_floats("Select", is_used, _floats("Div", most, peak), peak))
        steps = [code.name(_applied("tirx.round", _floats("Mul", x, factor))) for x in given]
        # A word's low nibbles are its even weights.
        order = sorted(range(lanes.count), key=lambda n: (n // 8, n % 2 * (self._bits == 4)))
        vectors = self._run // lanes.count
        for run in range(self._runs):
            at, own = [row, block * self._runs + run], steps[run * vectors :][:vectors]
            rounded.units.store(code, at, _floats("Div", peak, most), Lanes())
            rounded.totals.store(code, at, folded(code, "Add", own), Lanes())
            for n, each in enumerate(own):
                narrow = lanes_at(each.cast("int32").cast("int8"), order)
                rounded.steps.store(code, [*at, lanes.position + n * lanes.count], narrow, lanes)

    def multiply(self, rounded: _Rounded) -> None:
        code, columns = self._code, self._result.extents[-1]
        tile = self._tile_rows, _VECTORS * self._lanes
        panels = Panels(
            tile[::-1], (columns.high, _ROWS_IN_A_PANEL // tile[0]), (0, 1), self._cores
        )
        for panel in panels.each(code, [columns, self._rows]):
            for across, rows in boxes.pieces(code, panel, tile[::-1], (0, 1)):
                for is_whole in code.cases([rows.count - tile[0]]):
                    if is_whole:
                        self._write_tile(rounded, [rows.start + n for n in range(tile[0])], across)
                    for row in () if is_whole else boxes.points(code, [rows]):
                        self._write_tile(rounded, row, across)

    def _write_tile(self, rounded: _Rounded, rows: Sequence[Index], across: Span) -> None:
        code, lanes = self._code, Lanes(self._lanes)
        width = Index.of(_VECTORS * lanes.count)
        sums = temporary(code, "float32", width * len(rows), dense([ZERO, width]), is_padded=True)
        cells = [(n, vector) for n in range(len(rows)) for vector in range(_VECTORS)]
        places = {(n, v): [Index.of(n), lanes.position + v * lanes.count] for n, v in cells}
        starts = [across.start + vector * lanes.count for vector in range(_VECTORS)]
        strips = [(start // STRIP, start % STRIP + lanes.position) for start in starts]
        for place in places.values():
            sums.store(code, place, number(0, "float32"), lanes)
        for block, part in code.loops([self._blocks, Index.of(self._runs)]):
            runs = [[row, block * self._runs + part] for row in rows]
            exact = self._integer_sums(rounded, runs, strips, block, part)
            for n, vector in cells:
                strip, lane = strips[vector]
                scale, *zero = (x.load(code, [strip, block, lane], lanes) for x in self._factors)
                unit, total = (
                    x.load(code, runs[n], Lanes()) for x in (rounded.units, rounded.totals)
                )
                offset = _floats("Mul", total, zero[0] if zero else number(self._zero, "float32"))
                centred = _floats("Sub", exact[n][vector].cast("float32"), offset)
                term = _floats("Mul", centred, _floats("Mul", unit, scale))
                before = sums.load(code, places[n, vector], lanes)
                sums.store(code, places[n, vector], _floats("Add", before, term), lanes)
        self._finish(sums, rows, across)

    def _integer_sums(
        self,
        rounded: _Rounded,
        runs: Sequence[Sequence[Index]],
        strips: Sequence[tuple[Index, Index]],
        block: Index,
        part: Index,
    ) -> list[list[Value]]:
        """By row and vector, over one run."""
        code, lanes, four = self._code, Lanes(self._lanes), Lanes(4)
        words, kind = self._run * self._bits // WORD_BITS, vector_type("int32", lanes.count)
        sums = [[number(0, "int32")] * len(strips) for _ in runs]
        for word in range(words):
            places = [[strip, block, part * words + word, lane] for strip, lane in strips]
            # A decoder's step reads each weight once, so it would otherwise wait for memory.
            for line in dict.fromkeys((*at[:3], ZERO) for at in places if len(runs) == 1):
                ahead = self._words.place(line) * (WORD_BITS // 8) + _BYTES_AHEAD
                prefetch(code, self._words, code.index(ahead))
            packed = [self._words.load(code, at, lanes) for at in places]
            for half in range(8 // self._bits):
                weights = [code.name(self._unpacked(each, half)) for each in packed]
                first = 4 * (word * (8 // self._bits) + half)
                for run, row in zip(runs, sums, strict=True):
                    steps = rounded.steps.load(code, [*run, four.position + first], four)
                    for n, each in enumerate(weights):
                        operands = row[n], each, reinterpreted(steps, "int32", 1)
                        total = code.call(
                            self._dot, kind, *(x.spread(lanes.count) for x in operands)
                        )
                        row[n] = code.name(Value(total, "int32", lanes.count))
        if not self._in_halves:
            return sums
        joined = (
            [code.call(few_bits_dot.JOINED_HALVES, kind, x.expression) for x in row] for row in sums
        )
        return [
            [Register(code, Value(x, "int32", lanes.count), lanes.count).get() for x in row]
            for row in joined
        ]

    def _unpacked(self, word: Value, half: int) -> Value:
        if self._bits == 8:
            return word
        shifted = operation("RShift", "int32", word, number(4 * half, "int32")) if half else word
        return operation("BitwiseAnd", "int32", shifted, number(_LOW_NIBBLES, "int32"))

    def _finish(self, sums: Stored, rows: Sequence[Index], across: Span) -> None:
        code, result = self._code, self._result
        for n in code.loop(Index.of(len(rows))):
            own = replace(sums, place=partial(_in_row, sums, n, across.start))
            values = self._values.with_sources({self._sums.output: own})
            box = [*map(Span.single, unravelled(rows[0] + n, result.extents[:-1])), across]
            for at, lanes in vector_points(code, box, result.rank - 1, self._lanes):
                values.stored(result.output).store(
                    code, at, values.element(result, at, lanes), lanes
                )


def _in_row(sums: Stored, row: Index, first_column: Index, at: Sequence[Index]) -> Index:
    return sums.place([row, at[-1] - first_column])


def _floats(kind: str, *operands: Value) -> Value:
    return operation(kind, "float32", *operands)


def _applied(name: str, x: Value) -> Value:
    call = ir.Call(ir.Op.get(name), [x.expression], ret_ty=vector_type(x.dtype, x.lanes))
    return Value(call, x.dtype, x.lanes)
