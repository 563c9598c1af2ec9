"""Sums and maxima over axes, the normalisations made of them, and matmuls."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
from tvm import te, tirx

from tunefleet.compiler.extremes import MAX, MIN, Lookup, Term
from tunefleet.core import dtypes
from tunefleet.core.model_program import LOGITS
from tunefleet.models import sizes
from tunefleet.models.formulas import (
    Formula,
    Index,
    Stages,
    Storage,
    as_number,
    converted,
    over,
    working_type,
)
from tunefleet.models.graph import Tensor, compute
from tunefleet.models.primitives.actions import require_equal
from tunefleet.models.primitives.elementwise import broadcast, cast, common_shape
from tunefleet.models.primitives.movement import expand, filled, squeeze, unsqueeze
from tunefleet.models.sizes import Dim

_REDUCERS: dict[str, Callable[..., Any]] = {
    "sum": te.sum,
    "mean": te.sum,
    "max": te.max,
    "min": te.min,
    "kind": te.max,
    "product": te.comm_reducer(lambda a, b: a * b, lambda dtype: tirx.const(1, dtype), "product"),
}
_EXTREMES = {"max": MAX, "min": MIN}


def reduce(operator: str, x: Tensor, axes: Collection[int], keeps_axes: bool = True) -> Tensor:
    """`operator` is `sum`, `mean`, `product`, `max` or `min`."""
    if not (chosen := sorted({axis % x.rank for axis in axes})):
        return x
    if x.dtype == "bool":
        return cast(reduce(operator, cast(x, "uint8"), chosen, keeps_axes), "bool")
    shape = [1 if axis in chosen else size for axis, size in enumerate(x.shape)]
    shape = shape if keeps_axes else [n for axis, n in enumerate(shape) if axis not in chosen]
    if any(x.shape[axis] == 0 for axis in chosen):
        return filled(shape, _of_nothing(operator, x), x.dtype)

    def write(inputs: list[Formula], stages: Stages) -> Formula:
        apply = _extreme if operator in _EXTREMES and x.is_float else reduced
        result = apply(operator, inputs[0], chosen, stages)
        return result if keeps_axes else _without(result, chosen)

    return compute(operator, "reduction", shape, x.dtype, [x], write, detail=tuple(chosen))


def summed(
    name: str,
    shape: Sequence[Dim],
    dtype: str,
    extents: Sequence[Dim],
    at: Callable[..., Any],
    *inputs: Tensor,
    operator: str = "sum",
) -> Tensor:
    """Any sum, or plain maximum: `at(index, taps, *inputs)` gives the term at these taps."""

    def write(operands: list[Formula], stages: Stages) -> Formula:
        given = [stages.store("operand", x) for x in operands]
        taps = [over(size, f"k{n}") for n, size in enumerate(extents)]

        def total(index: Index) -> Any:
            return _REDUCERS[operator](at(index, taps, *given), taps)

        return stages.store(name, Formula(tuple(shape), working_type(dtype), total))

    return compute(name, "reduction", shape, dtype, inputs, write)


def softmax(x: Tensor, axes: Collection[int]) -> Tensor:
    chosen = tuple(axis % x.rank for axis in axes)

    def write(inputs: list[Formula], stages: Stages) -> Formula:
        logits = stages.store(LOGITS, inputs[0])
        # A NaN that the peak loses still reaches the sum.
        peak, dtype = reduced("max", logits, chosen, stages), logits.dtype
        exponential = Formula(x.shape, dtype, lambda i: tirx.exp(logits.at(i) - peak.broadcast(i)))
        power = stages.store("power", exponential)
        total, one = reduced("sum", power, chosen, stages), tirx.const(1, dtype)
        scale = stages.store("scale", Formula(total.shape, dtype, lambda i: one / total.at(i)))
        return Formula(x.shape, dtype, lambda i: power.at(i) * scale.broadcast(i), loads=2)

    return compute("softmax", "reduction", x.shape, x.dtype, [x], write, detail=chosen)


def normalize(
    x: Tensor,
    axes: Collection[int],
    epsilon: float,
    gamma: Tensor | None = None,
    beta: Tensor | None = None,
    is_centred: bool = True,
) -> Tensor:
    """To a mean square of 1 over these axes, and then times `gamma` plus `beta`."""
    chosen = [axis % x.rank for axis in axes]
    _, operands = broadcast([x, *(cast(each, x.dtype) for each in (gamma, beta) if each)])

    def write(inputs: list[Formula], stages: Stages) -> Formula:
        row = stages.store("row", inputs[0])
        mean = reduced("mean", row, chosen, stages) if is_centred else None

        def centred(index: Index) -> Any:
            return row.at(index) - mean.broadcast(index) if mean else row.at(index)

        squares = Formula(x.shape, row.dtype, lambda index: centred(index) * centred(index))
        spread = reduced("mean", squares, chosen, stages)
        one, offset = tirx.const(1, row.dtype), tirx.const(epsilon, row.dtype)
        inverse = Formula(spread.shape, row.dtype, lambda i: one / tirx.sqrt(spread.at(i) + offset))
        scale = stages.store("scale", inverse)

        def at(index: Index) -> Any:
            value = centred(index) * scale.broadcast(index)
            value = value * inputs[1].broadcast(index) if gamma else value
            return value + inputs[-1].broadcast(index) if beta else value

        return Formula(x.shape, row.dtype, at, loads=5)

    name = "layer_norm" if is_centred else "rms_norm"
    return compute(name, "reduction", x.shape, x.dtype, operands, write)


def matmul(a: Tensor, b: Tensor, dtype: str | None = None) -> Tensor:
    """As NumPy's. With a `dtype`, the operands are converted to that as they are read."""
    if a.rank == 1:
        return squeeze(matmul(unsqueeze(a, [0]), b, dtype), [-2 if b.rank > 1 else -1])
    if b.rank == 1:
        return squeeze(matmul(a, unsqueeze(b, [1]), dtype), [-1])
    require_equal(a.shape[-1], b.shape[-2])
    batch, dtype = common_shape([a.shape[:-2], b.shape[:-2]]), dtype or a.dtype
    shape, depth = (*batch, a.shape[-2], b.shape[-1]), b.shape[-2]
    if depth == 0:
        return filled(shape, 0, dtype)

    def write(inputs: list[Formula], stages: Stages) -> Formula:
        left, right = (converted(each, stages.sum_type or working_type(dtype)) for each in inputs)
        k = over(depth, "k")

        def element(x: Formula, outer: Index, *last: Any) -> Any:
            """A batch of one keeps its index, since the search cannot pad past a constant."""
            return (
                x(*outer, *last) if x.shape[:-2] == tuple(batch) else x.broadcast([*outer, *last])
            )

        def total(index: Index) -> Any:
            *outer, row, column = index
            return te.sum(element(left, outer, row, k) * element(right, outer, k, column), k)

        storage = Storage(shape, stages.order_of_sums or tuple(range(len(shape))))
        return stages.store("matmul", Formula(shape, left.dtype, total), storage)

    return compute("matmul", "matmul", shape, dtype, [_batched(x, batch) for x in (a, b)], write)


