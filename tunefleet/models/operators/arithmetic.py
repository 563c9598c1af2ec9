"""Operators that work element by element."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import ml_dtypes
from tvm import tirx

from tunefleet.compiler.extremes import MAX, MIN, clipped, like
from tunefleet.core import dtypes
from tunefleet.models.formulas import working_type
from tunefleet.models.graph import Tensor, Unsupported, constant
from tunefleet.models.operators.registry import converts
from tunefleet.models.operators.source import Source, dtype_named
from tunefleet.models.primitives import elementwise as op
from tunefleet.models.primitives.movement import filled

_NEAR_ZERO = 1e-4
_SMALL_POWERS = (1, 2, 3, 4)


def _by_formula(name: str, formula: Callable[..., Any], copies: int = 1, **defaults: float) -> None:
    """The formula gets the operands, and then the attributes, all of the first operand's type."""

    @converts(name, " ".join(defaults))
    def convert(source: Source) -> Tensor:
        dtype = working_type(source.x.dtype)
        settings = [constant(source.get(*pair), dtype) for pair in defaults.items()]
        operands = *source.inputs, *settings
        return op.each(name.lower(), formula, *operands, dtype=source.x.dtype, copies=copies)


def gelu(x: Any) -> Any:
    return x * like(x, 0.5) * (like(x, 1) + tirx.erf(x * like(x, math.sqrt(0.5))))


def gelu_tanh(x: Any) -> Any:
    inner = x * (like(x, 1) + like(x, 0.044715) * x * x) * like(x, math.sqrt(2 / math.pi))
    return x * like(x, 0.5) * (like(x, 1) + tirx.tanh(inner))


def softplus(x: Any) -> Any:
    return MAX.bounded(x, like(x, 0)) + tirx.log1p(tirx.exp(-tirx.abs(x)))


def hard_sigmoid(x: Any, alpha: Any, beta: Any) -> Any:
    return clipped(x * alpha + beta, 0, 1)


def elu(x: Any, alpha: Any) -> Any:
    return tirx.Select(x < like(x, 0), alpha * (tirx.exp(x) - like(x, 1)), x)


def _leaky(x: Any, slope: Any) -> Any:
    return tirx.Select(x < like(x, 0), x * slope, x)


def _sign(x: Any) -> Any:
    negative = x if str(x.ty.dtype).startswith("u") else like(x, -1)
    return tirx.Select(x > like(x, 0), like(x, 1), tirx.Select(x < like(x, 0), negative, x))


def _hyperbolic(combine: Callable[[Any, Any], Any], x: Any) -> Any:
    """TVM cannot compile `sinh` or `cosh`. In float64, the sum neither overflows nor cancels."""
    wide = x.astype("float64")
    return (combine(tirx.exp(wide), tirx.exp(-wide)) * like(wide, 0.5)).astype(x.ty.dtype)


def _expm1(x: Any) -> Any:
    """Near 0, the series keeps the digits that the difference would lose."""
    wide = x.astype("float64")
    series = wide * (like(wide, 1) + wide * (like(wide, 0.5) + wide / like(wide, 6)))
    is_small = tirx.abs(wide) < like(wide, _NEAR_ZERO)
    return tirx.Select(is_small, series, tirx.exp(wide) - like(wide, 1)).astype(x.ty.dtype)


