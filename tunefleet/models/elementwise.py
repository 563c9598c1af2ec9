"""Operators that work element by element, or only move elements."""

import functools
import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from tvm import tirx
from tvm.ir.prim import expr_deep_equal

from tunefleet.compiler.extremes import MAX, MIN, clipped, like
from tunefleet.core import dtypes
from tunefleet.models.formulas import Formula, Index, Stages
from tunefleet.models.graph import Node, axes_of

_SMALL_POWERS = (1, 2, 3, 4)
_EXTREMES = {"maximum": MAX, "minimum": MIN}
_COPIES = {"nn.relu": 2, "maximum": 2, "minimum": 2, "clip": 4, "nn.leakyrelu": 3}


def _subtract(a: Any, b: Any) -> Any:
    """TVM would cancel `y` in `y - y` and `(x + y) - y`, though it may be a NaN or swamp `x`."""
    terms = ([x, x.a, x.b] if isinstance(x, tirx.Add) else [x] for x in (a, b))
    cancels = any(itertools.starmap(expr_deep_equal, itertools.product(*terms)))
    return a + b * like(b, -1) if cancels and str(a.ty.dtype) in dtypes.FLOATS else a - b


def _leaky(x: Any, slope: Any) -> Any:
    return tirx.Select(x > like(x, 0), x, x * slope)


def _gelu(x: Any) -> Any:
    return x * like(x, 0.5) * (like(x, 1) + tirx.erf(x * like(x, math.sqrt(0.5))))


def _gelu_tanh(x: Any) -> Any:
    inner = x * (like(x, 1) + like(x, 0.044715) * x * x) * like(x, math.sqrt(2 / math.pi))
    return x * like(x, 0.5) * (like(x, 1) + tirx.tanh(inner))


def _power(x: Any, exponent: Any) -> Any:
    if isinstance(exponent, tirx.FloatImm) and exponent.value in _SMALL_POWERS:
        return functools.reduce(operator.mul, [x] * int(exponent.value))
    return tirx.power(x, exponent)


_ON_NUMBERS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": _subtract,
    "multiply": operator.mul,
    "maximum": lambda *values: MAX.of(values),
    "minimum": lambda *values: MIN.of(values),
    "negative": operator.neg,
    "nn.relu": lambda x: MAX.bounded(x, like(x, 0)),
    "where": tirx.Select,
}
_ON_FLOATS: dict[str, Callable[..., Any]] = {
    **{name: getattr(tirx, name) for name in ("abs", "erf", "exp", "log", "sqrt", "tanh")},
    "sigmoid": tirx.sigmoid,
    "divide": operator.truediv,
    "power": _power,
    "clip": clipped,
    "nn.gelu": _gelu,
    "nn.gelu_tanh": _gelu_tanh,
}


def is_elementwise(node: Node) -> bool:
    if node.output.dtype in dtypes.FLOATS:
        return node.operator in (*_ON_NUMBERS, *_ON_FLOATS, "astype", "nn.leakyrelu")
    return node.output.dtype in dtypes.INTEGERS and node.operator in _ON_NUMBERS


def is_movement(node: Node) -> bool:
    if node.operator == "take":
        return str(node.attributes.mode) == "wrap" and node.attributes.axis is not None
    return node.operator in _MOVEMENTS


def copies_of_operand(node: Node) -> int:
    """How often the node's formula writes out that of an operand."""
    return _COPIES.get(node.operator, 1)


def elementwise(node: Node, inputs: list[Formula], stages: Stages) -> Formula:
    size = math.prod(node.output.shape)
    # What is broadcast would be computed again for each element.
    operands = [stages.store("shared", x) if math.prod(x.shape) < size else x for x in inputs]
    limits = [
        n
        for n, x in enumerate(node.inputs)
        if node.operator in _EXTREMES and x.constant is not None and not np.isnan(x.constant).any()
    ]

    def at(index: Index) -> Any:
        values = [operand.broadcast(index) for operand in operands]
        if limits:
            return _EXTREMES[node.operator].bounded(values[1 - limits[-1]], values[limits[-1]])
        if node.operator == "astype":
            return values[0].astype(node.output.dtype)
        if node.operator == "nn.leakyrelu":
            return _leaky(values[0], like(values[0], node.attributes.alpha))
        return (_ON_NUMBERS | _ON_FLOATS)[node.operator](*values, *node.numbers)

    return Formula(node.output.shape, node.output.dtype, at, sum(x.loads for x in operands))


def movement(node: Node, inputs: list[Formula], stages: Stages) -> Formula:
    return Formula(
        node.output.shape,
        node.output.dtype,
        functools.partial(_MOVEMENTS[node.operator], node, inputs),
        sum(x.loads for x in inputs),
        is_stored=node.operator == "permute_dims" and inputs[0].is_stored,
    )


def _permute(node: Node, inputs: list[Formula], index: Index) -> Any:
    axes = axes_of(node)
    return inputs[0].at([index[axes.index(axis)] for axis in range(len(axes))])


def _concat(node: Node, inputs: list[Formula], index: Index) -> Any:
    axis = int(node.attributes.axis) % len(index)
    start, chosen = node.output.shape[axis], None
    for part in reversed(inputs):
        end, start = start, start - part.shape[axis]
        value = part.at([*index[:axis], index[axis] - start, *index[axis + 1 :]])
        chosen = value if chosen is None else tirx.if_then_else(index[axis] < end, value, chosen)
    return chosen


def _shuffle(node: Node, inputs: list[Formula], index: Index) -> Any:
    batch, channel, *pixel = index
    groups = int(node.numbers[0])
    source = channel % groups * (node.output.shape[1] // groups) + channel // groups
    return inputs[0].at([batch, source, *pixel])


def _slice(node: Node, inputs: list[Formula], index: Index) -> Any:
    axes, starts, ends, *given = node.numbers
    source, steps = list(index), given[0] if given else [1] * len(axes)
    for axis, *cut in zip(axes, starts, ends, steps, strict=True):
        first, _, step = slice(*cut).indices(inputs[0].shape[axis])
        source[axis] = index[axis] * step + max(first, 0)
    return inputs[0].at(source)


def _take(node: Node, inputs: list[Formula], index: Index) -> Any:
    table, rows = inputs
    axis = int(node.attributes.axis) % len(table.shape)
    end = axis + len(rows.shape)
    row = (rows.at(index[axis:end]).astype("int64") % table.shape[axis]).astype("int32")
    return table.at([*index[:axis], row, *index[end:]])


_MOVEMENTS = {
    "permute_dims": _permute,
    "concat": _concat,
    "shuffle": _shuffle,
    "strided_slice": _slice,
    "take": _take,
}
