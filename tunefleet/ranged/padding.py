"""Finds when a box reads a padded tensor only where that is not padding."""

from collections.abc import Iterator, Sequence

from tunefleet.ranged.boxes import Box, reach
from tunefleet.ranged.indices import Index
from tunefleet.ranged.program import Block, Load, Term


def interior_of(
    producer: Block, reader: Block, loads: Sequence[Load], box: Box
) -> tuple[list[Index], Term] | None:
    """Indices that are all at least 0 in the interior, and the producer's value there."""
    value = producer.value
    if value.kind != "if" or value.operands[2].operands:
        return None
    spans, conditions = dict(zip(reader.axes, box, strict=True)), []
    for test in _conjuncts(value.operands[0]):
        if test.kind != "holds":
            return None
        for load in loads:
            index = test.detail.substitute(dict(zip(producer.axes, load.at, strict=True)))
            if (span := reach(index, spans)) is None:
                return None
            conditions.append(span.start)
    return conditions, value.operands[1]


def _conjuncts(test: Term) -> Iterator[Term]:
    if test.kind != "And":
        yield test
        return
    for operand in test.operands:
        yield from _conjuncts(operand)
