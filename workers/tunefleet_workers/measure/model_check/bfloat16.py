"""Gives the reference the arithmetic of a model that was built in bfloat16, and finds its cost."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import onnx

from tunefleet.models.single_nodes import Values
from tunefleet_workers.measure.model_check.differences import distance
from tunefleet_workers.measure.model_check.reference import TO_BFLOAT16, Reference
from tunefleet_workers.measure.model_check.whole import arrays_of

_LARGE_ERROR = 0.05


def with_rounded_operands(model: onnx.ModelProto, products: Collection[str]) -> onnx.ModelProto:
    """`products` has the names of their results. A bias is not rounded."""
    if not products:
        return model
    changed = onnx.ModelProto()
    changed.CopyFrom(model)
    added = []
    for node in changed.graph.node:
        for position in range(2) if node.output and node.output[0] in products else ():
            rounded = f"{node.input[position]}, rounded as operand {position} of {node.output[0]}"
            added.append(onnx.helper.make_node(TO_BFLOAT16, [node.input[position]], [rounded]))
            node.input[position] = rounded
    changed.graph.node.extend(added)
    return changed


@dataclass
class Loss:
    """How far the outputs are from those of the model in its own precision. It fails nothing."""

    unrounded: Reference
    _seen: set[int] = field(default_factory=set)
    _errors: dict[str, float] = field(default_factory=dict)

    def add(self, sample: int, results: Any, feed: Values) -> None:
        if sample in self._seen:
            return
        self._seen.add(sample)
        self.unrounded.start_sample()
        expected = self.unrounded.evaluate(names := self.unrounded.outputs, feed)
        for name, result, exact in zip(names, results, expected, strict=True):
            ours, theirs = arrays_of(result), arrays_of(exact)
            errors = [each.largest for each in map(distance, ours, theirs)]
            errors += [math.inf] * (len(ours) != len(theirs))
            self._errors[name] = max([self._errors.get(name, 0), *errors])

    @property
    def relative_error(self) -> float:
        """An output with other shapes, infinities or NaNs counts as wholly wrong."""
        return max(error if math.isfinite(error) else 1 for error in self._errors.values())

    @property
    def notes(self) -> list[str]:
        return [
            f"bfloat16 changes output '{name}' {_amount(error)}; try the model on your own data, "
            "or leave out --precision"
            for name, error in self._errors.items()
            if error > _LARGE_ERROR
        ]


def _amount(error: float) -> str:
    if math.isfinite(error):
        return f"by up to {error:.0%} of its largest value"
    return "in its shape, infinities or NaNs"
