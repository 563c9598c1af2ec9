"""Primitives that work element by element, and broadcast as NumPy does."""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from tvm import tirx
from tvm.ir.prim import expr_deep_equal

from tunefleet.compiler.extremes import MAX, MIN, Extreme, like
from tunefleet.core import dtypes, tensors
from tunefleet.models import sizes
from tunefleet.models.formulas import Formula, Index, Stages, working_type
from tunefleet.models.graph import Tensor, compute, constant
from tunefleet.models.primitives.actions import require_equal
from tunefleet.models.primitives.movement import expand, shared
from tunefleet.models.sizes import Dim, Shape

Operand = Tensor | float
"""A plain number takes the type of the last tensor beside it."""


def each(
    name: str,
    formula: Callable[..., Any],
    *operands: Operand,
    dtype: str | None = None,
    copies: int = 1,
    fold: Callable[..., Any] | None = None,
) -> Tensor:
    """`formula` gets one value of each operand, and writes out none more than `copies` times.

    `fold` does the same to NumPy's arrays. The type is by default that of the last tensor.
    """
    last = [x for x in operands if isinstance(x, Tensor)][-1]
    given = [x if isinstance(x, Tensor) else constant(x, last.dtype) for x in operands]
    dtype = dtype or last.dtype
    if fold and all(x.constant is not None for x in given):
        with np.errstate(all="ignore"):
            folded = np.asarray(fold(*(x.constant for x in given)))
            return constant(folded.astype(tensors.numpy_type(dtype)))
    shape, given = broadcast(given)

    def write(inputs: list[Formula], stages: Stages) -> Formula:
        read = [shared(x, shape, stages) for x in inputs]

        def at(index: Index) -> Any:
            return formula(*(x.broadcast(index) for x in read))

        return Formula(shape, working_type(dtype), at, sum(x.loads for x in read))

    return compute(name, "elementwise", shape, dtype, given, write, copies, formula)


def broadcast(operands: Sequence[Tensor]) -> tuple[Shape, list[Tensor]]:
    """Their common shape. One that only a run can tell to be stretched is expanded to it."""
    shape = common_shape([x.shape for x in operands])

    def fitted(x: Tensor) -> Tensor:
        pairs = list(zip(x.shape, shape[len(shape) - x.rank :], strict=True))
        if not any(_may_stretch(*pair) for pair in pairs):
            return x
        return expand(x, [1 if own == 1 else wanted for own, wanted in pairs])

    return shape, [fitted(x) for x in operands]


def common_shape(shapes: Sequence[Sequence[Dim]]) -> Shape:
    """Two ranges of the inputs are taken to be equal, and a run in which they are not fails."""

    def both(a: Dim, b: Dim) -> Dim:
        if 1 in (a, b) or a == b:
            return b if a == 1 else a
        if not (_may_stretch(a, b) or _may_stretch(b, a)):
            require_equal(a, b)
            return b if isinstance(b, int) else a
        result = a if isinstance(a, int) else b if isinstance(b, int) else sizes.broadcast(a, b)
        for own in (a, b):
            require_equal(sizes.unless_one(own, result), result)
        return result

    columns = itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)
    return tuple(functools.reduce(both, column) for column in columns)[::-1]


def _may_stretch(own: Dim, other: Dim) -> bool:
    if isinstance(own, int) or own == other or sizes.low(own) > 1:
        return False
    return isinstance(other, int) or not (sizes.follows_inputs(own) and sizes.follows_inputs(other))


def cast(x: Tensor, dtype: str) -> Tensor:
    def formula(value: Any) -> Any:
        if dtype == "bool":
            # TVM's `!=` is false for a NaN.
            return tirx.if_then_else(
                value == like(value, 0), *(tirx.const(n, dtype) for n in (0, 1))
            )
        if x.is_float and dtype in ("int8", "uint8", "int16", "uint16"):
            value = value.astype("int32")
        return value.astype(dtype).astype(working_type(dtype))

    return x if x.dtype == dtype else each("cast", formula, x, dtype=dtype, fold=lambda a: a)


def add(a: Operand, b: Operand) -> Tensor:
    return each("add", operator.add, a, b, fold=np.add)


def subtract(a: Operand, b: Operand) -> Tensor:
    return each("subtract", difference, a, b, fold=np.subtract)


def difference(a: Any, b: Any) -> Any:
    """TVM would cancel `y` in `y - y` and `(x + y) - y`, though it may be a NaN or swamp `x`.

    It finds such pairs in the branches of a choice too, and after it has simplified the indices.
    So floats are never written as a difference, but from 0, where a sum would lose a zero's sign.
    """
    is_from_zero = isinstance(a, tirx.FloatImm) and a.value == 0
    return a + b * like(b, -1) if str(a.ty.dtype) in dtypes.FLOATS and not is_from_zero else a - b


def multiply(a: Operand, b: Operand) -> Tensor:
    return each("multiply", operator.mul, a, b, fold=np.multiply)


def divide(a: Operand, b: Operand) -> Tensor:
    """Of integers, it rounds toward 0."""
    if any(isinstance(x, Tensor) and x.is_float for x in (a, b)):
        return each("divide", operator.truediv, a, b, fold=np.divide)

    def formula(x: Any, y: Any) -> Any:
        quotient = tirx.truncdiv(x, safe_divisor(y))
        return quotient if _is_unsigned(y) else tirx.Select(y == like(y, -1), -x, quotient)

    return each("divide", formula, a, b, copies=4)


def safe_divisor(y: Any) -> Any:
    """1 in place of the integers by which a division can crash: 0 and -1."""
    is_safe = y > like(y, 0) if _is_unsigned(y) else tirx.any(y > like(y, 0), y < like(y, -1))
    return tirx.Select(is_safe, y, like(y, 1))


def _is_unsigned(value: Any) -> bool:
    return str(value.ty.dtype).startswith("u")


def maximum(a: Operand, b: Operand) -> Tensor:
    return _extreme("maximum", MAX, a, b)


def minimum(a: Operand, b: Operand) -> Tensor:
    return _extreme("minimum", MIN, a, b)


def _extreme(name: str, extreme: Extreme, a: Operand, b: Operand) -> Tensor:
    for x, limit in ((a, b), (b, a)):
        stored = limit.constant if isinstance(limit, Tensor) else limit
        if stored is not None and not np.isnan(stored).any():
            return each(name, extreme.bounded, x, limit, copies=2, fold=getattr(np, name))
    return each(name, lambda *values: extreme.of(values), a, b, copies=2)


def where(condition: Tensor, a: Operand, b: Operand) -> Tensor:
    """At least one of the two must be a tensor."""
    return each("where", tirx.Select, condition, a, b, fold=np.where)


def compare(name: str, a: Operand, b: Operand) -> Tensor:
    """`name` is one of `eq`, `lt`, `le`, `gt` and `ge`."""
    test = getattr(operator, name)

    def formula(x: Any, y: Any) -> Any:
        if str(x.ty.dtype) == "bool":
            x, y = x.astype("int8"), y.astype("int8")
        elif str(x.ty.dtype) in dtypes.FLOATS and expr_deep_equal(x, y) and name[1] != "t":
            # TVM takes a value to equal itself, which a NaN does not.
            return x <= like(x, np.inf)
        return tirx.EQ(x, y) if name == "eq" else test(x, y)

    return each(name, formula, a, b, dtype="bool", fold=test)


def function(name: str, x: Tensor) -> Tensor:
    """One of TIR's functions of a float, such as `exp`."""
    return each(name, getattr(tirx, name), x, fold=getattr(np, name, None))
