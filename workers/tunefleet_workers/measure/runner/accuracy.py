"""Compares a kernel's results with the reference."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from tunefleet.core.signatures import Argument
from tunefleet.core.tensors import Array, is_inexact
from tunefleet_workers.measure.messages import Verdict

_CHUNK, _SLAB = 1 << 16, 1 << 20

Mapper = Callable[[Callable[[int], Any], range], Iterable[Any]]
"""`map`, or that of a pool of threads."""


def compare(argument: Argument, actual: Array, expected: Array, each: Mapper = map) -> Verdict:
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

    def errors_from(start: int) -> tuple[float, float, int] | Array:
        """The largest of both kinds and where the first is, or which elements cannot be right."""
        ours, theirs = (_wide(side[start : start + _CHUNK]) for side in (actual, expected))
        with np.errstate(invalid="ignore"):
            errors = np.abs(ours - theirs)
        if not np.isfinite(errors).all():
            agree = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
            errors[agree], theirs[agree] = 0, 0
            if not (is_finite := np.isfinite(errors)).all():
                return np.asarray(~is_finite)
        largest = float(errors.max())
        errors /= np.abs(theirs) + typical
        return float(errors.max()), largest, start + int(errors.argmax())

    relative, absolute, worst, starts = 0.0, 0.0, 0, range(0, actual.size, _CHUNK)
    for start, found in zip(starts, each(errors_from, starts), strict=True):
        if not isinstance(found, tuple):
            wrong = np.isfinite(actual) != np.isfinite(expected)
            wrong[start : start + _CHUNK] |= found
            return _mismatch(argument, actual, expected, wrong, "are unwritten or not finite")
        absolute = max(absolute, found[1])
        if found[0] > relative:
            relative, _, worst = found
    return Verdict(relative, absolute, _element(argument, actual, expected, worst))


def differ(left: Array, right: Array, each: Mapper = map) -> bool:
    """By their bits, so that a NaN equals itself."""
    ours, theirs = (side.reshape(-1).view(f"u{left.itemsize}") for side in (left, right))

    def differ_from(start: int) -> bool:
        return not np.array_equal(ours[start : start + _SLAB], theirs[start : start + _SLAB])

    return any([*each(differ_from, range(0, ours.size, _SLAB))])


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
