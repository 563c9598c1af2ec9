"""Whether a result's differences from the reference are more than rounding can explain."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass

import numpy as np

from tunefleet.core.tensors import Array
from tunefleet_workers.measure.model_check.rounding import tolerance_for

_SPREAD_MARGIN = 2
_JUMP = 16
"""Times the tolerance."""


@dataclass(frozen=True)
class Distance:
    """From a reference, over the reference's largest value."""

    largest: float = 0.0
    typical: float = 0.0
    """The root of the mean square."""


def unexplained(
    ours: Array, exact: Array, disturbed: Iterable[Array], rtol: float | None, atol: float
) -> str | None:
    """Element by element, so that large values hide nothing in small ones.

    An element passes if it is within the tolerance of the reference, or no farther from it than
    that same element is in one of the `disturbed` references. Only as many are taken as needed.
    """
    if ours.shape != exact.shape:
        return f"its shape is {ours.shape}, and not {exact.shape}"
    shape, ours, exact = exact.shape, ours.reshape(-1), exact.reshape(-1)
    tolerance = tolerance_for(exact.dtype, rtol)
    with np.errstate(all="ignore"):
        is_close = ours == exact
        if tolerance or atol:
            is_close |= np.isfinite(exact) & (_gap(ours, exact) <= tolerance * np.abs(exact) + atol)
    odd = np.flatnonzero(~is_close)
    odd = odd[_gap(ours[odd], exact[odd]) > 0]
    draws = (other.reshape(-1) for other in disturbed if other.shape == shape)
    while odd.size and (other := next(draws, None)) is not None:
        gap, reach = _gap(ours[odd], exact[odd]), _gap(other[odd], exact[odd])
        if tolerance:
            # Past a threshold, as in quantising, the disturbance may leave it just short of ours.
            has_jumped = reach > _JUMP * tolerance * np.abs(exact[odd])
            reach = np.where(has_jumped, reach * (1 + 1 / _JUMP), reach)
        is_explained = np.where(np.isinf(gap), _gap(ours[odd], other[odd]) == 0, gap <= reach)
        odd = odd[~is_explained]
    if not odd.size:
        return None
    worst = odd[np.argmax(_gap(ours[odd], exact[odd]))]
    index = [int(n) for n in np.unravel_index(worst, shape)]
    return (
        f"{odd.size:,} of {exact.size:,} values differ by more than rounding explains, such as "
        f"the one at {index}: {ours[worst]!s}, and not {exact[worst]!s}"
    )


def distance(ours: Array, exact: Array) -> Distance:
    """It is infinite if their shapes differ, or their infinities or NaNs."""
    if ours.shape != exact.shape:
        return Distance(math.inf, math.inf)
    if not exact.size:
        return Distance()
    sizes = np.abs(exact[np.isfinite(exact)].astype(np.float64))
    gaps = _gap(ours, exact).astype(np.float64) / (float(sizes.max(initial=0)) or 1)
    return Distance(float(gaps.max()), float(np.sqrt(np.mean(np.square(gaps)))))


def is_within_tolerance(ours: Array, exact: Array, rtol: float | None, atol: float) -> bool:
    if distance(ours, exact).largest <= tolerance_for(exact.dtype, rtol):
        return True
    is_float = exact.dtype.kind == "f"
    return is_float and ours.shape == exact.shape and bool(_gap(ours, exact).max() <= atol)


def spread_that_covers(
    wanted: dict[int, Distance], exact: Sequence[Array], others: Iterator[Sequence[Array]]
) -> dict[int, Distance]:
    """By output, how far other runs of the reference lie from it. It stops once that is enough."""
    spread = dict.fromkeys(wanted, Distance())
    while not all(covers(spread[n], wanted[n]) for n in wanted) and (other := next(others, None)):
        for n, so_far in spread.items():
            found = distance(other[n], exact[n])
            # A run that has lost its numbers says nothing of one that has not.
            if math.isinf(found.largest) == math.isinf(wanted[n].largest):
                spread[n] = Distance(*map(max, astuple(found), astuple(so_far)))
    return spread


def covers(spread: Distance, ours: Distance) -> bool:
    return all(a <= _SPREAD_MARGIN * b for a, b in zip(astuple(ours), astuple(spread), strict=True))


def _gap(a: Array, b: Array) -> Array:
    """0 between two NaNs, and infinite between a NaN and anything else."""
    if b.dtype.kind != "f":
        # Without a cast, which would lose the last bits of a large one.
        a, b = (x.astype(np.uint8) if x.dtype == bool else x for x in (a, b))
        apart = np.asarray(np.maximum(a, b) - np.minimum(a, b))
        return apart.view(f"u{apart.itemsize}")
    with np.errstate(all="ignore"):
        gap = np.asarray(np.abs(np.subtract(a, b, dtype=np.promote_types(b.dtype, np.float32))))
    if (is_odd := np.isnan(gap)).any():
        is_same = (a == b) | (np.isnan(a) & np.isnan(b))
        gap = np.where(is_odd, np.where(is_same, 0, np.inf), gap)
    return gap
