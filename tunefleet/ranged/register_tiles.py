"""Writes one register tile: a few rows by a few vectors of sums, over a whole reduction."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tunefleet.compiler.patches import byte_dot, word_dot
from tunefleet.core.dtypes import IN_A_WORD
from tunefleet.ranged import boxes
from tunefleet.ranged.boxes import Box, Span
from tunefleet.ranged.code import Code, Value, number, vector_type
from tunefleet.ranged.evaluation import Evaluator, operation
from tunefleet.ranged.indices import Index
from tunefleet.ranged.lookahead import Cursor
from tunefleet.ranged.memory import Lanes, Register, Stored, reinterpreted
from tunefleet.ranged.stages import Tiles


@dataclass(frozen=True)
class Cell:
    """One vector of a tile."""

    at: Sequence[Index]
    lanes: Lanes


def sum_cells(
    values: Evaluator,
    stage: Tiles,
    cells: Sequence[Cell],
    reduction: Box,
    unroll: int,
    earlier: Stored | None,
    ahead: Cursor | None = None,
) -> list[Value]:
    """The sums, continued from earlier ones if there are any."""
    values = values.with_sources(values.copies)
    code, block = values.code, stage.block
    assert block.start and block.combiner
    start = values.value(block.start, {}, Lanes())
    registers = [
        Register(code, earlier.load(code, c.at, c.lanes) if earlier else start, c.lanes.count)
        for c in cells
    ]
    at_once = 1 if stage.dot_axis is None else IN_A_WORD[stage.factors[0].dtype]
    steps = [at_once if axis == stage.dot_axis else 1 for axis in block.reduced]
    for spans in _steps(code, reduction, steps, unroll):
        if ahead:
            ahead.advance()
        for cell, register in zip(cells, registers, strict=True):
            at = [*cell.at, *(span.start for span in spans)]
            if stage.dot_axis is None:
                point, before = dict(zip(block.axes, at, strict=True)), register.get()
                register.set(
                    values.combined(block.combiner, before, block.value, point, cell.lanes)
                )
            else:
                live = spans[stage.dot_axis - block.rank].count
                register.set(_dot(values, stage, register.get(), at, cell.lanes, live))
    return [code.name(register.get()) for register in registers]


def _steps(code: Code, box: Box, sizes: Sequence[int], unroll: int) -> Iterator[list[Span]]:
    """Loops over a reduction, with so many steps unrolled, counted from the innermost axis."""
    factors = []
    for span, size in zip(reversed(box), reversed(sizes), strict=True):
        count = (span.count // size).number
        factors.append(max(1, min(unroll, count or unroll)))
        unroll = unroll // count if count else 1
    return _nested(code, box, sizes, factors[::-1])


def _nested(
    code: Code, box: Box, sizes: Sequence[int], factors: Sequence[int]
) -> Iterator[list[Span]]:
    if not box:
        yield []
        return
    for span in _along(code, box[0], sizes[0], factors[0]):
        for rest in _nested(code, box[1:], sizes[1:], factors[1:]):
            yield [span, *rest]


def _along(code: Code, span: Span, size: int, factor: int) -> Iterator[Span]:
    stride, room = size * factor, Index.of(size)
    rounds, left = span.count // stride, span.count % stride
    for at in code.loop(rounds):
        for step in range(factor):
            yield Span(span.start + at * stride + step * size, room, room)
    for (piece,) in boxes.pieces(
        code, [Span(span.start + rounds * stride, left, left)], [size], [0]
    ):
        yield piece


def _dot(
    values: Evaluator, stage: Tiles, total: Value, at: list[Index], lanes: Lanes, live: Index
) -> Value:
    """A word of one operand, broadcast, times a vector of the other's words."""
    assert stage.dot_axis is not None
    block, code, (data, weights) = stage.block, values.code, stage.factors
    point = dict(zip(block.axes, at, strict=True))
    few = Lanes.first(code, live, IN_A_WORD[data.dtype])
    along = point | {block.axes[stage.dot_axis]: at[stage.dot_axis] + few.position}
    run = values.bits(data.detail, [values.position(i, along, few) for i in data.operands], few)
    if few.mask:
        run = operation("Select", run.dtype, few.mask, run, number(0, run.dtype))
    word = reinterpreted(Value(run.spread(few.count), run.dtype, few.count), "int32", 1)
    vector = values.value(weights, point, lanes)
    if stage.dot_kind or data.dtype in word_dot.SUM_TYPES:
        instruction = word_dot.instruction(stage.dot_kind or data.dtype, lanes.count)
        operands = total, vector, word
    else:
        instruction, operands = byte_dot.instruction(lanes.count), (total, word, vector)
    spread = (operand.spread(lanes.count) for operand in operands)
    result = code.call(instruction, vector_type(total.dtype, lanes.count), *spread)
    return Value(result, total.dtype, lanes.count)
