"""Lays out weights so that AVX2's product of bytes, which saturates, is exact for them.

The instruction adds two products in 16 bits. That is safe for any input unless the two weights add
up to more than 128 either way, as about one pair in a hundred does. Such a pair gives up its
second weight, and a vector of those leftovers takes a further step.
"""

from typing import NamedTuple

import numpy as np

from tunefleet.core.dtypes import IN_A_WORD
from tunefleet.core.tensors import Array

LANES, VECTORS = 8, 2
STRIP, QUAD = LANES * VECTORS, IN_A_WORD["int8"]
_SAFE_SUM = 128
_MOST_LEFTOVERS = 0.5
"""For each ordinary vector."""


class SafeWeights(NamedTuple):
    words: Array
    """By strip of columns, four steps of the sum, and column."""
    leftovers: Array
    """Vectors of words, each with the second weights of two pairs as int16."""
    depths: Array
    """For each of those, where in the sum its four steps start."""
    starts: Array
    """For each vector of columns, its first leftover. One more ends the last one's."""


def safe_weights(weights: Array) -> SafeWeights:
    """Their last axis is the columns. The others hold a multiple of four elements."""
    matrix = weights.reshape(-1, weights.shape[-1])
    matrix = np.pad(matrix, [(0, 0), (0, -matrix.shape[1] % STRIP)])
    quads = matrix.reshape(-1, QUAD, matrix.shape[1] // LANES, LANES).transpose(2, 0, 3, 1).copy()
    is_unsafe = np.abs(quads[..., ::2].astype("int16") + quads[..., 1::2]) > _SAFE_SUM
    moved = np.where(is_unsafe, quads[..., 1::2], 0).astype("<i2")
    quads[..., 1::2][is_unsafe] = 0
    kept, left = (x.view("<i4")[..., 0] for x in (quads, moved))
    has_leftover = left.any(-1)
    words = kept.reshape(-1, VECTORS, *kept.shape[1:]).transpose(0, 2, 1, 3)
    return SafeWeights(
        words.reshape(*words.shape[:2], STRIP).copy(),
        _with_room(left[has_leftover]),
        _with_room((np.nonzero(has_leftover)[1] * QUAD).astype("int32")),
        np.cumsum([0, *has_leftover.sum(1)], dtype="int32"),
    )


def has_few_leftovers(weights: Array) -> bool:
    """With more, as evenly spread weights have, multiplying in int16 is faster."""
    safe = safe_weights(weights)
    return bool(safe.starts[-1] * LANES <= _MOST_LEFTOVERS * safe.words.size)


def _with_room(rows: Array) -> Array:
    """A power of two, so that most layers of one shape can share a kernel."""
    count = 2 ** len(rows).bit_length()
    return np.pad(rows, [(0, max(count, LANES) - len(rows))] + [(0, 0)] * (rows.ndim - 1))
