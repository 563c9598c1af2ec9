"""Maxima and minima that keep a NaN, as ONNX's reference does.

TIR's `max` gives its second operand on a CPU if either is NaN, and the other one on a GPU. As a
reduction it also starts from the least finite number, so it never gives minus infinity.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from tunefleet.core import dtypes

Term = Callable[[Any], Any]
Lookup = Callable[[Any], Any]

_INFINITE, _ORDINARY, _NAN = 0, 1, 2


def like(x: Any, number: float) -> Any:
    return tirx.const(number, str(x.ty.dtype))


def is_number(x: Any) -> Any:
    """TVM simplifies `x == x` to true, and the search takes `isnan` for a costly call."""
    return x <= like(x, math.inf)


@dataclass(frozen=True)
class Extreme:
    is_max: bool

    def bounded(self, x: Any, limit: Any) -> Any:
        """Against a limit that is no NaN. On x86 this is one instruction."""
        if not _is_float(x):
            return self._plain(x, limit)
        return tirx.Select(x < limit if self.is_max else x > limit, limit, x)

    def of(self, values: Sequence[Any]) -> Any:
        """Each value is written out a few times, however many there are."""
        extreme = functools.reduce(self._plain, values)
        if not _is_float(extreme):
            return extreme
        return tirx.Select(tirx.all(*map(is_number, values)), extreme, like(extreme, math.nan))

    def reduced(self, reduce: Callable[[str, Term], Lookup]) -> Lookup:
        """From two plain reductions, since stock TVM can split no others among lanes or threads.

        `reduce(name, term)` reduces `term` of each element, and gives a function that looks the
        results up. The name is "min", or else "max" or "kind", which both ask for a maximum.
        """
        extremes = reduce("max" if self.is_max else "min", lambda x: x)
        kinds = reduce("kind", self._kind)

        def at(index: Any) -> Any:
            extreme, kind = extremes(index), kinds(index)
            number = tirx.Select(kind < like(kind, _ORDINARY), self._start(kind), extreme)
            return tirx.Select(kind > like(kind, _ORDINARY), like(kind, math.nan), number)

        return at

    def _kind(self, x: Any) -> Any:
        passes_start = x > self._start(x) if self.is_max else x < self._start(x)
        number = tirx.Select(passes_start, like(x, _ORDINARY), like(x, _INFINITE))
        return tirx.Select(is_number(x), number, like(x, _NAN))

    def _start(self, x: Any) -> Any:
        return like(x, -math.inf if self.is_max else math.inf)

    def _plain(self, a: Any, b: Any) -> Any:
        return tirx.max(a, b) if self.is_max else tirx.min(a, b)


MAX, MIN = Extreme(is_max=True), Extreme(is_max=False)


def clipped(x: Any, low: float, high: float) -> Any:
    return MIN.bounded(MAX.bounded(x, like(x, low)), like(x, high))


def _is_float(x: Any) -> bool:
    return str(x.ty.dtype) in dtypes.FLOATS
