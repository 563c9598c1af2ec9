"""Judges a model's outputs, allowing for as much rounding as the model itself magnifies."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm

from tunefleet.core.tensors import Array
from tunefleet.models.reference import Reference
from tunefleet.models.single_nodes import CannotStep
from tunefleet_workers.measure.model_check import differences
from tunefleet_workers.measure.model_check.rounding import Rounding

_DRAWS = 12
_DRAWS_FOR_A_SHAPE = 48
"""Rounding tips a size only now and then, where it moves some value every time."""
_SHARE_OF_THE_TOLERANCE = 0.1
"""About what one kernel's rounding can come to."""


@dataclass
class WholeCheck:
    reference: Reference
    rtol: float | None
    atol: float
    relative_error: float = 0.0
    """The largest so far."""
    note: tuple[float, str] | None = None
    """On the largest difference that the tolerance alone does not allow."""

    def mismatch(
        self, results: Any, expected: Any, feed: dict[str, Array], optimised: Callable[[], Any]
    ) -> str | None:
        """`optimised` gives onnxruntime's outputs with its optimisations."""
        ours, exact = arrays_of(results), arrays_of(expected)
        if len(ours) != len(exact):
            return f"it gives {len(ours)} outputs, and onnxruntime {len(exact)}"
        names = [
            name
            for name, value in zip(self.reference.outputs, expected, strict=True)
            for _ in arrays_of(value)
        ]
        distances = list(map(differences.distance, ours, exact))
        far = {
            n: distance
            for n, distance in enumerate(distances)
            if not differences.is_within_tolerance(ours[n], exact[n], self.rtol, self.atol)
        }
        has_other_shape = any(a.shape != b.shape for a, b in zip(ours, exact, strict=True))
        runs = self._other_runs(feed, optimised, _DRAWS_FOR_A_SHAPE if has_other_shape else _DRAWS)
        others = (run for run in runs if len(run) == len(exact))
        for n, spread in differences.spread_that_covers(far, exact, others).items():
            against = (
                f"{_amount(far[n].largest)}, and onnxruntime's own by {_amount(spread.largest)}"
            )
            if not differences.covers(spread, far[n]):
                return (
                    f"its output '{names[n]}' differs from onnxruntime's by {against} "
                    "when it rounds differently"
                )
            note = (
                f"the model magnifies rounding: output '{names[n]}' differs from onnxruntime's by "
                f"{against} when it rounds differently"
            )
            self.note = max(self.note or (0, ""), (far[n].largest, note))
        finite = (each.largest for each in distances if math.isfinite(each.largest))
        self.relative_error = max([self.relative_error, *finite])
        return None

    def _other_runs(
        self, feed: dict[str, Array], optimised: Callable[[], Any], draws: int
    ) -> Iterator[Sequence[Array]]:
        if self.reference.is_comparable:
            yield arrays_of(optimised())
        for draw in range(draws):
            rounding = Rounding(draw, self.rtol, _SHARE_OF_THE_TOLERANCE)
            with suppress(CannotStep):
                yield arrays_of(self.reference.evaluate_anew(feed, rounding))


def arrays_of(result: Any) -> list[Array]:
    if isinstance(result, tvm.runtime.Tensor):
        return [result.numpy()]
    if isinstance(result, np.ndarray | tvm.runtime.ShapeTuple | int):
        return [np.asarray(result)]
    return [array for part in result for array in arrays_of(part)]


def _amount(relative: float) -> str:
    return f"{relative:.2g}" if math.isfinite(relative) else "its shape, infinities or NaNs"
