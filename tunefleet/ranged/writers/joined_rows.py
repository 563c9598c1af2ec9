"""A concatenation along the last axis, and the elementwise work around it.

Each part of a row has loops of its own, so that no vector spans two parts or tests where it is.
"""

import itertools
from collections.abc import Iterator

from tunefleet.ranged import boxes
from tunefleet.ranged.code import Code
from tunefleet.ranged.evaluation import Evaluator
from tunefleet.ranged.indices import Index, product_of
from tunefleet.ranged.memory import Lanes, dense, temporary
from tunefleet.ranged.panels import plain_panels
from tunefleet.ranged.program import Block
from tunefleet.ranged.writers.job import Job

_VECTORS_AT_ONCE = 4
_WORTH_SHARING = 1 << 14
"""Fewer elements are done by one core."""


def write_joined_rows(job: Job) -> None:
    values, lanes = job.values, _VECTORS_AT_ONCE * job.hardware.vector_bits // 32
    for block in job.program.blocks:
        if not job.program.is_parameter(result := block.output):
            whole = temporary(
                values.code, result.dtype, product_of(result.shape), dense(result.shape)
            )
            values = values.with_sources({result: whole})
        for is_large in values.code.cases([product_of(result.shape) - _WORTH_SHARING]):
            _write_block(values, block, lanes, job.hardware.cores * is_large)


def _write_block(values: Evaluator, block: Block, most_lanes: int, cores: int) -> None:
    code, (*rows, length) = values.code, block.extents
    target, extents = values.stored(block.output), rows or [Index.of(1)]
    panels = plain_panels([1] * len(extents), cores).enlarged(extents, {}, length.high)
    for panel in panels.each(code, extents):
        for row in boxes.points(code, panel[: len(rows)]):
            for column, lanes in _vectors(code, block, most_lanes):
                target.store(
                    code, [*row, column], values.element(block, [*row, column], lanes), lanes
                )


def _vectors(code: Code, block: Block, most: int) -> Iterator[tuple[Index, Lanes]]:
    """Narrower and narrower ones end each part."""
    if (length := block.extents[-1].number) is None:
        yield from boxes.vectors(code, boxes.Span.whole(block.extents[-1]), most)
        return
    inner = (n for n in _borders(block) if 0 < n < length)
    for start, end in itertools.pairwise(sorted({0, *inner, length})):
        lanes = Lanes(most)
        while start < end:
            count = (end - start) // lanes.count
            for step in code.loop(Index.of(count)):
                yield step * lanes.count + start + lanes.position, lanes
            start, lanes = start + count * lanes.count, Lanes(lanes.count // 2)


def _borders(block: Block) -> Iterator[int]:
    """Where along a row a condition changes."""
    for term in block.value.parts:
        if term.kind == "holds":
            rest, step = term.detail.split(block.axes[-1])
            if rest.number is not None and step in (1, -1):
                yield -rest.number if step == 1 else rest.number + 1
