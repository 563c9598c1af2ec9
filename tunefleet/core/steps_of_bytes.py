"""How a float32 product becomes one of bytes, as both its kernel and its reference have it."""

import numpy as np
from pydantic import BaseModel

from tunefleet.core.tensors import Array

HIGHEST_BYTE, HIGHEST_WEIGHT = 255, 127
_ZEROS = (0, 8, 32, 128)
"""Only a few, so that layers of one shape can share a kernel."""
_MOST_EVENED = 4
"""A channel that was small in the samples may not be in use."""


class Steps(BaseModel, frozen=True, ser_json_bytes="base64", val_json_bytes="base64"):
    """An input becomes `round(x * factor) + zero`, kept within a byte."""

    stored_factors: bytes
    zero: int

    @classmethod
    def spanning(cls, least: Array, greatest: Array) -> "Steps":
        """For each channel's range. A small one gets finer steps, and its weights coarser ones."""
        sizes = np.maximum(np.maximum(-least, greatest), 0).astype("float64")
        evening = np.sqrt(np.maximum(sizes / (sizes.max() or 1), _MOST_EVENED**-2))
        below, above = (max(0, (ends / evening).max()) for ends in (-least, greatest))

        def step_for(zero: int) -> float:
            reach_below = below / zero if zero else np.inf if below else 0
            return float(max(reach_below, above / (HIGHEST_BYTE - zero)))

        zero = min(_ZEROS, key=step_for)
        factors = 1 / (evening * max(step_for(zero), np.finfo("float32").tiny ** 0.5))
        return cls(stored_factors=factors.astype("<f4").tobytes(), zero=zero)

    @property
    def factors(self) -> Array:
        """For each input channel."""
        return np.frombuffer(self.stored_factors, "<f4")

    def of_input(self, x: Array, channels: int) -> Array:
        """Without the zero point, and as floats."""
        steps = np.rint(x * _along(self.factors, channels, x.ndim))
        return np.asarray(np.clip(steps, -self.zero, HIGHEST_BYTE - self.zero))

    def of_weights(self, weights: Array, channels: int, outputs: int) -> tuple[Array, Array]:
        """Their steps as floats, and what one step of a sum stands for, by output."""
        scaled = weights / _along(self.factors, channels, weights.ndim)
        others = tuple(axis for axis in range(weights.ndim) if axis != outputs % weights.ndim)
        units = np.abs(scaled).max(others, keepdims=True) / np.float32(HIGHEST_WEIGHT)
        steps = np.rint(scaled / np.where(units > 0, units, 1))
        return np.clip(steps, -HIGHEST_WEIGHT, HIGHEST_WEIGHT), units


def _along(values: Array, axis: int, rank: int) -> Array:
    return values.reshape(-1, *[1] * (rank - 1 - axis % rank))
