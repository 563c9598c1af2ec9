"""Lays out weights for AVX2's product of bytes, whose sums have only 16 bits.

A word of four weights has two halves, and each keeps a sum of its own through a run of words.
"""

from typing import Generic, NamedTuple, TypeVar

import numpy as np

from tunefleet.core.dtypes import IN_A_WORD
from tunefleet.core.tensors import Array

LANES, VECTORS = 8, 2
STRIP, QUAD = LANES * VECTORS, IN_A_WORD["int8"]
RUN = LANES * QUAD
OFFSET = 128
"""Is added to each weight, since the instruction's larger operand must be unsigned."""
TOO_FAR = 2**16 - 1
_LARGEST_SUM = 2**15 - 1

Table = TypeVar("Table")


class RunWeights(NamedTuple, Generic[Table]):
    words: Table
    """By strip of columns, four steps of the sum, and column."""
    reaches: Table
    """For each run, the largest squared norm of a half's inputs at which its sum surely fits."""
    totals: Table
    """Of each column."""


def run_weights(weights: Array) -> RunWeights[Array]:
    """Their last axis is the columns."""
    matrix = weights.reshape(-1, weights.shape[-1])
    matrix = np.pad(matrix, [(0, -len(matrix) % RUN), (0, -matrix.shape[1] % STRIP)])
    unsigned = matrix.view("uint8") ^ np.uint8(OFFSET)
    quads = unsigned.reshape(-1, QUAD, matrix.shape[1] // STRIP, STRIP).transpose(2, 0, 3, 1)
    reaches = np.array([*map(_reach, matrix.reshape(-1, RUN // QUAD, 2, 2, matrix.shape[1]))])
    return RunWeights(quads.copy().view("<i4")[..., 0], reaches, matrix.sum(0, "int32"))


def _reach(run: Array) -> np.int32:
    """A sum of products is at most the product of the two norms."""
    squared_norm = int(np.square(run, dtype="int32").sum((0, 2)).max())
    return np.int32(min(_LARGEST_SUM**2 // max(squared_norm, 1), TOO_FAR - 1))
