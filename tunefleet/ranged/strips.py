"""Copies an operand into strips, so that a register tile reads it in order and with no mask."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from tvm import tirx

from tunefleet.core.dtypes import IN_A_WORD
from tunefleet.ranged import boxes
from tunefleet.ranged.boxes import Box, Span
from tunefleet.ranged.code import Code, Value, number
from tunefleet.ranged.evaluation import Evaluator, operation
from tunefleet.ranged.indices import ZERO, Index, product_of
from tunefleet.ranged.memory import Lanes, Stored, dense, reinterpreted, temporary
from tunefleet.ranged.panels import plain_panels
from tunefleet.ranged.program import Tensor
from tunefleet.ranged.rows import vector_points
from tunefleet.ranged.stages import Strips


@dataclass(frozen=True)
class StripCopy:
    """The region starts at the edge of a strip, and of a word."""

    tensor: Tensor
    strips: Strips
    region: Box

    @property
    def dtype(self) -> str:
        return self.tensor.dtype if self.strips.word_dimension is None else "int32"

    @property
    def is_padded(self) -> bool:
        return self.strips.width % self.strips.lanes == 0

    @cached_property
    def steps(self) -> list[int]:
        """For each dimension, the elements that a strip or a word takes of it."""
        sizes = {self.strips.dimension: self.strips.width}
        if self.strips.word_dimension is not None:
            sizes[self.strips.word_dimension] = IN_A_WORD[self.tensor.dtype]
        return [sizes.get(dimension, 1) for dimension in range(len(self.region))]

    @cached_property
    def shape(self) -> list[Index]:
        counts = [s.room.ceil_div(step) for s, step in zip(self.region, self.steps, strict=True)]
        return [*(counts[dimension] for dimension in self._order), Index.of(self.strips.width)]

    def place(self, at: Sequence[Index]) -> Index:
        own = [index - span.start for index, span in zip(at, self.region, strict=True)]
        outer = [own[dimension] // self.steps[dimension] for dimension in self._order]
        return dense(self.shape)([*outer, own[self.strips.dimension] % self.strips.width])

    def make(self, values: Evaluator, cores: int = 0) -> Stored:
        target = temporary(values.code, self.dtype, product_of(self.shape), self.place)
        target.is_padded = self.is_padded
        self.write(values, target, self.strips.lanes, cores)
        return target

    def write(self, values: Evaluator, target: Stored, most_lanes: int, cores: int) -> None:
        code, counts = values.code, [span.count for span in self.region]
        if not cores:
            self._write_box(values, target, self.region, most_lanes)
            return
        sizes = {size: Index.of(size.high) for count in counts for size in count.variables}
        panels = plain_panels([self.steps[d] for d in self._order], cores)
        extents = [counts[dimension] for dimension in self._order]
        for panel in panels.enlarged(extents, sizes, 1).each(code, extents):
            box = list(self.region)
            for dimension, span in zip(self._order, panel, strict=True):
                box[dimension] = Span(box[dimension].start + span.start, span.count, span.room)
            self._write_box(values, target, box, most_lanes)

    @property
    def _order(self) -> list[int]:
        first = self.strips.dimension
        return [first, *(d for d in range(len(self.region)) if d != first)]

    def _write_box(self, values: Evaluator, target: Stored, box: Box, most_lanes: int) -> None:
        code, along, words = values.code, self.strips.dimension, self.strips.word_dimension
        width = self.strips.width
        for strip in boxes.pieces(code, box, self.steps, [along]):
            span = strip[along]
            for is_whole in code.cases([span.count - width]):
                count = Index.of(width) if is_whole else span.count
                strip[along] = Span(span.start, count, span.room)
                for rows in boxes.pieces(code, strip, self.steps, self._order[1:]):
                    row = [s if d == along else Span.single(s.start) for d, s in enumerate(rows)]
                    for at, lanes in vector_points(code, row, along, most_lanes):
                        if words is None:
                            value = values.read(self.tensor, at, lanes)
                        else:
                            value = self._word(values, at, lanes, words, rows[words])
                        target.store(code, at, value, lanes)

    def _word(
        self, values: Evaluator, at: list[Index], lanes: Lanes, dimension: int, span: Span
    ) -> Value:
        """Past the end it has zeros, as the other operand does: 0 times infinity is not 0."""
        word = zero = number(0, "uint32")
        width = 32 // (count := IN_A_WORD[self.tensor.dtype])
        for n in range(count):
            place = [*at[:dimension], span.start + (span.count - 1).min(n), *at[dimension + 1 :]]
            bits = values.bits(self.tensor, place, lanes)
            part = reinterpreted(bits, f"uint{width}").cast("uint32")
            if n >= max(span.count.low, 1):
                is_live = values.code.holds(span.count - 1 - n, 1)
                part = operation("Select", "uint32", is_live, part, zero)
            shifted = operation("LShift", "uint32", part, number(width * n, "uint32"))
            word = operation("BitwiseOr", "uint32", word, shifted)
        return reinterpreted(word, "int32")


class TransposingCopy(StripCopy):
    """It turns squares of words in registers, since gathering them takes ten times as long."""

    def _write_box(self, values: Evaluator, target: Stored, box: Box, most_lanes: int) -> None:
        code, (*outer, terms, columns) = values.code, box
        in_a_word, side = self.steps[-2], Lanes(most_lanes)
        for at in boxes.points(code, outer):
            sizes = most_lanes * in_a_word, most_lanes
            for run, square in boxes.pieces(code, [terms, columns], sizes, [1, 0]):
                # The last column stands in for those past it.
                own = (square.start + (square.count - 1).min(n) for n in range(most_lanes))
                rows = [self._words(values, at, run, column, most_lanes) for column in own]
                for n, vector in enumerate(_transposed(code, rows)):
                    for _ in code.when([run.count - 1 - n * in_a_word]):
                        place = [*at, run.start + n * in_a_word, square.start + side.position]
                        target.store(code, place, vector, side)

    def _words(
        self, values: Evaluator, outer: list[Index], run: Span, column: Index, count: int
    ) -> Value:
        lanes = Lanes.first(values.code, run.count, count * self.steps[-2])
        bits = values.bits(self.tensor, [*outer, run.start + lanes.position, column], lanes)
        if lanes.mask:
            bits = operation("Select", bits.dtype, lanes.mask, bits, number(0, bits.dtype))
        whole = Value(bits.spread(lanes.count), bits.dtype, lanes.count)
        return values.code.name(reinterpreted(whole, self.dtype, count))


def _transposed(code: Code, rows: list[Value]) -> list[Value]:
    """Each pass exchanges one bit of the row's number with the same bit of the lane's."""
    count, rows = len(rows), [*rows]
    for bit in (1 << n for n in range(count.bit_length() - 1)):
        for first in (n for n in range(count) if not n & bit):
            pair = [rows[first].expression, rows[first + bit].expression]
            for half in (0, bit):
                picked = [(n & ~bit) + half + count * bool(n & bit) for n in range(count)]
                mixed = replace(rows[first], expression=tirx.Shuffle(pair, picked))
                rows[first + half] = code.name(mixed)
    return rows


def clear_last_strip(values: Evaluator, copy: StripCopy, target: Stored) -> None:
    """So that the same constant always gives the same bytes."""
    flat, size = target.flat(), product_of(copy.shape[1:])
    zero = values.code.index(ZERO).cast("float32" if target.dtype == "bfloat16" else target.dtype)
    for at in boxes.points(values.code, [Span((copy.shape[0] - 1) * size, size, size)]):
        flat.store(values.code, at, zero, Lanes())
