"""Sums and maxima over axes, the normalisations made of them, and matmuls."""

import math
from collections.abc import Callable, Collection
from typing import Any

from tvm import te, tirx

from tunefleet.compiler.extremes import MAX, MIN, Lookup, Term
from tunefleet.core import dtypes
from tunefleet.models.formulas import Formula, Index, Stages, Storage, converted
from tunefleet.models.graph import Node

_REDUCERS: dict[str, Callable[..., Any]] = {
    "sum": te.sum,
    "mean": te.sum,
    "max": te.max,
    "min": te.min,
    "kind": te.max,
}
_EXTREMES = {"max": MAX, "min": MIN}


def is_reduction(node: Node) -> bool:
    known = node.operator in (*_REDUCERS, "nn.softmax", "nn.layer_norm")
    if not known or node.output.dtype not in dtypes.FLOATS:
        return False
    shape, axes = node.inputs[0].shape, _axes(node)
    if node.operator == "nn.layer_norm":
        trailing = axes == list(range(axes[0], len(shape)))
        return trailing and node.attributes.center and node.attributes.scale
    return bool(axes)


def is_matmul(node: Node) -> bool:
    return (
        node.operator == "matmul"
        and node.output.dtype in dtypes.FLOATS
        and all(len(x.shape) > 1 and x.dtype == node.output.dtype for x in node.inputs)
    )


def reduction(node: Node, inputs: list[Formula], stages: Stages) -> Formula:
    x, *affine = (converted(each, dtypes.wide(each.dtype)) for each in inputs)
    axes = _axes(node)
    if node.operator == "nn.softmax":
        result = _softmax(stages.store("logits", x), axes, stages)
    elif node.operator == "nn.layer_norm":
        result = _layer_norm(stages.store("row", x), affine, axes, node.attributes.epsilon, stages)
    else:
        reduce = _extreme if node.operator in _EXTREMES else _reduce
        result = reduce(node.operator, x, axes, stages)
        if len(node.output.shape) < len(x.shape):
            result = _without(result, axes)
    return converted(result, node.output.dtype)


def matmul(node: Node, inputs: list[Formula], stages: Stages, order: tuple[int, ...]) -> Formula:
    """The sums are stored with their axes in this order."""
    shape, dtype = node.output.shape, dtypes.wide(node.output.dtype)
    left, right = (converted(each, dtype) for each in inputs)
    k = te.reduce_axis((0, left.shape[-1]), "k")

    def total(index: Index) -> Any:
        *batch, row, column = index
        return te.sum(left.broadcast([*batch, row, k]) * right.broadcast([*batch, k, column]), k)

    sums = stages.store("matmul", Formula(shape, dtype, total), Storage(shape, order))
    return converted(sums, node.output.dtype)


def _axes(node: Node) -> list[int]:
    rank = len(node.inputs[0].shape)
    given = node.attributes.axes if node.operator == "nn.layer_norm" else node.attributes.axis
    if given is None:
        return list(range(rank))
    return sorted(int(axis) % rank for axis in ([given] if isinstance(given, int) else given))


def _reduce(operator: str, x: Formula, axes: Collection[int], stages: Stages) -> Formula:
    """The axes stay, with one element, but not in memory: there they would hide the row."""
    order = stages.storage(x.shape).order
    kept = [axis for axis in order if axis not in axes]
    over = {a: te.reduce_axis((0, x.shape[a]), f"k{a}") for a in order if a in axes}

    def total(*place: Any) -> Any:
        index = dict(zip(kept, place, strict=False)) | over
        return _REDUCERS[operator](x.at([index[a] for a in sorted(index)]), list(over.values()))

    totals = stages.compute(operator, [x.shape[axis] for axis in kept] or [1], total)
    share = tirx.const(1 / math.prod(x.shape[axis] for axis in axes), x.dtype)

    def at(index: Index) -> Any:
        value = totals(*([index[axis] for axis in kept] or [0]))
        return value * share if operator == "mean" else value

    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    return Formula(shape, x.dtype, at, is_stored=True)


def _extreme(operator: str, x: Formula, axes: Collection[int], stages: Stages) -> Formula:
    x = stages.store("row", x)

    def reduce(name: str, term: Term) -> Lookup:
        return _reduce(name, Formula(x.shape, x.dtype, lambda i: term(x.at(i))), axes, stages).at

    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    return Formula(shape, x.dtype, _EXTREMES[operator].reduced(reduce), is_stored=True)


def _without(x: Formula, axes: Collection[int]) -> Formula:
    kept = [axis for axis in range(len(x.shape)) if axis not in axes]

    def at(index: Index) -> Any:
        return x.at([index[kept.index(a)] if a in kept else 0 for a in range(len(x.shape))])

    return Formula(tuple(x.shape[axis] for axis in kept), x.dtype, at, is_stored=True)


def _softmax(x: Formula, axes: list[int], stages: Stages) -> Formula:
    # A NaN that the peak loses still reaches the sum.
    peak = _reduce("max", x, axes, stages)
    exponential = Formula(x.shape, x.dtype, lambda i: tirx.exp(x.at(i) - peak.broadcast(i)))
    power = stages.store("power", exponential)
    total = _reduce("sum", power, axes, stages)
    one = tirx.const(1, x.dtype)
    scale = stages.store("scale", Formula(total.shape, x.dtype, lambda i: one / total.at(i)))
    return Formula(x.shape, x.dtype, lambda i: power.at(i) * scale.broadcast(i), loads=2)


def _layer_norm(
    x: Formula, affine: list[Formula], axes: list[int], epsilon: float, stages: Stages
) -> Formula:
    mean = _reduce("mean", x, axes, stages)

    def centred(index: Index) -> Any:
        return x.at(index) - mean.broadcast(index)

    squares = Formula(x.shape, x.dtype, lambda index: centred(index) * centred(index))
    variance = _reduce("mean", squares, axes, stages)
    one, offset = tirx.const(1, x.dtype), tirx.const(epsilon, x.dtype)
    inverse = Formula(mean.shape, x.dtype, lambda i: one / tirx.sqrt(variance.at(i) + offset))
    scale, (gamma, beta) = stages.store("scale", inverse), affine

    def at(i: Index) -> Any:
        return centred(i) * scale.broadcast(i) * gamma.broadcast(i) + beta.broadcast(i)

    return Formula(x.shape, x.dtype, at, loads=5)
