"""Follows the integers that a model works out from shapes, so that later shapes are known."""

import functools
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from tunefleet.core.tensors import Array
from tunefleet.models import sizes
from tunefleet.models.graph import Tensor, Unsupported, constant, opened
from tunefleet.models.operators.every import OPERATORS
from tunefleet.models.operators.source import Source, dtype_named
from tunefleet.models.primitives.movement import is_fixed
from tunefleet.models.sizes import Dim

Known = tuple[Array, str]
"""Each element as a size or None, and the tensor's type."""

_MOST_ELEMENTS = 64
_TYPES = ("int64", "int32", "bool")
_MOVE = "Concat Expand Flatten Gather Identity Reshape Slice Split Squeeze Transpose Unsqueeze"


def _quotient(a: Dim, b: Dim) -> Dim | None:
    """Rounded toward 0."""
    if sizes.low(a) >= 0 and sizes.low(b) >= 0:
        return a // b
    return int(a / b) if isinstance(a, int) and isinstance(b, int) and b else None


_ARITHMETIC: dict[str, Callable[..., Dim | None]] = {
    "Abs": lambda a: sizes.maximum(a, -a),
    "Add": operator.add,
    "Div": _quotient,
    "Max": lambda *values: functools.reduce(sizes.maximum, values),
    "Min": lambda *values: functools.reduce(sizes.minimum, values),
    "Mod": lambda a, b: a % b if sizes.low(a) >= 0 < sizes.low(b) else None,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Relu": lambda a: sizes.maximum(a, 0),
    "Sub": operator.sub,
    "Where": sizes.either,
}
_TESTS: dict[str, Callable[..., Dim]] = {
    "And": sizes.minimum,
    "Equal": sizes.is_equal,
    "Greater": lambda a, b: sizes.is_less(b, a),
    "GreaterOrEqual": lambda a, b: 1 - sizes.is_less(a, b),
    "Less": sizes.is_less,
    "LessOrEqual": lambda a, b: 1 - sizes.is_less(b, a),
    "Not": lambda a: 1 - a,
    "Or": sizes.maximum,
}


def known_results(source: Source) -> list[Known]:
    """Of each output, or none at all."""
    name, values = source.node.op_type, source.values
    data = values if name in ("Concat", *_ARITHMETIC, *_TESTS) else values[:1]
    operands = [x for x in data if isinstance(x, Tensor) and _is_small(x)]
    if len(operands) < len(data) or not operands:
        return []
    arrays, dtype = [_elements(x) for x in operands], operands[-1].dtype
    is_mixed = name == "Concat" and any(x.constant is not None for x in operands)
    if not is_mixed and all(x.known is None for x in operands):
        return []
    if name in _MOVE.split():
        return [(array, dtype) for array in _moved(source, arrays)]
    if name in (*_ARITHMETIC, *_TESTS):
        return [(_each((_ARITHMETIC | _TESTS)[name], arrays), "bool" if name in _TESTS else dtype)]
    if name == "Cast" and (wanted := dtype_named(source.get("to"))) in _TYPES:
        is_flag = wanted == "bool"
        return [(_each(lambda a: 1 - sizes.is_equal(a, 0) if is_flag else a, arrays), wanted)]
    if name == "ReduceProd" and arrays[0].ndim == 1 and not source.get("noop_with_empty_axes"):
        product = None if any(x is None for x in arrays[0]) else sizes.count(arrays[0])
        return [(np.full([1] * source.get("keepdims", 1), product, object), dtype)]
    return []


def _is_small(x: Tensor) -> bool:
    return (
        x.dtype in _TYPES
        and is_fixed(x.shape)
        and sizes.high(sizes.count(x.shape)) <= _MOST_ELEMENTS
    )


def _elements(x: Tensor) -> Array:
    if x.constant is not None:
        return x.constant.astype("int64").astype(object)
    return np.full(np.array(x.shape, "int64"), None) if x.known is None else x.known


def _each(function: Callable[..., Dim | None], arrays: list[Array]) -> Array:
    def apply(*values: Any) -> Dim | None:
        return None if any(value is None for value in values) else function(*values)

    return np.array(np.frompyfunc(apply, len(arrays), 1)(*arrays), object)


def _moved(source: Source, arrays: list[Array]) -> list[Array]:
    """The operator's own conversion does it, since that moves a constant's elements at once."""
    stand_ins = [*map(constant, arrays), *source.values[len(arrays) :]]
    try:
        with opened() as graph:
            results = OPERATORS[source.node.op_type].convert(replace(source, values=stand_ins))
    except Unsupported:
        return []
    moved = [x.constant for x in results if isinstance(x, Tensor) and x.constant is not None]
    return moved if len(moved) == len(results) and not graph.nodes else []
