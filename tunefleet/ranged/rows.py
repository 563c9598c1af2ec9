"""Writes elementwise blocks, and reductions along rows with a partial result in each lane."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tunefleet.ranged import boxes
from tunefleet.ranged.boxes import Box, Span
from tunefleet.ranged.code import Code, Value, number
from tunefleet.ranged.evaluation import Evaluator, lanes_at, operation, stored_form
from tunefleet.ranged.indices import Atom, Index, product_of
from tunefleet.ranged.memory import Lanes, Register, Stored, dense, temporary, working_type
from tunefleet.ranged.panels import plain_panels
from tunefleet.ranged.program import Block, Tensor, Term
from tunefleet.ranged.stages import Rows

_NEUTRAL = {"Add": 0, "Mul": 1}


def write_rows(values: Evaluator, stage: Rows) -> None:
    code, tile, first = values.code, stage.panels.tile, stage.blocks[0]
    if stage.chunks > 1:
        _write_in_chunks(values, stage)
        return
    depth = len(tile)
    for panel in stage.panels.each(code, first.extents[:depth]):
        if len(stage.blocks) == 1 and not first.combiner:
            write_elements(values, first, panel, stage.lanes[0])
            continue
        shapes = {
            block.output: [*map(Index.of, tile), *block.output.shape[depth:]]
            for block in stage.blocks
            if block.output in stage.private
        }
        own = {t: temporary(code, t.dtype, product_of(s), dense(s)) for t, s in shapes.items()}
        for rows in boxes.pieces(code, panel, tile, range(depth)):
            for tensor, shape in shapes.items():
                origin = [span.start for span in (*rows, *boxes.whole(shape[depth:]))]
                own[tensor] = replace(own[tensor], place=dense(shape, origin))
            inner = values.with_sources(own)
            for block, lanes, count in zip(stage.blocks, stage.lanes, stage.vectors, strict=True):
                box = [*rows, *boxes.whole(block.extents[depth:])]
                if block.combiner:
                    Reduction(inner, block, lanes, count).write(box, tile)
                else:
                    write_elements(inner, block, box, lanes)


def write_elements(values: Evaluator, block: Block, box: Box, most_lanes: int) -> None:
    target = values.stored(block.output)
    for at, lanes in vector_points(values.code, box, last_long_axis(block.extents), most_lanes):
        element = stored_form(values.code, block, values.element(block, at, lanes))
        target.store(values.code, at, element, lanes)


def vector_points(
    code: Code, box: Box, axis: int | None, most_lanes: int
) -> Iterator[tuple[list[Index], Lanes]]:
    """Loops over a box, in vectors along one axis."""
    if axis is None:
        yield from ((at, Lanes()) for at in boxes.points(code, box))
        return
    for at in boxes.points(code, [*box[:axis], *box[axis + 1 :]]):
        for index, lanes in boxes.vectors(code, box[axis], most_lanes):
            yield [*at[:axis], index, *at[axis:]], lanes


def last_long_axis(extents: Sequence[Index]) -> int | None:
    return max((axis for axis, extent in enumerate(extents) if extent != 1), default=None)


def folded(code: Code, kind: str, vectors: Sequence[Value]) -> Value:
    """All their lanes, combined."""

    def combined(first: Value, second: Value) -> Value:
        return code.name(operation(kind, first.dtype, first, second))

    while len(vectors) > 1:
        vectors = [*vectors[2:], combined(*vectors[:2])]
    total = code.name(vectors[0])
    while (half := total.lanes // 2) > 0:
        total = combined(lanes_at(total, range(half)), lanes_at(total, range(half, 2 * half)))
    return total


def copy_of(tensor: Tensor) -> Block:
    """A block that gives each element as it is. Its output is the tensor itself."""
    axes = tuple(Atom(f"copy{n}", 0, size.high) for n, size in enumerate(tensor.shape))
    at = tuple(Term("index", "int64", detail=Index.of(axis)) for axis in axes)
    return Block("copy", tensor, axes, tensor.shape, Term("load", tensor.dtype, at, tensor))


def _write_in_chunks(values: Evaluator, stage: Rows) -> None:
    code, (block,), (lanes,) = values.code, stage.blocks, stage.lanes
    rank, shape = block.rank, (*block.output.shape, Index.of(stage.chunks))
    partial = Tensor("partial", working_type(block.output.dtype), shape)
    results = temporary(code, partial.dtype, product_of(shape), dense(shape))
    axis = next((a for a in block.reduced if block.extents[a] != 1), rank)
    extent, step = block.extents[axis], lanes if axis == last_long_axis(block.extents) else 1
    length = extent.ceil_div(stage.chunks * step) * step
    for panel in plain_panels([1] * len(shape), stage.panels.cores).each(code, shape):
        for *at, chunk in boxes.points(code, panel):
            box = boxes.whole(block.extents)
            count = code.settle((extent - chunk * length).min(length).max(0), 0, length.high)
            box[axis] = Span(chunk * length, count, length)
            (total,) = Reduction(values, block, lanes, stage.vectors[0]).totals([at], box)
            results.store(code, [*at, chunk], total, Lanes())
    rest = replace(
        copy_of(partial), output=block.output, combiner=block.combiner, start=block.start
    )
    Reduction(values.with_sources({partial: results}), rest, 1, 1).write(boxes.whole(shape), ())


class Reduction:
    def __init__(self, values: Evaluator, block: Block, lanes: int, vectors: int) -> None:
        assert block.combiner and block.start
        self._values, self._code, self._block = values, values.code, block
        self._kind, self._start = block.combiner, values.value(block.start, {}, Lanes())
        self._axis = block.rank + (last_long_axis(block.extents[block.rank :]) or 0)
        longest = block.extents[self._axis].high
        self._lanes = boxes.lanes_for(longest, lanes)
        self._vectors = max(1, min(vectors, longest // self._lanes))

    def write(self, box: Box, tile: Sequence[int]) -> None:
        """A whole tile's rows are done side by side, and any others one by one."""
        code, rank = self._code, self._block.rank
        target: Stored = self._values.stored(self._block.output)
        tiled = {axis: size for axis, size in enumerate(tile) if size > 1}
        for is_whole in code.cases(box[axis].count - size for axis, size in tiled.items()):
            sizes = [tiled.get(axis, 1) if is_whole else 1 for axis in range(rank)]
            corners = [
                Span.single(s.start) if n > 1 else s for s, n in zip(box, sizes, strict=False)
            ]
            for corner in boxes.points(code, corners):
                rows = [
                    [index + offset for index, offset in zip(corner, offsets, strict=True)]
                    for offsets in itertools.product(*map(range, sizes))
                ]
                for at, total in zip(rows, self.totals(rows, box), strict=True):
                    target.store(code, at, self._combine(self._start, total), Lanes())

    def totals(self, rows: Sequence[Sequence[Index]], box: Box) -> list[Value]:
        code, lanes, rank = self._code, self._lanes, self._block.rank
        neutral = self._start
        if self._kind in _NEUTRAL:
            neutral = number(_NEUTRAL[self._kind], neutral.dtype)
        partial = [[Register(code, neutral, lanes) for _ in range(self._vectors)] for _ in rows]
        span, width = box[self._axis], lanes * self._vectors
        others = [Span.single(s.start) if a == self._axis else s for a, s in enumerate(box)][rank:]

        def add(at: list[Index], first: Index, vector: int, live: Lanes) -> None:
            at[self._axis - rank] = first + live.position
            for row, registers in zip(rows, partial, strict=True):
                self._add(registers[vector], [*row, *at], live)

        for at in boxes.points(code, others):
            steps, left = span.count // width, span.count % width
            for step in code.loop(steps):
                for vector in range(self._vectors):
                    add(at, span.start + step * width + vector * lanes, vector, Lanes(lanes))
            rest = Span(span.start + steps * width, left, left)
            for (piece,) in boxes.pieces(code, [rest], [lanes], [0]):
                add(at, piece.start, 0, Lanes.first(code, piece.count, lanes))
        return [folded(code, self._kind, [each.get() for each in row]) for row in partial]

    def _add(self, register: Register, at: Sequence[Index], lanes: Lanes) -> None:
        block, before = self._block, register.get()
        point = dict(zip(block.axes, at, strict=True))
        after = self._values.combined(self._kind, before, block.value, point, lanes)
        if lanes.mask:
            after = operation("Select", after.dtype, lanes.mask, after, before)
        register.set(after)

    def _combine(self, first: Value, second: Value) -> Value:
        return self._code.name(operation(self._kind, first.dtype, first, second))
