"""Quantisation, and the products and convolutions of quantised tensors."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from tvm import tirx

from tunefleet.compiler.extremes import like
from tunefleet.core import dtypes
from tunefleet.models import sizes
from tunefleet.models.formulas import Formula, Index, working_type
from tunefleet.models.graph import Computed, Quantised, Tensor, Unsupported, constant
from tunefleet.models.operators.layers import WINDOW, window_of, with_bias
from tunefleet.models.operators.registry import converts
from tunefleet.models.operators.source import Source, Value, dtype_named
from tunefleet.models.primitives import actions, windows
from tunefleet.models.primitives import elementwise as op
from tunefleet.models.primitives import movement as move
from tunefleet.models.primitives.reductions import matmul, reduce, summed

_HALF_A_BYTE = 128
_LARGEST_SCALE = 1e30
_SHORT_INTEGERS = ("int8", "uint8", "int16", "uint16")


def quantize(x: Tensor, scale: Tensor, zero: Tensor | None, dtype: str = "uint8") -> Tensor:
    """The type is that of the zero point, if there is one."""
    if (was := x.quantised) and _undoes(was, scale, zero, zero.dtype if zero else dtype):
        return was.steps
    joined = x.producer
    if isinstance(joined, Computed) and _joins_bytes(joined) and not scale.rank:
        # Each part's own kernel can then store it as bytes.
        parts = [quantize(part, scale, zero, dtype) for part in joined.inputs]
        return move.concat(parts, joined.detail)
    return _rounded(op.divide(op.cast(x, "float32"), _as_data(scale, "float32")), zero, dtype)


def is_plain(quantised: Quantised) -> bool:
    """Whether it has one scale, known ahead, under which its bytes keep their order and differ."""
    scale = quantised.scale.constant
    return (
        scale is not None and scale.size == 1 and 1 / _LARGEST_SCALE < scale.item() < _LARGEST_SCALE
    )


def _undoes(was: Quantised, scale: Tensor, zero: Tensor | None, dtype: str) -> bool:
    def number(x: Tensor | None) -> object:
        if x is None:
            return 0
        return x.constant.item() if x.constant is not None and x.constant.size == 1 else x

    is_same = (number(was.scale), number(was.zero)) == (number(scale), number(zero))
    return is_same and is_plain(was) and was.steps.dtype == dtype


def _joins_bytes(node: Computed) -> bool:
    return node.name == "concat" and all(part.quantised for part in node.inputs)


def _as_data(x: Tensor, dtype: str) -> Tensor:
    """Each layer has a scale and a zero point of its own."""
    x = op.cast(x, dtype)
    return x if x.constant is None else replace(x, is_data=True)


def _rounded(steps: Tensor, zero: Tensor | None, dtype: str = "uint8") -> Tensor:
    dtype = zero.dtype if zero else dtype
    if dtype not in _SHORT_INTEGERS:
        raise Unsupported(f"it gives {dtype}; quantise to integers of 8 or 16 bits")
    limits = np.iinfo(dtype)

    def formula(value: Any, offset: Any) -> Any:
        least, greatest = (like(offset, end) - offset for end in (limits.min, limits.max))
        # Ties go to even, as they do with `nearbyint`, which TVM does not vectorise.
        # Plain extremes write their operand only once, and a NaN has no byte to keep.
        within = tirx.min(tirx.max(tirx.round(value), least), greatest)
        return (within + offset).astype("int32").astype(dtype)

    offset = _as_data(zero or constant(0, dtype), "float32")
    return op.each("quantize", formula, steps, offset, dtype=dtype)


def dequantize(x: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    dtype = working_type(scale.dtype)
    if x.dtype not in _SHORT_INTEGERS or x.constant is not None:
        steps = _centred(x, zero) if "int" in x.dtype else x
        return op.multiply(op.cast(steps, dtype), _as_data(scale, dtype))
    is_fresh = x.producer is not None and x.producer.name == "quantize"

    def formula(value: Any, unit: Any, *offset: Any) -> Any:
        # In the kernel that rounds it, it need never become an integer.
        whole = value.value.value if is_fresh and isinstance(value, tirx.Cast) else value
        whole = whole.astype(dtype)
        return (op.difference(whole, *offset) if offset else whole) * unit

    offset = [] if zero is None or is_zero(zero) else [_as_data(zero, dtype)]
    return op.each("dequantize", formula, x, _as_data(scale, dtype), *offset)


def _centred(x: Tensor, zero: Tensor | None) -> Tensor:
    wide = op.cast(x, "int32")
    return wide if zero is None or is_zero(zero) else op.subtract(wide, _as_data(zero, "int32"))


def is_zero(x: Tensor) -> bool:
    return x.constant is not None and not x.constant.any()


def single(x: Tensor) -> Tensor:
    """Without axes, if it has one element."""
    return move.reshape(x, ()) if sizes.count(x.shape) == 1 else x


def _parameters(source: Source) -> tuple[Tensor, Tensor | None]:
    """The scale and the zero point, shaped to broadcast over the first operand."""
    x, axis, block = source.x, source.axis(1), source.get("block_size", 0)

    def spread(given: Tensor) -> Tensor:
        if sizes.count(given.shape) == 1:
            return single(given)
        if not block:
            return move.along(given, axis, x.rank)
        actions.require_equal(given.shape[axis], sizes.ceil_div(x.shape[axis], block))
        wide = given if given.dtype in dtypes.SUPPORTED else op.cast(given, "float32")
        shape = move.replaced(given.shape, axis, x.shape[axis])
        return move.viewed(
            "blocks", wide, shape, lambda i: move.replaced(i, axis, i[axis] // block)
        )

    zero = source.operand(2)
    return spread(source[1]), zero and spread(zero)


def _output_type(source: Source, default: str) -> str:
    return dtype_named(source.get("output_dtype")) if source.get("output_dtype") else default


# Saturation concerns only 8-bit floats, which are refused.
@converts(
    "QuantizeLinear com.microsoft.QuantizeLinear",
    "axis block_size output_dtype saturate",
    precision=(0, onnx.TensorProto.FLOAT),
)
def _quantize(source: Source) -> Tensor:
    return quantize(source.x, *_parameters(source), _output_type(source, "uint8"))


@converts("DequantizeLinear com.microsoft.DequantizeLinear", "axis block_size output_dtype")
def _dequantize(source: Source) -> Tensor:
    result = dequantize(source.x, *_parameters(source))
    return op.cast(result, _output_type(source, source[1].dtype))


def note_bytes(result: Tensor, node: onnx.NodeProto, operands: Sequence[Value]) -> None:
    """Of a DequantizeLinear, even one that was folded, so that a product can read its bytes."""
    steps, scale, zero = (x if isinstance(x, Tensor) else None for x in (*operands, None)[:3])
    given = {each.name: each.i for each in node.attribute}
    if not (steps and scale) or steps.dtype not in ("int8", "uint8") or given.get("block_size"):
        return
    if result.dtype == scale.dtype == "float32":
        axis = None if sizes.count(scale.shape) == 1 else given.get("axis", 1) % steps.rank
        result.quantised = Quantised(steps, scale, zero, axis)


@converts("DynamicQuantizeLinear")
def _dynamic_quantize(source: Source) -> tuple[Tensor, Tensor, Tensor]:
    return quantize_to_fit(source.x)


def quantize_to_fit(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The bytes, the scale and the zero point. Plain extremes do, since a NaN has no byte."""

    def element(_: Index, taps: Index, values: Formula) -> Any:
        return values.at(taps)

    flat = x if x.rank else move.reshape(x, [1])
    least, greatest = (
        summed(name, (), x.dtype, flat.shape, element, flat, operator=name)
        for name in ("min", "max")
    )
    least = op.minimum(least, 0)
    span = op.subtract(op.maximum(greatest, 0), least)
    scale = op.where(op.compare("eq", span, 0), 1, op.divide(span, 255))
    zero = quantize(op.multiply(least, -1), scale, None)
    return quantize(x, scale, zero), scale, zero


