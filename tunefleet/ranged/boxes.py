"""Boxes of indices: the part of a block that a panel or a tile covers, and what that reads."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from tunefleet.ranged.code import Code
from tunefleet.ranged.indices import ONE, ZERO, Atom, Index
from tunefleet.ranged.memory import Lanes
from tunefleet.ranged.program import Block, Load, is_known


@dataclass(frozen=True)
class Span:
    start: Index
    count: Index
    room: Index
    """A bound on the count, which is a constant where possible, to lay out buffers by."""

    @classmethod
    def whole(cls, extent: Index) -> "Span":
        return cls(ZERO, extent, extent)

    @classmethod
    def single(cls, at: Index) -> "Span":
        return cls(at, ONE, ONE)

    @property
    def last(self) -> Index:
        return self.start + self.count - 1

    def piece(self, code: Code, number: Index, size: int) -> "Span":
        """One of the `count.ceil_div(size)` pieces that it is cut into."""
        count = Index.of(size)
        if self.count % size != 0:
            count = code.settle((self.count - number * size).min(size), 1, size)
        return Span(self.start + number * size, count, Index.of(size))


Box = Sequence[Span]


def whole(extents: Sequence[Index]) -> list[Span]:
    return [Span.whole(extent) for extent in extents]


def points(code: Code, box: Box) -> Iterator[list[Index]]:
    for offsets in code.loops([span.count for span in box]):
        yield [span.start + offset for span, offset in zip(box, offsets, strict=True)]


def pieces(
    code: Code, box: Box, sizes: Sequence[int], order: Sequence[int]
) -> Iterator[list[Span]]:
    """Loops over the box in tiles, along the axes in `order`."""
    for numbers in code.loops([box[axis].count.ceil_div(sizes[axis]) for axis in order]):
        tile = list(box)
        for axis, at in zip(order, numbers, strict=True):
            tile[axis] = box[axis].piece(code, at, sizes[axis])
        yield tile


def lanes_for(count: int, most: int) -> int:
    """The narrowest vector that holds so many elements, or else the widest."""
    return min(most, 1 << max(count - 1, 0).bit_length())


def vectors(code: Code, span: Span, most: int) -> Iterator[tuple[Index, Lanes]]:
    """Whole vectors, and then the rest under a mask."""
    lanes = Lanes(lanes_for(span.count.high, most))
    steps, left = span.count // lanes.count, span.count % lanes.count
    for step in code.loop(steps):
        yield span.start + step * lanes.count + lanes.position, lanes
    for _ in code.when([left - 1]):
        tail = Lanes.first(code, left, lanes_for(left.high, most))
        yield span.start + steps * lanes.count + tail.position, tail


def reach(index: Index, spans: Mapping[Atom, Span]) -> Span | None:
    """What an index runs over while its axes run over their spans, if that is simple to say."""
    if not is_known(index):
        return None
    fixed = {axis: span.start for axis, span in spans.items() if span.room == 1}
    moving = spans.keys() - fixed.keys()
    start, length, room = ZERO, ZERO, ZERO
    for product, factor in index.terms.items():
        term = Index({product: 1})
        if not term.variables & moving:
            start += term.substitute(fixed) * factor
            continue
        if len(product) > 1 or (span := _reach_of(product[0], spans)) is None:
            return None
        start += (span.start if factor > 0 else span.last) * factor
        length, room = length + (span.count - 1) * abs(factor), room + (span.room - 1) * abs(factor)
    return Span(start, length + 1, room + 1)


def footprint(code: Code, block: Block, loads: Sequence[Load], box: Box) -> list[Span]:
    """What the loads read of their tensor, for a box that is not empty. It may be more."""
    spans, found = dict(zip(block.axes, box, strict=True)), []
    for dimension, size in enumerate(loads[0].tensor.shape):
        index, *others = {load.at[dimension] for load in loads}
        span = None if others else reach(index, spans)
        if span is None or (span.room - size).low >= 0:
            found.append(Span.whole(size))
        elif any(index == a and size == e for a, e in zip(block.axes, block.extents, strict=True)):
            found.append(span)
        else:
            # A load under a condition may seem to reach outside.
            start = span.start.max(0)
            count = ((span.last + 1).min(size) - start).max(0)
            found.append(Span(start, code.settle(count, 0, span.room.high), span.room))
    return found


def _reach_of(atom: Atom, spans: Mapping[Atom, Span]) -> Span | None:
    if atom.operation is None:
        return spans[atom]
    if atom.operation != "div" or (divisor := atom.operands[1].number) is None:
        return None
    if (inner := reach(atom.operands[0], spans)) is None:
        return None
    start, room = inner.start // divisor, (inner.room - 1).ceil_div(divisor) + 1
    return Span(start, inner.last // divisor - start + 1, room)