def _batched(x: Tensor, batch: Sequence[Dim]) -> Tensor:
    pairs = list(zip(x.shape[:-2], batch[len(batch) - x.rank + 2 :], strict=True))
    if all(own in (1, wanted) or sizes.low(own) > 1 for own, wanted in pairs):
        return x
    return expand(x, [*(1 if own == 1 else wanted for own, wanted in pairs), *x.shape[-2:]])


def reduced(operator: str, x: Formula, axes: Collection[int], stages: Stages) -> Formula:
    """The axes stay, with one element, but not in memory: there they would hide the row."""
    order = stages.storage(x.shape).order
    kept = [axis for axis in order if axis not in axes]
    taps = {axis: over(x.shape[axis], f"k{axis}") for axis in order if axis in axes}

    def total(*place: Any) -> Any:
        index = dict(zip(kept, place, strict=False)) | taps
        return _REDUCERS[operator](x.at([index[a] for a in sorted(index)]), list(taps.values()))

    totals = stages.compute(operator, [x.shape[axis] for axis in kept] or [1], total)
    length = sizes.count(x.shape[axis] for axis in axes)

    def at(index: Index) -> Any:
        value = totals(*([index[axis] for axis in kept] or [0]))
        if operator != "mean":
            return value
        if x.dtype not in dtypes.FLOATS:
            return tirx.truncdiv(value, as_number(sizes.maximum(length, 1), x.dtype))
        return value * (tirx.const(1, x.dtype) / as_number(length, x.dtype))

    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    return Formula(shape, x.dtype, at, is_stored=True)


def _extreme(operator: str, x: Formula, axes: Collection[int], stages: Stages) -> Formula:
    x = stages.store("row", x)

    def apply(name: str, term: Term) -> Lookup:
        return reduced(name, Formula(x.shape, x.dtype, lambda i: term(x.at(i))), axes, stages).at

    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    return Formula(shape, x.dtype, _EXTREMES[operator].reduced(apply), is_stored=True)


def _without(x: Formula, axes: Collection[int]) -> Formula:
    kept = [axis for axis in range(len(x.shape)) if axis not in axes]

    def at(index: Index) -> Any:
        return x.at([index[kept.index(a)] if a in kept else 0 for a in range(len(x.shape))])

    return Formula(tuple(x.shape[axis] for axis in kept), x.dtype, at, is_stored=True)


def _of_nothing(operator: str, x: Tensor) -> float:
    if operator not in _EXTREMES:
        return operator == "product"
    if x.is_float:
        return math.inf if operator == "min" else -math.inf
    return np.iinfo(x.dtype).max if operator == "min" else np.iinfo(x.dtype).min