def _as_bytes(x: Tensor, zero: Tensor | None, dtype: str) -> tuple[Tensor, Tensor]:
    """The same differences, from bytes of this type and a zero point in int32."""
    offset = single(op.cast(zero, "int32")) if zero else constant(0, "int32")
    if x.dtype == dtype:
        return x, offset
    shift = _HALF_A_BYTE if dtype == "uint8" else -_HALF_A_BYTE
    return op.cast(op.add(op.cast(x, "int16"), shift), dtype), op.add(offset, shift)


def _totals(x: Tensor, axes: Sequence[int]) -> Tensor:
    if x.constant is not None:
        return constant(x.constant.sum(tuple(axes), "int32", keepdims=True))
    return reduce("sum", op.cast(x, "int32"), axes)


def _less_product(total: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """In one node, which then has the shape of the total, and so joins its kernel."""
    if a.constant is not None and b.constant is not None:
        return op.subtract(total, op.multiply(a, b))
    return op.each("zero_point", lambda x, y, z: x - y * z, total, a, b)


def integer_matmul(a: Tensor, b: Tensor, a_zero: Tensor | None, b_zero: Tensor | None) -> Tensor:
    """Unsigned bytes times signed ones, as VNNI takes them, less what the zero points add."""
    if a.rank == 1:
        total = integer_matmul(move.unsqueeze(a, [0]), b, a_zero, b_zero)
        return move.squeeze(total, [-2 if b.rank > 1 else -1])
    if b.rank == 1:
        return move.squeeze(integer_matmul(a, move.unsqueeze(b, [1]), a_zero, b_zero), [-1])
    (a, a_zero), (b, b_zero) = _as_bytes(a, a_zero, "uint8"), _as_bytes(b, b_zero, "int8")
    a_zero, total = _by_row(a_zero), matmul(a, b, "int32")
    if not is_zero(a_zero):
        total = _less_product(total, a_zero, _totals(b, [-2]))
    if not is_zero(b_zero):
        rows = _less_product(_totals(a, [-1]), a_zero, move.from_sizes(a.shape[-1], "int32"))
        total = _less_product(total, b_zero, rows)
    return total


def _by_row(x: Tensor) -> Tensor:
    return move.unsqueeze(x, [1]) if x.rank == 1 else x


@converts("MatMulInteger")
def _integer_matmul(source: Source) -> Tensor:
    return integer_matmul(source.x, source[1], source.operand(2), source.operand(3))


def requantize(total: Tensor, unit: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    """`unit` is what 1 in the total stands for."""
    factor = op.divide(unit, op.cast(single(scale), "float32"))
    return _rounded(in_floats(total, factor), zero and single(zero))


def in_floats(total: Tensor, unit: Tensor) -> Tensor:
    return op.multiply(op.cast(total, "float32"), _as_data(unit, "float32"))


def unit_of(a_scale: Tensor, b_scale: Tensor) -> Tensor:
    return op.multiply(
        op.cast(_by_row(single(a_scale)), "float32"), op.cast(single(b_scale), "float32")
    )


@converts("QLinearMatMul")
def _quantized_matmul(source: Source) -> Tensor:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = source.inputs
    if a.dtype not in dtypes.INTEGERS or b.dtype not in dtypes.INTEGERS:
        raise Unsupported("it multiplies 8-bit floats; quantise to integers")
    return requantize(integer_matmul(a, b, a_zero, b_zero), unit_of(a_scale, b_scale), scale, zero)


def integer_convolution(
    source: Source, x: Tensor, weights: Tensor, x_zero: Tensor | None, w_zero: Tensor | None
) -> Tensor:
    window, groups = window_of(source, weights.shape[2:]), source.get("group", 1)
    x, x_zero = _as_bytes(x, x_zero, "uint8")
    weights, w_zero = _as_bytes(weights, w_zero, "int8")
    if not is_zero(w_zero):
        weights = _centred(weights, move.along(w_zero, 0, weights.rank))
        return windows.convolve(_centred(x, x_zero), weights, window, groups)
    if groups == 1 and (lacking := -sizes.low(weights.shape[1]) % dtypes.IN_A_WORD["int8"]):
        # Channels whose weights are 0 fill up the words that VNNI takes.
        more = move.replaced([(0, 0)] * x.rank, 1, (0, lacking))
        x, weights = move.pad(x, more), move.pad(weights, more)
    if is_zero(x_zero):
        return windows.convolve(x, weights, window, groups, "int32")
    # The padding stands for 0, so it holds the zero point.
    widths = [(0, 0), (0, 0), *zip(window.before, window.after, strict=True)]
    x, none = move.pad(x, widths, _as_data(x_zero, "uint8")), (0,) * len(window.size)
    total = windows.convolve(x, weights, replace(window, before=none, after=none), groups, "int32")
    sums = move.along(_totals(weights, range(1, weights.rank)), 1, x.rank)
    return _less_product(total, x_zero, sums)


@converts("ConvInteger", f"{WINDOW} group")
def _convolution_of_integers(source: Source) -> Tensor:
    return integer_convolution(source, source.x, source[1], source.operand(2), source.operand(3))


@converts("QLinearConv", f"{WINDOW} group")
def _quantized_convolution(source: Source) -> Tensor:
    total = integer_convolution(source, source.x, source[3], source[2], source[5])
    unit = single(move.along(unit_of(source[1], source[4]), 1, total.rank))
    return requantize(with_bias(total, source.operand(8)), unit, source[6], source[7])
