"""Fourier transforms, as products with tables of cosines and sines."""

import math

import numpy as np

from tunefleet.models import sizes
from tunefleet.models.formulas import term
from tunefleet.models.graph import Tensor, Unsupported
from tunefleet.models.operators.registry import converts
from tunefleet.models.operators.source import Source
from tunefleet.models.primitives import actions
from tunefleet.models.primitives import elementwise as op
from tunefleet.models.primitives import movement as move
from tunefleet.models.primitives.reductions import matmul
from tunefleet.models.sizes import Dim


@converts("DFT", "axis inverse onesided")
def _transform(source: Source) -> Tensor:
    x, is_inverse, is_half = source.x, bool(source.get("inverse")), bool(source.get("onesided"))
    axis = (
        (source.integers(2) or [-2])[0] if source.opset >= 20 else source.get("axis", 1)
    ) % x.rank
    x = move.swap(x, axis, -2)
    whole = 2 * (x.shape[-2] - 1) if is_inverse and is_half else x.shape[-2]
    length = actions.as_length(given[0]) if (given := source.sizes(1)) else whole
    return move.swap(_fourier(x, length, is_inverse, is_half), axis, -2)


@converts("STFT", "onesided")
def _short_time_transform(source: Source) -> Tensor:
    x, window = source.x if source.x.rank == 3 else move.unsqueeze(source.x, [2]), source.operand(2)
    (step,), given = actions.elements_of(source[1]), source.sizes(3)
    length = window.shape[0] if window else actions.as_length(given[0]) if given else x.shape[1]
    actions.require_at_most(1, step)
    actions.require_at_most(length, x.shape[1])
    count = sizes.maximum((x.shape[1] - length) // step + 1, 0)
    frames = move.viewed(
        "frames",
        x,
        [x.shape[0], count, length, x.shape[2]],
        lambda i: [i[0], i[1] * term(step) + i[2], i[3]],
    )
    frames = op.multiply(frames, move.unsqueeze(window, [1])) if window else frames
    return _fourier(frames, length, False, bool(source.get("onesided", 1)))


@converts("MelWeightMatrix", "output_datatype")
def _mel_weights(source: Source) -> Tensor:
    """onnxruntime works it out once its operands are constants, so it only asks for those."""
    for position in range(len(source.values)):
        source.stored(position)
    raise Unsupported("onnxruntime cannot compute it")


def _fourier(x: Tensor, length: Dim, is_inverse: bool, is_half: bool) -> Tensor:
    """The last axis has the real part, and perhaps the imaginary. A real signal needs half."""
    half, is_to_real = length // 2 + 1, is_inverse and is_half
    read = sizes.minimum(x.shape[-2], half if is_to_real else length)
    count, parts = half if is_half and not is_inverse else length, sizes.low(x.shape[-1])
    terms = move.along(move.positions(read), 0, 2)
    turns = op.each(
        "turns",
        lambda j, k, n: j * k % n,
        terms,
        move.positions(count),
        move.from_sizes(sizes.maximum(length, 1)),
        fold=lambda j, k, n: np.mod(j * k, n),
    )
    total = move.from_sizes(length, "float64")
    angles = op.multiply(
        op.cast(turns, "float64"), op.divide(math.tau if is_inverse else -math.tau, total)
    )
    cosines, sines = (op.function(name, angles) for name in ("cos", "sin"))
    rows = [[cosines, sines], [op.multiply(sines, -1), cosines]][:parts]
    table = move.stack([move.stack(row[: 1 if is_to_real else 2], 2) for row in rows], 1)
    if is_to_real:
        # All but the first and the middle term stand for their mirror images too.
        is_alone = op.compare(
            "eq", op.multiply(terms, op.subtract(op.multiply(terms, 2), move.from_sizes(length))), 0
        )
        table = op.where(move.along(is_alone, 0, 4), table, op.multiply(table, 2))
    table = op.cast(op.divide(table, total) if is_inverse else table, x.dtype)
    flat = move.reshape(move.cut(x, -2, 0, read), [sizes.count(x.shape[:-2]), read * parts])
    product = matmul(flat, move.reshape(table, [read * parts, count * table.shape[3]]))
    return move.reshape(product, [*x.shape[:-2], count, table.shape[3]])
