"""Conversions of elementwise operators and reductions, where TVM's are wrong or hinder fusion."""

import functools
import math
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
from tvm import relax
from tvm.relax import op

from tunefleet.core import dtypes
from tunefleet.models.operators.source import Conversion, Source, Unsupported, dtype_of


def pairwise(operator: Callable[[Any, Any], Any]) -> Conversion:
    """TVM broadcasts, stacks and reduces."""
    return lambda source: functools.reduce(operator, source.inputs)


def clip(source: Source) -> Any:
    """A limit that is left out is the furthest finite number, and one that is NaN is no limit."""
    value = source.x
    for position, name, limit, unlimited in (
        (1, "min", op.maximum, -math.inf),
        (2, "max", op.minimum, math.inf),
    ):
        bound, stored = source.operand(position), source.stored(position)
        if bound is None and source.is_float:
            bound = source.setting(name, getattr(ml_dtypes.finfo(source.dtype), name))
        elif bound is None or (stored is not None and np.isnan(stored).any()):
            continue
        elif stored is None and source.is_float:
            bound = op.where(op.isnan(bound), source.number(unlimited), bound)
        value = limit(value, bound)
    return value


def leaky_relu(source: Source) -> Any:
    """TVM would simplify the product with a slope of 0 away, and a NaN with it."""
    if source.attributes.get("alpha") != 0:
        return source.by_tvm()
    x, zero = source.x, source.number(0)
    return op.where(op.greater(x, zero), x, op.multiply(x, zero))


def hyperbolic(combine: Callable[[Any, Any], Any]) -> Conversion:
    """TVM cannot compile `sinh` or `cosh`. In float64, the sum neither overflows nor cancels."""

    def convert(source: Source) -> Any:
        x = source.builder.normalize(op.astype(source.x, "float64"))
        total = combine(op.exp(x), op.exp(op.negative(x)))
        return op.astype(op.multiply(total, relax.const(0.5, "float64")), source.dtype)

    return convert


def power(source: Source) -> Any:
    """The exponent may have another type than the base, and TVM has no power of integers."""
    dtype = source.dtype if source.is_float else "float64"
    exponent = source.stored(1)
    base, raised = (_as(x, dtype) for x in source.inputs)
    result = op.power(base, raised if exponent is None else relax.const(exponent, dtype))
    return result if source.is_float else op.astype(result, source.dtype)


def bit_shift(source: Source) -> Any:
    """A processor shifts by the remainder of a distance that is the type's width or more."""
    width = source.number(8 * dtypes.item_size(source.dtype))
    return op.where(op.less(source.inputs[1], width), source.by_tvm(), source.number(0))


def is_inf(source: Source) -> Any:
    signs = [source.attributes.get(f"detect_{name}", 1) for name in ("positive", "negative")]
    if all(signs):
        return source.by_tvm()
    # Nothing equals NaN.
    wanted = math.inf if signs[0] else -math.inf if signs[1] else math.nan
    return op.equal(source.x, source.number(wanted))


def sign(source: Source) -> Any:
    signs = source.by_tvm()
    return op.where(op.isnan(source.x), source.x, signs) if source.is_float else signs


def thresholded_relu(source: Source) -> Any:
    """TVM multiplies by 0, which leaves a NaN, and makes one of an infinity."""
    return op.where(op.greater(source.x, source.setting("alpha", 1)), source.x, source.number(0))


def shrink(source: Source) -> Any:
    """Its attributes are floats, whatever the input is."""
    if source.is_float:
        return source.by_tvm()
    return op.astype(source.by_tvm(op.astype(source.x, "float64")), source.dtype)


def reduction(when_empty: Callable[[Any], Any] = lambda x: x) -> Conversion:
    """With no axes to reduce, the steps before and after the reduction still apply."""

    def convert(source: Source) -> Any:
        return when_empty(source.x) if _reduced_axes(source) == [] else source.by_tvm()

    return convert


def log_sum_exp(source: Source) -> Any:
    """An infinite peak must not be taken from itself."""
    if (axes := _reduced_axes(source)) == []:
        return source.x
    if not source.is_float:
        raise Unsupported(f"its input holds {source.dtype}; cast that to float first")
    x, largest = source.x, float(ml_dtypes.finfo(source.dtype).max)
    peak = source.builder.normalize(op.clip(op.max(x, axes, True), -largest, largest))
    result = op.add(op.log(op.sum(op.exp(op.subtract(x, peak)), axes, True)), peak)
    return result if source.attributes.get("keepdims", 1) else op.squeeze(result, axes)


def _reduced_axes(source: Source) -> list[int]:
    stored = source.stored(1)
    axes = list(source.attributes.get("axes", ()) if stored is None else stored.tolist())
    if axes or source.attributes.get("noop_with_empty_axes"):
        return axes
    return list(range(source.x.ty.ndim))


def dynamic_quantize(source: Source) -> Any:
    """TVM divides by a scale of 0 if the input is all zeros."""
    x, zero, emit = source.x, source.number(0), source.builder.normalize
    least = emit(op.minimum(op.min(x), zero))
    span = emit(op.subtract(op.maximum(op.max(x), zero), least))
    step = op.divide(span, source.number(255))
    scale = emit(op.where(op.equal(span, zero), source.number(1), step))
    offset = op.round(op.clip(op.negative(op.divide(least, scale)), 0, 255))
    offset = emit(op.astype(offset, "uint8"))
    return relax.Tuple([op.quantize(x, scale, offset, 0, "uint8"), scale, offset])


def _as(value: Any, dtype: str) -> Any:
    return value if dtype_of(value) == dtype else op.astype(value, dtype)
