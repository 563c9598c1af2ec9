"""Compares a kernel's results with the reference."""

import math
from collections.abc import Sequence

import numpy as np

from tunefleet.core.signatures import Argument
from tunefleet.core.tensors import Array, is_inexact
from tunefleet_workers.measure.messages import Verdict

_CHUNK = 1 << 16


def compare(argument: Argument, actual: Array, expected: Array) -> Verdict:
    """Each element's error counts against its own size plus the tensor's typical size.

    Its own size alone would fail any sum that cancels; the largest alone would hide the small.
    """
    actual, expected = actual.reshape(-1), expected.reshape(-1)
    if not is_inexact(argument):
        wrong = actual != expected
        if wrong.any():
            return _mismatch(
                argument, actual, expected, wrong, "differ, and integers must be exact"
            )
        return Verdict(0, 0, "")

    typical = _root_mean_square(expected) or 1.0
    relative, absolute, worst = 0.0, 0.0, 0
    for start in range(0, actual.size, _CHUNK):
        ours = _wide(actual[start : start + _CHUNK])
        theirs = _wide(expected[start : start + _CHUNK])
        with np.errstate(invalid="ignore"):
            errors = np.abs(ours - theirs)
        if not np.isfinite(errors).all():
            agree = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
            errors[agree], theirs[agree] = 0, 0
            if not np.isfinite(errors).all():
                wrong = np.isfinite(actual) != np.isfinite(expected)
                wrong[start : start + _CHUNK] |= ~np.isfinite(errors)
                return _mismatch(argument, actual, expected, wrong, "are unwritten or not finite")
        absolute = max(absolute, float(errors.max()))
        errors /= np.abs(theirs) + typical
        if (largest := float(errors.max())) > relative:
            relative, worst = largest, start + int(errors.argmax())
    return Verdict(relative, absolute, _element(argument, actual, expected, worst))


def worst_of(verdicts: Sequence[Verdict]) -> Verdict:
    for verdict in verdicts:
        if verdict.relative_error is None:
            return verdict
    worst = max(verdicts, key=lambda verdict: verdict.relative_error or 0)
    absolute = max(verdict.absolute_error or 0 for verdict in verdicts)
    return Verdict(worst.relative_error, absolute, worst.detail)


def _wide(values: Array) -> Array:
    return values.astype(np.complex128 if values.dtype.kind == "c" else np.float64)


def _root_mean_square(values: Array) -> float:
    sample = _wide(values[:: max(1, values.size // _CHUNK) | 1])
    finite = np.abs(sample[np.isfinite(sample)])
    return math.sqrt(float(np.mean(finite * finite))) if finite.size else 0.0


def _mismatch(
    argument: Argument, actual: Array, expected: Array, wrong: Array, how: str
) -> Verdict:
    example = _element(argument, actual, expected, int(wrong.argmax()))
    count = f"{int(wrong.sum())} of the {actual.size} elements of {argument.name}"
    return Verdict(None, None, f"{count} {how}: {example}")


def _element(argument: Argument, actual: Array, expected: Array, position: int) -> str:
    index = ", ".join(str(int(i)) for i in np.unravel_index(position, argument.shape or (1,)))
    ours, theirs = (_wide(each[position : position + 1]).item() for each in (actual, expected))
    return f"{argument.name}[{index}] is {ours:.9g} where the reference has {theirs:.9g}"
