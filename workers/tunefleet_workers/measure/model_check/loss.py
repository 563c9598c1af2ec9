"""What fewer bits cost a model in accuracy."""

import math
from dataclasses import dataclass, field
from typing import Any

from tunefleet.core.tensors import norm_of_error
from tunefleet.models.reference import Reference
from tunefleet.models.single_nodes import Values
from tunefleet_workers.measure.model_check.differences import distance
from tunefleet_workers.measure.model_check.whole import arrays_of

_LARGE_ERROR = 0.05


@dataclass
class Loss:
    """How far the outputs are from those of the model in its own precision."""

    unrounded: Reference
    cause: str
    """Such as `bfloat16`."""
    norms: dict[int, tuple[float, str]] = field(default_factory=dict)
    """By sample, the largest norm of an output's error over that output's, and its name."""
    _errors: dict[str, float] = field(default_factory=dict)

    def add(self, sample: int, results: Any, feed: Values) -> None:
        if sample in self.norms:
            return
        self.norms[sample] = 0, ""
        names, expected = self.unrounded.outputs, self.unrounded.evaluate_anew(feed)
        for name, result, exact in zip(names, results, expected, strict=True):
            ours, theirs = arrays_of(result), arrays_of(exact)
            errors = [each.largest for each in map(distance, ours, theirs)]
            errors += [math.inf] * (len(ours) != len(theirs))
            self._errors[name] = max([self._errors.get(name, 0), *errors])
            norms = [*map(norm_of_error, ours, theirs), *[math.inf] * (len(ours) != len(theirs))]
            self.norms[sample] = max(self.norms[sample], (max(norms, default=0), name))

    @property
    def relative_error(self) -> float:
        """An output with other shapes, infinities or NaNs counts as wholly wrong."""
        return max(error if math.isfinite(error) else 1 for error in self._errors.values())

    @property
    def notes(self) -> list[str]:
        return [
            f"{self.cause} changes output '{name}' {_amount(error)}; try the model on your own "
            "data, or leave out --precision"
            for name, error in self._errors.items()
            if error > _LARGE_ERROR
        ]


def _amount(error: float) -> str:
    if math.isfinite(error):
        return f"by up to {error:.0%} of its largest value"
    return "in its shape, infinities or NaNs"
