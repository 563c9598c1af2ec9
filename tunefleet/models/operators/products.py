"""Matmuls and convolutions. Where both operands were bytes, they multiply those bytes."""

import math

from tunefleet.core.dtypes import LONGEST_SUM_OF_BYTES
from tunefleet.models.graph import Quantised, Tensor
from tunefleet.models.operators.layers import WINDOW, scaled, window_of, with_bias
from tunefleet.models.operators.quantisation import (
    in_floats,
    integer_convolution,
    integer_matmul,
    is_zero,
    single,
    unit_of,
)
from tunefleet.models.operators.registry import converts
from tunefleet.models.operators.source import Source
from tunefleet.models.primitives import elementwise as op
from tunefleet.models.primitives import movement as move
from tunefleet.models.primitives import windows
from tunefleet.models.primitives.reductions import matmul


@converts("MatMul")
def _matmul(source: Source) -> Tensor:
    return _product(source.x, source[1])


@converts("Gemm", "alpha beta transA transB")
def _gemm(source: Source) -> Tensor:
    """With a beta of 0 the third operand is not read, so its NaNs do not count."""
    a = move.swap(source.x) if source.get("transA") else source.x
    product = _product(a, source[1], bool(source.get("transB")))
    result, offset = scaled(product, source.get("alpha", 1)), source.operand(2)
    beta = source.get("beta", 1)
    return op.add(result, scaled(offset, beta)) if offset and beta else result


def _product(a: Tensor, b: Tensor, is_transposed: bool = False) -> Tensor:
    if b.rank != 2 or not (pair := _bytes_behind(a, b, 0 if is_transposed else 1)):
        return matmul(a, move.swap(b) if is_transposed else b)
    x, weights = pair
    steps = move.swap(weights.steps) if is_transposed else weights.steps
    total = integer_matmul(x.steps, steps, x.zero, weights.zero)
    return in_floats(total, unit_of(x.scale, weights.scale))


@converts("Conv", f"{WINDOW} group")
def _convolution(source: Source) -> Tensor:
    pair = _bytes_behind(source.x, source[1], 0)
    if pair and _is_symmetric(pair[1]):
        x, weights = pair
        total = integer_convolution(source, x.steps, weights.steps, x.zero, weights.zero)
        unit = single(move.along(unit_of(x.scale, weights.scale), 1, total.rank))
        result = in_floats(total, unit)
    else:
        window = window_of(source, source[1].shape[2:])
        result = windows.convolve(source.x, source[1], window, source.get("group", 1))
    return with_bias(result, source.operand(2))


def _bytes_behind(x: Tensor, weights: Tensor, outputs: int) -> tuple[Quantised, Quantised] | None:
    """If no scale changes along a sum. No sum runs along the weights' axis of `outputs`."""
    first, second = x.quantised, weights.quantised
    if not (first and second) or weights.constant is None or first.axis is not None:
        return None
    length = math.prod(n for axis, n in enumerate(weights.constant.shape) if axis != outputs)
    return (
        (first, second)
        if second.axis in (None, outputs) and 0 < length <= LONGEST_SUM_OF_BYTES
        else None
    )


def _is_symmetric(weights: Quantised) -> bool:
    """With any others, a convolution is faster in float32."""
    return weights.steps.dtype == "int8" and (weights.zero is None or is_zero(weights.zero))
