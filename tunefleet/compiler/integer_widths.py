"""How many bits of each integer input a function can take without going wrong by itself."""

from bisect import bisect_left

import numpy as np

from tunefleet.compiler.intervals import Interval, Unbounded, hazards
from tunefleet.compiler.ir import load_module
from tunefleet.core import dtypes, tensors
from tunefleet.core.signatures import Argument
from tunefleet.protocol.steps import IntegersRequest

_USUAL_BITS = 7


def widest_inputs(request: IntegersRequest) -> list[int]:
    """For each argument. 0 for one that keeps its usual small values.

    What goes wrong on those already, such as a hash's overflow, is taken to be meant.
    """
    arguments, conditions = request.signature.arguments, request.conditions
    functions = [load_module(module_json)["main"] for module_json in request.modules_json]
    usual = {
        position: _usual_values(argument, conditions.ranges.get(position))
        for position, argument in enumerate(arguments)
        if argument.role != "output"
    }
    widths = {
        n: np.iinfo(arguments[n].dtype).bits for n in conditions.drawn_integers(request.signature)
    }
    try:
        meant = [hazards(function, usual) for function in functions]
    except Unbounded:
        return [0] * len(arguments)

    def is_safe(bits: dict[int, int]) -> bool:
        values = usual | {n: _filling(arguments[n], b) for n, b in bits.items() if b > _USUAL_BITS}
        return all(hazards(f, values) <= known for f, known in zip(functions, meant, strict=True))

    def widened(bits: dict[int, int], positions: list[int]) -> dict[int, int]:
        """With these raised together, as far as is safe."""
        levels = range(min(bits[n] for n in positions), 65)
        options = [bits | {n: min(level, widths[n]) for n in positions} for level in levels]
        return options[bisect_left(options, True, lo=1, key=lambda each: not is_safe(each)) - 1]

    chosen = dict.fromkeys(widths, _USUAL_BITS)
    # Together first, so that one factor of a product does not take all of the room.
    if free := [n for n in widths if is_safe(chosen | {n: _USUAL_BITS + 1})]:
        for positions in [free, *([n] for n in free)]:
            chosen = widened(chosen, positions)
    return [b if (b := chosen.get(n, 0)) > _USUAL_BITS else 0 for n in range(len(arguments))]


def _usual_values(argument: Argument, given: tuple[float, float] | None) -> Interval:
    low, high = given or tensors.default_range(argument, positive=False)
    if argument.dtype in dtypes.INTEGERS:
        return int(low), int(np.ceil(high)) - 1
    return float(low), float(high)


def _filling(argument: Argument, bits: int) -> Interval:
    if np.iinfo(argument.dtype).min < 0:
        return -(1 << bits - 1), (1 << bits - 1) - 1
    return 0, (1 << bits) - 1
