"""Some rows of a product's input, in the words that a dot product broadcasts."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from tunefleet.core.dtypes import IN_A_WORD
from tunefleet.ranged import boxes
from tunefleet.ranged.boxes import Span
from tunefleet.ranged.code import Code, Value, number
from tunefleet.ranged.evaluation import operation
from tunefleet.ranged.indices import ZERO, Index, product_of
from tunefleet.ranged.memory import (
    Lanes,
    Stored,
    dense,
    item_bytes,
    reinterpreted,
    storage_type,
    temporary,
    unravelled,
)
from tunefleet.ranged.program import Block
from tunefleet.ranged.writers.products import Product
from tunefleet.search.choices import ceil_div

_LANES, _SHALLOW_LANES = 32, 16


@dataclass(frozen=True)
class Run:
    """One of the loops of a sum."""

    count: int
    stride: Index


class WordRows:
    """A window's pixels are kept once, and not once for each tap."""

    def __init__(self, product: Product) -> None:
        self._product, self._code, self._tensor = product, product.code, product.operand
        self._in_a_word, self._depth = IN_A_WORD[self._tensor.dtype], product.terms[-1].high
        self._pitch = ceil_div(self._depth, self._in_a_word) * self._in_a_word
        self._has_window = len(product.terms) > 1
        self.is_copied = not (product.is_in_memory and self._pitch == self._depth)

    @property
    def runs(self) -> list[Run]:
        """Outermost first. Taps that lie side by side are one."""
        terms = self._product.terms
        runs = [Run(self._pitch // self._in_a_word, Index.of(self._in_a_word))]
        corner = self._product.axes_of(ZERO)
        for axis in reversed(range(len(terms) - 1)):
            tap = [Index.of(int(n == axis)) for n in range(len(terms))]
            step = self._pixel(corner, tap) - self._pixel(corner, [ZERO] * len(terms))
            run, inner = Run(terms[axis].high, step * self._pitch), runs[0]
            if run.stride == inner.stride * inner.count:
                runs[0] = Run(run.count * inner.count, inner.stride)
            elif run.count > 1:
                runs.insert(0, run)
        return runs

    @property
    def row_length(self) -> int:
        """The elements that each further row adds."""
        axes = zip(self._product.input.operands[:-1], self._product.sums.axes, strict=False)
        strides = (index.detail.split(axis)[1].max(1) for index, axis in axes)
        return self._pitch * (product_of(strides).high if self._has_window else 1)

    @property
    def overlap(self) -> Index:
        """The elements that a window reaches past its first pixel."""
        return sum((run.stride * (run.count - 1) for run in self.runs[:-1]), ZERO)

    def take(self, rows: Span) -> Callable[[Index], Callable[[Index], Value]]:
        """Gives a function from a row to one from a place in its runs to a word."""
        code, axes_of, terms = self._code, self._product.axes_of, self._product.terms
        origin = [ZERO] * len(terms)
        if not self.is_copied:
            held, first = self._product.values.stored(self._tensor), ZERO
        elif self._has_window:
            first = self._pixel(axes_of(rows.start), origin)
            last = self._pixel(axes_of(rows.last), [extent - 1 for extent in terms])
            count = code.settle(last + 1 - first, 1, product_of(self._tensor.shape[:-1]).high)
            held = self._copy_pixels(Span(first, count, count))
        else:
            return self._reader(self._copy_rows(rows), lambda row: row - rows.start)
        if not self._has_window:
            return self._reader(held, lambda row: self._pixel(axes_of(row), origin))
        # Finding a pixel takes divisions, which each strip would repeat.
        table = temporary(code, "int64", rows.room, lambda at: at[0] - rows.start)
        for row, line, part in _lines(code, rows, self._product.sums.output.shape[:-1]):
            for (x,) in boxes.points(code, [part]):
                pixel = self._pixel([*line, x], origin) - first
                table.store(code, [row + x], code.index(pixel), Lanes())
        most = product_of(self._tensor.shape[:-1]).high
        return self._reader(
            held, lambda row: code.variable(table.load(code, [row], Lanes()), 0, most)
        )

    def _reader(
        self, held: Stored, pixel_of: Callable[[Index], Index]
    ) -> Callable[[Index], Callable[[Index], Value]]:
        held.is_used, word = True, Lanes(self._in_a_word)
        flat = held.flat()

        def row_at(row: Index) -> Callable[[Index], Value]:
            start = self._code.settle(at := pixel_of(row) * self._pitch, 0, at.high) + word.position
            return lambda place: reinterpreted(
                flat.load(self._code, [start + place], word, as_stored=True), "int32", 1
            )

        return row_at

    def _pixel(self, row: Sequence[Index], terms: Sequence[Index]) -> Index:
        """Its number among the rows of the operand."""
        point, indices = self._product.point(row, terms), self._product.input.operands[:-1]
        at = [index.detail.substitute(point) for index in indices]
        return dense(self._tensor.shape[:-1])(at).recombined()

    def _room(self, rows: Span) -> Stored:
        place = dense([rows.room, Index.of(self._pitch)], [rows.start, ZERO])
        dtype = storage_type(self._tensor.dtype)
        return temporary(self._code, dtype, (rows.room + _SHALLOW_LANES) * self._pitch, place)

    def _copy_rows(self, rows: Span) -> Stored:
        product, held = self._product, self._room(rows)
        for (row,) in boxes.points(self._code, [rows]):
            own = product.axes_of(row)

            def index(term: Index, own: Sequence[Index] = own) -> list[Index]:
                point = product.point(own, [term])
                return [x.detail.substitute(point) for x in product.input.operands]

            self._copy(held, row, index)
        return held

    def _copy_pixels(self, pixels: Span) -> Stored:
        code, held = self._code, self._room(pixels)
        for first, line, part in _lines(code, pixels, self._tensor.shape[:-1]):
            if self._reads_planes():
                self._copy_shallow_line(held, first, line, part)
                continue
            for (x,) in boxes.points(code, [part]):
                self._copy(held, first + x, lambda channel: [*line, x, channel])  # noqa: B023
        return held

    def _reads_planes(self) -> bool:
        """As from NCHW, which only an image of a few channels comes in."""
        block = self._product.values.sources[self._tensor]
        assert isinstance(block, Block)
        return block.transposes

    def _copy_shallow_line(self, held: Stored, first: Index, line: list[Index], part: Span) -> None:
        """Each pixel is one integer. The last vector runs over into what is written next."""
        code, bits = self._code, 8 * item_bytes(held.dtype)
        whole, flat = f"uint{bits * self._pitch}", held.flat()
        for x, lanes in boxes.vectors(code, part, _SHALLOW_LANES):
            pixels = number(0, whole)
            for n in range(self._depth):
                own = self._product.values.bits(self._tensor, [*line, x, Index.of(n)], lanes)
                shifted = operation("LShift", whole, own.cast(whole), number(bits * n, whole))
                pixels = operation("BitwiseOr", whole, pixels, shifted)
            every = Lanes(lanes.count * self._pitch)
            start = held.place([first + x - lanes.position, every.position])
            pixels = Value(pixels.spread(lanes.count), whole, lanes.count)
            flat.store(code, [start], reinterpreted(pixels, held.dtype, every.count), every)

    def _copy(self, held: Stored, row: Index, index: Callable[[Index], list[Index]]) -> None:
        """A word that is not full ends with zeros."""
        code, values, depth = self._code, self._product.values, Span.whole(Index.of(self._depth))
        for term, lanes in boxes.vectors(code, depth, _LANES):
            held.store(code, [row, term], values.bits(self._tensor, index(term), lanes), lanes)
        for term in map(Index.of, range(self._depth, self._pitch)):
            held.store(code, [row, term], number(0, held.dtype), Lanes())


def _lines(
    code: Code, pixels: Span, shape: Sequence[Index]
) -> Iterator[tuple[Index, list[Index], Span]]:
    """Of each line of an image that they touch: its first pixel, its place, and their part."""
    *outer, width = shape
    first = pixels.start // width
    for turn in code.loop(pixels.last // width - first + 1):
        line = code.settle(first + turn, 0, product_of(outer).high - 1)
        places = zip(unravelled(line, outer), outer, strict=True)
        at = [code.settle(index, 0, size.high - 1) for index, size in places]
        start = code.settle((pixels.start - line * width).max(0), 0, width.high - 1)
        count = code.settle((pixels.last + 1 - line * width).min(width) - start, 1, width.high)
        yield line * width, at, Span(start, count, width)
