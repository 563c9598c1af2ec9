"""Recipes for operators that work element by element."""

import numpy as np

from tests.fuzz.graphs import ANY, FLAG, FLOATS, NUMBERS, SIGNED, tensor_type
from tests.fuzz.recipes.book import recipe

_INTEGERS = ("int8", "uint8", "int32", "int64", "uint32")


@recipe("Erf HardSwish Mish Sigmoid Softplus Softsign Tanh Atan Asinh")
def smooth(g, name):
    g.add(name, g.tensor(ranks=(0, 1, 2, 3, 4)))


@recipe("Acos Acosh Asin Atanh Cos Cosh Exp Log Reciprocal Sin Sinh Sqrt Tan")
def steep(g, name):
    g.add(name, g.tensor(exact=True))


@recipe("Abs Identity Neg Relu")
def kinked(g, name):
    g.add(name, g.tensor(SIGNED, (0, 1, 2, 3, 4)), exact=True)


@recipe("Ceil Floor IsNaN Round Sign")
def stepped(g, name):
    g.add(name, g.tensor(SIGNED if name == "Sign" else FLOATS, exact=True), exact=True)


@recipe("Elu Gelu HardSigmoid IsInf LeakyRelu Selu Shrink ThresholdedRelu")
def with_settings(g, name):
    number = (0.25, 0.5, 1.5, -0.5, 0.0)
    settings = {
        "Gelu": {"approximate": ("none", "tanh")},
        "HardSigmoid": {"alpha": number, "beta": number},
        "IsInf": {"detect_negative": FLAG, "detect_positive": FLAG},
        "Selu": {"alpha": number, "gamma": number},
        "Shrink": {"bias": number, "lambd": (0.5, 1.5)},
    }.get(name, {"alpha": number})
    g.add(name, g.tensor(SIGNED if name == "Shrink" else FLOATS, exact=True), **g.some(**settings))


def _pair(g, x, low=None, high=None):
    return x, g.operand(g.broadcastable(x.shape), x.dtype, low, high)


@recipe("Add Mul Sub")
def arithmetic(g, name):
    x = g.tensor(NUMBERS)
    other = g.pick(x, g.constant(np.array(g.pick(0, 1, 2), x.dtype)), *[None] * 3)
    g.add(name, *g.rng.sample((x, other) if other else _pair(g, x), 2))


@recipe("Div Mod")
def division(g, name):
    x = g.tensor(NUMBERS, exact=True)
    is_float = x.dtype in FLOATS
    bounds = () if is_float else g.pick((1, 7), (1, 7) if x.dtype == "uint8" else (-7, -1))
    fmod = {"fmod": 1 if is_float else g.pick(0, 1)} if name == "Mod" else {}
    g.add(name, *_pair(g, x, *bounds), **fmod)


@recipe("Pow")
def power(g, name):
    x = g.tensor(SIGNED, exact=True)
    dtype = g.pick(x.dtype, x.dtype, "int64", "float32") if g.opset >= 12 else x.dtype
    whole = g.setting(g.between(0, 4), dtype, 0.3)
    if x.dtype not in FLOATS or dtype not in FLOATS:
        return g.add(name, x, whole)
    half = g.setting(g.pick(0.5, -0.5, -1), dtype)
    return g.add(name, x, g.pick(whole, half, g.operand(g.broadcastable(x.shape), dtype, -2, 3)))


@recipe("Equal Greater GreaterOrEqual Less LessOrEqual")
def comparison(g, name):
    x = g.tensor(NUMBERS, exact=True)
    g.add(name, *((x, x) if g.chance(0.15) else _pair(g, x)), exact=True)


@recipe("And Or Xor BitwiseAnd BitwiseOr BitwiseXor Not BitwiseNot")
def logic(g, name):
    x = g.tensor(_INTEGERS if name.startswith("Bitwise") else ("bool",))
    g.add(name, *((x,) if name.endswith("Not") else _pair(g, x)), exact=True)


@recipe("BitShift")
def shift(g, name):
    x = g.tensor(("uint8", "uint32", "uint64"))
    g.add(name, *_pair(g, x, 0, 12), direction=g.pick("LEFT", "RIGHT"), exact=True)


@recipe("Max Mean Min Sum")
def variadic(g, name):
    is_extreme = name in ("Max", "Min")
    x = g.tensor(SIGNED if is_extreme else FLOATS)
    operands = [x, *(_pair(g, x)[1] for _ in range(g.pick(0, 1, 1, 1, 2, 3)))]
    g.add(name, *g.rng.sample(operands, len(operands)), exact=is_extreme)


@recipe("PRelu")
def prelu(g, name):
    g.add(name, *_pair(g, g.tensor()))


@recipe("Clip")
def clip(g, name):
    x = g.tensor(NUMBERS, (0, 1, 2, 3, 4))
    if g.opset < 11:
        return g.add(name, x, **g.some(min=(-1.0, 0.0), max=(0.5, 6.0)), exact=True)
    limits = (g.operand((), x.dtype) if g.chance(0.8) else None for _ in range(2))
    return g.add(name, x, *limits, exact=True)


@recipe("Where")
def where(g, name):
    x = g.tensor(NUMBERS)
    condition = g.operand(g.broadcastable(x.shape), "bool")
    g.add(name, condition, *g.rng.sample(_pair(g, x), 2), exact=True)


@recipe("Cast CastLike")
def cast(g, name):
    x = g.tensor(ANY, exact=True)
    # A float outside an integer's range has no defined value.
    dtype = g.pick(*(SIGNED if x.dtype in FLOATS else NUMBERS), "bool", "bool", "int32")
    g.is_finite_only |= x.dtype in FLOATS and "int" in dtype
    settings = g.since(19, saturate=FLAG) | g.since(24, round_mode=("up",))
    if name == "Cast":
        return g.add(name, x, to=tensor_type(dtype), **settings)
    return g.add(name, x, g.operand((1,), dtype), **settings)


@recipe("Dropout")
def dropout(g, name):
    if g.opset < 12:
        return g.add(name, g.tensor(), **g.some(ratio=(0.3,)), exact=True)
    settings = g.setting(g.pick(0, 0.5), "float32"), g.setting(g.chance(0.2), "bool")
    operands = settings[: g.between(0, 2)]
    return g.add(name, g.tensor(), *operands, outputs=g.pick(1, 2), **g.some(seed=(1,)))