def _if_float(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda x: function(x) if str(x.ty.dtype) in dtypes.FLOATS else x


for _name in "Acos Acosh Asin Asinh Atan Atanh Cos Erf Exp Log Sigmoid Sin Sqrt Tan Tanh".split():  # noqa: SIM905
    _by_formula(_name, getattr(tirx, _name.lower()))
_by_formula("Abs", tirx.abs, 3)
_by_formula("And", tirx.all)
_by_formula("BitwiseAnd", operator.and_)
_by_formula("BitwiseNot", operator.invert)
_by_formula("BitwiseOr", operator.or_)
_by_formula("BitwiseXor", operator.xor)
_by_formula("Ceil", _if_float(tirx.ceil))
_by_formula("Cosh", functools.partial(_hyperbolic, operator.add), 2)
_by_formula("Elu", elu, 3, alpha=1)
_by_formula("Expm1", _expm1, 6)
_by_formula("Floor", _if_float(tirx.floor))
_by_formula("HardSigmoid", hard_sigmoid, 4, alpha=0.2, beta=0.5)
_by_formula("HardSwish", lambda x: x * hard_sigmoid(x, like(x, 1 / 6), like(x, 0.5)), 5)
_by_formula("Mish", lambda x: x * tirx.tanh(softplus(x)), 4)
_by_formula("Neg", operator.neg)
_by_formula("Not", tirx.Not)
_by_formula("Or", tirx.any)
_by_formula("Reciprocal", lambda x: like(x, 1) / x)
_by_formula("Relu", lambda x: MAX.bounded(x, like(x, 0)), 2)
_by_formula("Round", tirx.round)
_by_formula(
    "Selu", lambda x, a, g: g * elu(x, a), 3, alpha=1.6732632423543772, gamma=1.0507009873554805
)
_by_formula("Sign", _sign, 3)
_by_formula("Sinh", functools.partial(_hyperbolic, operator.sub), 2)
_by_formula("Softplus", softplus, 3)
_by_formula("Softsign", lambda x: x / (like(x, 1) + tirx.abs(x)), 2)
_by_formula("ThresholdedRelu", lambda x, a: tirx.Select(x > a, x, like(x, 0)), 2, alpha=1)
_by_formula("Xor", lambda a, b: tirx.NE(a.astype("int8"), b.astype("int8")))

_PAIRWISE = {
    **dict.fromkeys(("Add", "Sum"), op.add),
    **{"Sub": op.subtract, "Mul": op.multiply, "Div": op.divide},
    **{"Max": op.maximum, "Min": op.minimum},
}
_COMPARISONS = {
    **{"Equal": "eq", "Less": "lt", "Greater": "gt"},
    **{"LessOrEqual": "le", "GreaterOrEqual": "ge"},
}


@converts(" ".join(_PAIRWISE))
def _pairwise(source: Source) -> Tensor:
    return functools.reduce(_PAIRWISE[source.node.op_type], source.inputs)


@converts(" ".join(_COMPARISONS))
def _compare(source: Source) -> Tensor:
    return op.compare(_COMPARISONS[source.node.op_type], *source.inputs)


@converts("Mean")
def _mean(source: Source) -> Tensor:
    return op.divide(functools.reduce(op.add, source.inputs), len(source.inputs))


@converts("Where")
def _where(source: Source) -> Tensor:
    return op.where(*source.inputs)


# The other attributes concern only 8-bit floats, which are refused.
@converts("Cast", "to saturate round_mode")
def _cast(source: Source) -> Tensor:
    return op.cast(source.x, dtype_named(source.get("to")))


@converts("CastLike", "saturate round_mode")
def _cast_like(source: Source) -> Tensor:
    return op.cast(source.x, source[1].dtype)


@converts("BitCast", "to")
def _bit_cast(source: Source) -> Tensor:
    given, wanted = source.x.dtype, dtype_named(source.get("to"))
    if any(dtype == "bool" or working_type(dtype) != dtype for dtype in (given, wanted)):
        raise Unsupported("it reads or gives the bits of a bool or a 16-bit float; use Cast")
    return op.each("bits", lambda x: tirx.reinterpret(wanted, x), source.x, dtype=wanted)


@converts("Gelu", approximate=("none", "tanh"))
def _gelu(source: Source) -> Tensor:
    formula = gelu_tanh if source.get("approximate") == "tanh" else gelu
    return op.each("gelu", formula, source.x, copies=4)


@converts("LeakyRelu", "alpha")
def _leaky_relu(source: Source) -> Tensor:
    return op.each("leakyrelu", _leaky, source.x, source.get("alpha", 0.01), copies=3)


@converts("PRelu")
def _parametric_relu(source: Source) -> Tensor:
    return op.each("prelu", _leaky, *source.inputs, copies=3)


@converts("Clip", "min max")
def _clip(source: Source) -> Tensor:
    """A limit that is left out is the furthest finite number, and one that is NaN is no limit."""
    x = source.x
    for position, name, extreme in ((1, "min", MAX), (2, "max", MIN)):
        limit = source.operand(position)
        if limit is None and x.is_float:
            furthest = float(getattr(ml_dtypes.finfo(x.dtype), name))
            x = op.each("clip", extreme.bounded, x, source.get(name, furthest), copies=2)
        elif limit is not None:
            x = op.each("clip", extreme.bounded, x, limit, copies=2)
    return x


@converts("Pow")
def _power(source: Source) -> Tensor:
    """The exponent may have another type than the base, and TVM has no power of integers."""
    x, exponent = source.inputs
    dtype = working_type(x.dtype) if x.is_float else "float64"

    def formula(base: Any, raised: Any) -> Any:
        if (
            small := getattr(raised, "value", None)
        ) in _SMALL_POWERS and exponent.constant is not None:
            return functools.reduce(operator.mul, [base] * int(small or 0))
        return tirx.power(base.astype(dtype), raised.astype(dtype)).astype(base.ty.dtype)

    return op.each("power", formula, x, exponent, dtype=x.dtype, copies=2)


@converts("Mod", "fmod")
def _remainder(source: Source) -> Tensor:
    def formula(a: Any, b: Any) -> Any:
        if not source.x.is_float:
            return (tirx.truncmod if source.get("fmod") else tirx.floormod)(a, op.safe_divisor(b))
        # TVM has no `fmod` for CPUs.
        dtype, zero = str(a.ty.dtype), like(a, 0)
        rest = tirx.call_pure_extern(dtype, "fmod" if dtype == "float64" else "fmodf", a, b)
        is_opposed = tirx.any(tirx.all(rest < zero, b > zero), tirx.all(rest > zero, b < zero))
        return rest if source.get("fmod") else tirx.Select(is_opposed, rest + b, rest)

    return op.each("mod", formula, *source.inputs, copies=4)


@converts("BitShift", direction=("LEFT", "RIGHT"))
def _bit_shift(source: Source) -> Tensor:
    """A processor shifts by the remainder of a distance that is the type's width or more."""
    width, is_left = 8 * dtypes.item_size(source.x.dtype), source.get("direction") == "LEFT"

    def formula(x: Any, distance: Any) -> Any:
        last = like(x, width - 1)
        within = tirx.min(tirx.max(distance, like(x, 0)), last)
        beyond = like(x, 0) if is_left or source.x.dtype.startswith("u") else x >> last
        return tirx.Select(
            tirx.EQ(within, distance), x << within if is_left else x >> within, beyond
        )

    return op.each("shift", formula, *source.inputs, copies=3)


@converts("IsNaN")
def is_nan(source: Source) -> Tensor:
    return op.each("isnan", tirx.isnan, source.x, dtype="bool")


@converts("IsInf", "detect_negative detect_positive")
def _is_inf(source: Source) -> Tensor:
    signs = [
        n for n, name in ((1, "positive"), (-1, "negative")) if source.get(f"detect_{name}", 1)
    ]

    def formula(x: Any) -> Any:
        return tirx.any(tirx.const(0, "bool"), *(tirx.EQ(x, like(x, n * math.inf)) for n in signs))

    return op.each("isinf", formula, source.x, dtype="bool", copies=2)


@converts("Shrink", "bias lambd")
def _shrink(source: Source) -> Tensor:
    """Its attributes are floats, whatever the input is."""

    def formula(value: Any) -> Any:
        x = value if source.x.is_float else value.astype("float64")
        bias, limit = like(x, source.get("bias", 0)), like(x, source.get("lambd", 0.5))
        shrunk = tirx.Select(x < -limit, x + bias, tirx.Select(x > limit, x - bias, like(x, 0)))
        return (shrunk if source.x.is_float else shrunk.astype("int64")).astype(value.ty.dtype)

    return op.each("shrink", formula, source.x, copies=4)


@converts("Dropout", "ratio seed")
def _dropout(source: Source) -> tuple[Tensor, Tensor]:
    training = source.stored(2)
    if training is not None and training.any():
        ratio = source.stored(1)
        if ratio is None or ratio.any():
            raise Unsupported("it is in training mode, and so random; export it for inference")
    return source.x, filled(source.x.shape, 1, "bool" if source.opset >= 10 else source.x.dtype)
