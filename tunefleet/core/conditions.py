"""What a task's trials run on, and how close their results must be."""

import math
from typing import Any

from pydantic import BaseModel

from tunefleet.core import dtypes
from tunefleet.core.signatures import Signature

_LOOSEST_RTOL = 0.25
_MARGIN_OVER_DEFAULT = 3


class Conditions(BaseModel, frozen=True):
    """What a task's trials run on. Results under other conditions are not comparable.

    Arguments go by position, because equal workloads may name them differently.
    """

    inputs_blob: str | None = None
    sample_names: dict[int, str] = {}
    ranges: dict[int, tuple[float, float]] = {}
    constants: tuple[int, ...] = ()
    flush_cache: bool = False
    cold_constants: bool = False
    """The constants are flushed from the caches before each run, as a large model's would be."""
    generator: str | None = None
    reference: str | None = None
    """The names under which the plugins supply these two."""
    params: dict[str, Any] = {}
    """The operator's, for that reference."""
    rival_of: int | None = None
    """The workload that defines the right result, if this is another implementation of it."""

    @property
    def has_outside_reference(self) -> bool:
        return self.reference is not None or self.rival_of is not None

    def drawn_integers(self, signature: Signature) -> list[int]:
        """The integer inputs that are no plain indices, and whose values the user left to us."""
        return [
            position
            for position, argument in enumerate(signature.arguments)
            if argument.role != "output" and argument.dtype in dtypes.INTEGERS
            if argument.index_limit is None and self.generator is None
            if position not in self.ranges and position not in self.sample_names
        ]


class Tolerance(BaseModel, frozen=True):
    rtol: float
    atol: float = 0.0

    def accepts(self, relative_error: float | None, absolute_error: float | None) -> bool:
        if relative_error is None or absolute_error is None:
            return False
        return relative_error <= self.rtol or absolute_error <= self.atol


def default_rtol(signature: Signature, default_error: float = 0) -> float:
    """By type, widened for long sums and for functions that round worse than that as submitted."""
    outputs = [argument for argument in signature.arguments if argument.role != "input"]
    formats = [dtypes.FLOATS[output.dtype] for output in outputs if output.dtype in dtypes.FLOATS]
    formats += [dtypes.FloatFormat(0, output.tolerance) for output in outputs if output.tolerance]
    if not formats:
        return 0.0
    terms = signature.flop_count / sum(output.size for output in outputs)
    # A 16-bit result may have been summed in float32; if not, the default's own error shows it.
    epsilon = min(max(form.epsilon for form in formats), dtypes.FLOATS["float32"].epsilon)
    candidates = (
        *(form.tolerance for form in formats),
        2 * epsilon * math.sqrt(terms),
        _MARGIN_OVER_DEFAULT * default_error,
    )
    return min(max(candidates), _LOOSEST_RTOL)
