"""A function that multiplies its input by weights, read as a matmul whatever its axes are."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from tunefleet.core.model_plan import WEIGHTS
from tunefleet.ranged import boxes
from tunefleet.ranged.boxes import Span
from tunefleet.ranged.indices import ZERO, Atom, Index, product_of
from tunefleet.ranged.memory import Stored, unravelled
from tunefleet.ranged.program import Tensor
from tunefleet.ranged.rows import vector_points
from tunefleet.ranged.writers.job import Job


class Product:
    def __init__(self, job: Job) -> None:
        program, self.values, self.code = job.program, job.values, job.values.code
        (self.sums,) = (block for block in program.blocks if block.combiner)
        self.result, self.weights = program.blocks[-1], program.parameters[WEIGHTS]
        *self._row_extents, self.columns = self.sums.output.shape
        self.rows, self.terms = product_of(self._row_extents), self.sums.extents[self.sums.rank :]
        loads = (part for part in self.sums.value.parts if part.kind == "load")
        self.input = next(x for x in loads if x.detail is not self.weights)
        self.operand: Tensor = self.input.detail
        self.is_in_memory = program.is_parameter(self.operand) and (
            self.input.operands[-1].detail == Index.of(self.sums.axes[-1])
        )
        """Whether the terms of its sums lie side by side in a parameter."""

    def axes_of(self, row: Index) -> list[Index]:
        extents = self._row_extents
        if sum(size != 1 for size in extents) <= 1:
            return [row if size != 1 else ZERO for size in extents]
        return unravelled(row, extents)

    def point(self, row: Sequence[Index], terms: Sequence[Index]) -> dict[Atom, Index]:
        """Where the input is read."""
        return dict(zip(self.sums.axes, [*row, ZERO, *terms], strict=True))

    def write_results(self, sums: Stored, rows: Span, columns: Span, lanes: int) -> None:
        code, result = self.code, self.result
        for (row,) in boxes.points(code, [rows]):
            own = replace(sums, place=partial(_in_row, sums, row))
            values = self.values.with_sources({self.sums.output: own})
            box = [*map(Span.single, self.axes_of(row)), columns]
            for at, live in vector_points(code, box, result.rank - 1, lanes):
                values.stored(result.output).store(code, at, values.element(result, at, live), live)


def _in_row(sums: Stored, row: Index, at: Sequence[Index]) -> Index:
    return sums.place([row, at[-1]])
