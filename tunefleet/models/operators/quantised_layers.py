"""The operators on bytes that onnxruntime's quantiser writes."""

from typing import Any

from tunefleet.models.graph import Tensor
from tunefleet.models.operators.layers import scaled
from tunefleet.models.operators.quantisation import (
    dequantize,
    integer_matmul,
    quantize,
    quantize_to_fit,
    requantize,
    single,
    unit_of,
)
from tunefleet.models.operators.registry import convert_as, converts
from tunefleet.models.operators.source import Source
from tunefleet.models.primitives import elementwise as op
from tunefleet.models.primitives import movement as move
from tunefleet.models.primitives.reductions import softmax


def _floats(source: Source, position: int) -> Tensor:
    """From bytes, a scale and a zero point."""
    zero = source.operand(position + 2)
    return dequantize(source[position], single(source[position + 1]), zero and single(zero))


def _bytes(source: Source, x: Tensor, position: int, like: int = 0) -> Tensor:
    zero = source.operand(position + 1)
    return quantize(x, single(source[position]), zero and single(zero), source[like].dtype)


@converts("com.microsoft.QLinearAdd com.microsoft.QLinearMul")
def _pairwise(source: Source) -> Tensor:
    combine = op.add if source.node.op_type == "QLinearAdd" else op.multiply
    return _bytes(source, combine(_floats(source, 0), _floats(source, 3)), 6)


@converts("com.microsoft.QLinearSigmoid")
@converts("com.microsoft.QLinearLeakyRelu", "alpha")
@converts("com.microsoft.QLinearGlobalAveragePool", "channels_last")
@converts(
    "com.microsoft.QLinearAveragePool",
    "auto_pad ceil_mode channels_last count_include_pad kernel_shape pads strides",
)
def _through_floats(source: Source) -> Tensor:
    settings: dict[str, Any] = dict(source.attributes)
    x, is_last = _floats(source, 0), settings.pop("channels_last", 0)
    x = move.transpose(x, [0, x.rank - 1, *range(1, x.rank - 1)]) if is_last else x
    result = _bytes(
        source, convert_as(source.node.op_type.removeprefix("QLinear"), source, x, **settings), 3
    )
    return move.transpose(result, [0, *range(2, x.rank), 1]) if is_last else result


@converts("com.microsoft.QLinearSoftmax", "axis opset")
def _softmax(source: Source) -> Tensor:
    axis = source.axis(-1)
    axes = [axis] if source.get("opset", 13) >= 13 else range(axis, source.x.rank)
    return _bytes(source, softmax(_floats(source, 0), axes), 3)


@converts("com.microsoft.QLinearConcat", "axis")
def _concat(source: Source) -> Tensor:
    parts = [_bytes(source, _floats(source, n), 0, n) for n in range(2, len(source.values), 3)]
    return move.concat(parts, source.get("axis"))


@converts("com.microsoft.QLinearWhere")
def _where(source: Source) -> Tensor:
    return _bytes(source, op.where(source.x, _floats(source, 1), _floats(source, 4)), 7, 1)


@converts("com.microsoft.QGemm", "alpha transA transB")
def _gemm(source: Source) -> Tensor:
    a, b = (
        move.swap(source[n]) if source.get(f"trans{k}") else source[n]
        for n, k in ((0, "A"), (3, "B"))
    )
    total = integer_matmul(a, b, source[2], source[5])
    total = op.add(total, bias) if (bias := source.operand(6)) else total
    unit = scaled(unit_of(source[1], source[4]), source.get("alpha", 1))
    if scale := source.operand(7):
        return requantize(total, unit, scale, source.operand(8))
    return op.multiply(op.cast(total, "float32"), unit)


@converts("com.microsoft.MatMulIntegerToFloat")
def _matmul_to_floats(source: Source) -> Tensor:
    total = integer_matmul(source.x, source[1], source.operand(4), source.operand(5))
    return _as_floats(total, source[2], source[3], source.operand(6))


@converts("com.microsoft.DynamicQuantizeMatMul")
def _dynamic_matmul(source: Source) -> Tensor:
    a, scale, zero = quantize_to_fit(source.x)
    total = integer_matmul(a, source[1], zero, source.operand(3))
    return _as_floats(total, scale, source[2], source.operand(4))


def _as_floats(total: Tensor, a_scale: Tensor, b_scale: Tensor, bias: Tensor | None) -> Tensor:
    unit = op.multiply(*(op.cast(single(scale), "float32") for scale in (a_scale, b_scale)))
    result = op.cast(op.multiply(op.cast(total, "float32"), unit), b_scale.dtype)
    return op.add(result, bias) if bias else result
