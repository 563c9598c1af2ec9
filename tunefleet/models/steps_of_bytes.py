"""How a float32 product becomes one of bytes, as both its kernel and its reference have it."""

import numpy as np

from tunefleet.core.model_plan import Steps
from tunefleet.core.tensors import Array

HIGHEST_BYTE, _HIGHEST_WEIGHT = 255, 127
_ZEROS = (0, 8, 32, 128)
"""Only a few, so that layers of one shape can share a kernel."""
_MOST_EVENED = 4
"""A channel that was small in the samples may not be so in use."""


def spanning(least: Array, greatest: Array) -> Steps:
    """For each channel's range. A small one gets finer steps, and its weights coarser ones."""
    sizes = np.maximum(np.maximum(-least, greatest), 0).astype("float64")
    evening = np.sqrt(np.maximum(sizes / (sizes.max() or 1), _MOST_EVENED**-2))
    below, above = (max(0, (ends / evening).max()) for ends in (-least, greatest))

    def step_for(zero: int) -> float:
        reach_below = below / zero if zero else np.inf if below else 0
        return float(max(reach_below, above / (HIGHEST_BYTE - zero)))

    zero = min(_ZEROS, key=step_for)
    factors = 1 / (evening * max(step_for(zero), np.finfo("float32").tiny ** 0.5))
    return Steps(factors=factors.astype("<f4").tobytes(), zero=zero)


def factors_of(steps: Steps, axis: int = -1, rank: int = 1) -> Array:
    """Shaped to broadcast along that axis."""
    return np.frombuffer(steps.factors, "<f4").reshape(-1, *[1] * (rank - 1 - axis % rank))


def of_input(steps: Steps, x: Array, channels: int) -> Array:
    """Without the zero point, and as floats."""
    nearest = np.rint(x * factors_of(steps, channels, x.ndim))
    return np.asarray(np.clip(nearest, -steps.zero, HIGHEST_BYTE - steps.zero))


def of_weights(steps: Steps, weights: Array, channels: int, outputs: int) -> tuple[Array, Array]:
    """Their steps as floats, and what one step of a sum stands for, by output."""
    scaled = weights / factors_of(steps, channels, weights.ndim)
    others = tuple(axis for axis in range(weights.ndim) if axis != outputs % weights.ndim)
    units = np.abs(scaled).max(others, keepdims=True) / np.float32(_HIGHEST_WEIGHT)
    nearest = np.rint(scaled / np.where(units > 0, units, 1))
    return np.clip(nearest, -_HIGHEST_WEIGHT, _HIGHEST_WEIGHT), units
