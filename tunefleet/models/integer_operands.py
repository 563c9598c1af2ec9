"""The operands of a product whose kernel turns them into integers of another type."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from tunefleet.core.model_plan import Steps
from tunefleet.core.tensors import Array
from tunefleet.models.formulas import Formula, Index
from tunefleet.models.steps_of_bytes import HIGHEST_BYTE, factors_of, of_weights


@dataclass(frozen=True)
class IntegerOperands:
    """The input is float32 if there are steps. Otherwise it is bytes, which are only widened."""

    dtype: str
    """`uint8`, which VNNI takes with weights in `int8`, or `int16`."""
    steps: Steps | None
    channels: int
    """The axis of the input's channels, which is that of the result's too."""

    @property
    def zero(self) -> int:
        """What stands for 0 in the input. Only an unsigned one needs an offset."""
        return self.steps.zero if self.steps and self.dtype == "uint8" else 0

    def constants(self, weights: Array) -> list[Array]:
        """The weights, whose last axes are the channels and the outputs, and what else it reads."""
        weight_type = "int8" if self.dtype == "uint8" else self.dtype
        if self.steps is None:
            return [weights.astype(weight_type)]
        steps, units = of_weights(self.steps, weights, -2, -1)
        offsets = steps.astype("int32").reshape(-1, units.size).sum(0, "int32") * self.zero
        others = factors_of(self.steps), units.reshape(-1), *[offsets] * bool(self.zero)
        return [steps.astype(weight_type), *others]

    def input(self, x: Formula, others: Sequence[Formula]) -> Formula:
        def at(index: Index) -> Any:
            value = x.at(index)
            if self.steps:
                least = float(self.zero - self.steps.zero)
                value = tirx.round(value * others[0](index[self.channels])) + float(self.zero)
                value = tirx.min(tirx.max(value, least), least + HIGHEST_BYTE).astype("int32")
            return value.astype(self.dtype)

        return Formula(x.shape, self.dtype, at)

    def result(self, sums: Formula, others: Sequence[Formula]) -> Formula:
        def at(index: Index) -> Any:
            output = index[self.channels]
            total = sums.at(index) - others[2](output) if self.zero else sums.at(index)
            return total.astype("float32") * others[1](output)

        return Formula(sums.shape, "float32", at, loads=len(others)) if self.steps else sums
