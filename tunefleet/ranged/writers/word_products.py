"""A matmul or a convolution on AVX-512's dot products, of bfloat16 or of bytes:

some rows (parallel) > a strip of weights > a tile > its sums, and then its results
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from tunefleet.compiler.patches import byte_dot, word_dot
from tunefleet.compiler.patches.prefetching import CACHE_LINE
from tunefleet.ranged.boxes import Span
from tunefleet.ranged.code import Code, Value, number, vector_type
from tunefleet.ranged.functions import Packed
from tunefleet.ranged.indices import ZERO, Index, product_of
from tunefleet.ranged.lookahead import Cursor
from tunefleet.ranged.memory import Lanes, Register, Stored, dense, item_bytes, temporary
from tunefleet.ranged.stages import Strips
from tunefleet.ranged.writers.job import Job
from tunefleet.ranged.writers.products import Product
from tunefleet.ranged.writers.word_rows import WordRows
from tunefleet.search.choices import ceil_div

_LANES, _WORD_BYTES = Lanes(16), 4
_TILE_ROWS = {4: 6, 3: 8, 2: 8, 1: 8}
"""By the vectors in a row."""
_FEW_TILES = 8
_STRIP_IN_ROWS, _ROWS_IN_A_STRIP = 4, 2
"""Fetching a strip takes as long as multiplying it by the first, and fetching the second as long
as multiplying one row by a strip."""
_LEAST_SHARED_WORK = 1 << 12
"""In instructions."""

_Rows = Callable[[Index], Callable[[Index], Value]]


@dataclass(frozen=True)
class _Panel:
    rows: Span
    strips: Span


def write_word_product(job: Job) -> None:
    _Writer(job).write()


class _Writer:
    def __init__(self, job: Job) -> None:
        product = self._product = Product(job)
        self._code, self._hardware, self._input = product.code, job.hardware, WordRows(product)
        self._runs, self._columns = self._input.runs, product.columns.high
        self._steps = math.prod(run.count for run in self._runs)
        vectors = ceil_div(self._columns, _LANES.count)
        self._vectors = min(vectors, 3 if vectors % 4 and not vectors % 3 else 4)
        self._width, self._height = self._vectors * _LANES.count, _TILE_ROWS[self._vectors]
        self._strips, last = ceil_div(vectors, self._vectors), len(product.weights.shape) - 1
        form = Packed(product.weights, Strips(last, self._width, _LANES.count, last - 1))
        (packed := job.pack(form)).is_used = True
        shape = [*map(Index.of, (self._strips, self._steps, self._width))]
        self._weights = Stored(packed.buffer, packed.dtype, dense(shape))
        self._strip_bytes = self._steps * self._width * _WORD_BYTES
        self._weights_stay = self._strips * self._strip_bytes <= job.hardware.l2_bytes // 2
        self._given = job.program.parameters[0]

    def write(self) -> None:
        code = self._code
        for _ in code.when([self._product.rows - 1]):
            for panel in self._panels():
                row_at = self._input.take(panel.rows)
                for turn in code.loop(panel.strips.count):
                    strip = code.settle(panel.strips.start + turn, 0, self._strips - 1)
                    for columns in self._columns_of(strip):
                        self._write_strip(row_at, panel, strip, columns)

    def _panels(self) -> Iterator[_Panel]:
        """No two differ by more than a row and a strip."""
        code, rows, cores = self._code, self._product.rows, self._hardware.cores
        if rows.high * self._steps * self._strips * self._vectors < _LEAST_SHARED_WORK:
            cores = 1
        bands, most = self._bands(cores), self._most_rows()
        sharers = Index.of(cores) // bands
        count = rows.ceil_div(most).ceil_div(sharers) * sharers
        count = code.settle(count.min(rows), 1, rows.high)
        for job in code.loop(bands * count, parallel=True):
            yield _Panel(
                _share(code, rows, count, job % count, most.min(rows.high)),
                _share(code, Index.of(self._strips), bands, job // count, Index.of(self._strips)),
            )

    def _bands(self, cores: int) -> Index:
        """Into how many parts the columns are cut. The cores of a part share out its rows."""

        def marked_cost(bands: int) -> Index:
            rows, strips = (
                self._product.rows.ceil_div(cores // bands),
                ceil_div(self._strips, bands),
            )
            cost = (rows + _STRIP_IN_ROWS) * strips * _ROWS_IN_A_STRIP + rows
            return cost * (cores + 1) + bands

        options = [n for n in range(1, min(cores, self._strips) + 1) if cores % n == 0]
        best = reduce(Index.min, map(marked_cost, options))
        return self._code.settle(best % (cores + 1), 1, options[-1])

    def _most_rows(self) -> Index:
        """Weights that stay in a core's cache meet a few rows at a time, and others many."""
        room, few = self._hardware.l2_bytes // 4, _FEW_TILES * self._height
        length, overlap = self._input.row_length, self._input.overlap
        fitting = max(few, room // (length * item_bytes(self._product.operand.dtype)))
        if overlap != 0 and self._input.is_copied:
            return (overlap * 4 // length).max(fitting)
        return Index.of(few if self._weights_stay else fitting)

    def _columns_of(self, strip: Index) -> Iterator[Span]:
        rest = self._columns % self._width
        for is_whole in self._code.cases([Index.of(self._strips - 2) - strip] * bool(rest)):
            count = Index.of(self._width if is_whole else rest)
            yield Span(strip * self._width, count, count)

    def _write_strip(self, row_at: _Rows, panel: _Panel, strip: Index, columns: Span) -> None:
        code, rows, dtype = self._code, panel.rows, self._product.sums.output.dtype
        tiles = code.settle(rows.count.ceil_div(self._height), 1, rows.count.high)
        counts = range(rows.count.low, rows.count.high + 1)[: 2 * self._height]
        least = min(count // ceil_div(count, self._height) for count in counts)
        for turn in code.loop(tiles):
            tile = _share(code, rows.count, tiles, turn, Index.of(self._height))
            tile = replace(tile, start=rows.start + tile.start)
            place = dense([tile.room, Index.of(self._width)], [tile.start, columns.start])
            sums = temporary(code, dtype, tile.room * self._width, place, is_padded=True)
            ahead = [*self._cursors(panel, strip, turn, tiles)]
            for height in self._heights(tile.count, range(tile.count.high, least - 1, -1)):
                own = [tile.start + n for n in range(height)]
                self._write_sums(sums, own, row_at, columns, strip, ahead)
            self._product.write_results(sums, tile, columns, 1 << self._width.bit_length() - 1)

    def _cursors(self, panel: _Panel, strip: Index, tile: Index, tiles: Index) -> Iterator[Cursor]:
        """Each tile fetches its share of the next strip, and of the next panel's input."""
        product, strips, given = self._product, panel.strips, self._given
        following = strips.start + (strip - strips.start + 1) % strips.count
        step = Index.of(self._width * _WORD_BYTES).ceil_div(tiles).min(CACHE_LINE)
        first = following * self._strip_bytes + tile * step * self._steps
        yield Cursor(self._code, self._weights, first, step)
        is_matrix = product_of(given.shape) == product.rows * product_of(product.terms)
        if is_matrix:
            row_bytes = product_of(product.terms) * item_bytes(given.dtype)
            step = (row_bytes * self._height).ceil_div(strips.count * self._steps).min(CACHE_LINE)
            done = ((strip - strips.start) * tiles + tile) * step * self._steps
            first = (panel.rows.last + 1) * row_bytes + done
            yield Cursor(self._code, product.values.stored(given), first, step)

    def _heights(self, count: Index, options: Sequence[int]) -> Iterator[int]:
        tallest, *others = options
        for is_tallest in self._code.cases([count - tallest] * bool(others)):
            yield from [tallest] if is_tallest else self._heights(count, others)

    def _write_sums(
        self,
        sums: Stored,
        rows: Sequence[Index],
        row_at: _Rows,
        columns: Span,
        strip: Index,
        ahead: Sequence[Cursor],
    ) -> None:
        code, words = self._code, [*map(row_at, rows)]
        offsets = [_LANES.position + n for n in range(0, columns.count.high, _LANES.count)]
        totals = [
            [Register(code, number(0, sums.dtype), _LANES.count) for _ in offsets] for _ in rows
        ]
        counts = [Index.of(run.count) for run in self._runs]
        for turns in code.loops(counts):
            for cursor in ahead:
                cursor.advance()
            step = dense(counts)(turns)
            weights = [self._weights.load(code, [strip, step, at], _LANES) for at in offsets]
            place = sum((run.stride * n for run, n in zip(self._runs, turns, strict=True)), ZERO)
            for word_at, own in zip(words, totals, strict=True):
                word = code.name(word_at(place))
                for total, vector in zip(own, weights, strict=True):
                    total.set(self._dot(total.get(), word, vector))
        for row, own in zip(rows, totals, strict=True):
            for at, total in zip(offsets, own, strict=True):
                sums.store(code, [row, columns.start + at], total.get(), _LANES)

    def _dot(self, total: Value, word: Value, vector: Value) -> Value:
        if total.dtype == "int32":
            instruction, operands = byte_dot.instruction(_LANES.count), (total, word, vector)
        else:
            instruction, operands = word_dot.instruction("bfloat16"), (total, vector, word)
        spread = (operand.spread(_LANES.count) for operand in operands)
        result = self._code.call(instruction, vector_type(total.dtype, _LANES.count), *spread)
        return Value(result, total.dtype, _LANES.count)


def _share(code: Code, total: Index, parts: Index, number: Index, room: Index) -> Span:
    """One of so many parts, of which none is empty."""
    start = code.settle(total * number // parts, 0, total.high - 1)
    least, most = total.low // parts.high, ceil_div(total.high, parts.low)
    count = total * (number + 1) // parts - start
    return Span(start, code.settle(count, max(1, least), min(most, room.high)), room)
