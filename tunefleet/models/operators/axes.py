"""Operators that work along axes: reductions, softmaxes, running sums and orderings."""

import operator
from collections.abc import Callable
from typing import Any

import ml_dtypes
from tvm import tirx

from tunefleet.compiler.extremes import clipped, is_number
from tunefleet.models import sizes
from tunefleet.models.formulas import Formula, Index, as_number
from tunefleet.models.graph import Tensor
from tunefleet.models.operators.registry import converts
from tunefleet.models.operators.source import Source
from tunefleet.models.primitives import actions, routines
from tunefleet.models.primitives import elementwise as op
from tunefleet.models.primitives import movement as move
from tunefleet.models.primitives.reductions import reduce, softmax

_REDUCTION = "axes keepdims noop_with_empty_axes"


def _magnitude(x: Tensor) -> Tensor:
    return op.each("abs", tirx.abs, x, copies=3)


def _square(x: Tensor) -> Tensor:
    return op.multiply(x, x)


def _of_float(name: str) -> Callable[[Tensor], Tensor]:
    return lambda x: op.cast(op.function(name, x if x.is_float else op.cast(x, "float64")), x.dtype)


_Step = Callable[[Tensor], Tensor] | None
_REDUCTIONS: dict[str, tuple[_Step, str, _Step]] = {
    "ReduceL1": (_magnitude, "sum", None),
    "ReduceL2": (_square, "sum", _of_float("sqrt")),
    "ReduceLogSum": (None, "sum", _of_float("log")),
    "ReduceMax": (None, "max", None),
    "ReduceMean": (None, "mean", None),
    "ReduceMin": (None, "min", None),
    "ReduceProd": (None, "product", None),
    "ReduceSum": (None, "sum", None),
    "ReduceSumSquare": (_square, "sum", None),
}


@converts(" ".join(_REDUCTIONS), _REDUCTION)
def _reduction(source: Source) -> Tensor:
    """With no axes to reduce, the steps before and after the reduction still apply."""
    before, name, after = _REDUCTIONS[source.node.op_type]
    x = before(source.x) if before else source.x
    total = reduce(name, x, _reduced_axes(source), source.get("keepdims", 1))
    return after(total) if after else total


@converts("ReduceLogSumExp", _REDUCTION)
def _reduce_log_sum_exp(source: Source) -> Tensor:
    if not (axes := _reduced_axes(source)):
        return source.x
    x = source.x if source.x.is_float else op.cast(source.x, "float64")
    peak, rest = _log_sum_exp(x, axes)
    result = op.cast(op.add(rest, peak), source.x.dtype)
    return result if source.get("keepdims", 1) else move.squeeze(result, axes)


def _log_sum_exp(x: Tensor, axes: list[int]) -> tuple[Tensor, Tensor]:
    """As a peak, and what to add to that. An infinite peak must not be taken from itself."""
    largest = float(ml_dtypes.finfo(x.dtype).max)
    peak = op.each(
        "clip", lambda v: clipped(v, -largest, largest), reduce("max", x, axes), copies=4
    )
    return peak, _log_of_summed_exp(op.subtract(x, peak), axes)


def _log_of_summed_exp(x: Tensor, axes: list[int]) -> Tensor:
    return op.function("log", reduce("sum", op.function("exp", x), axes))


def _reduced_axes(source: Source) -> list[int]:
    axes = source.integers(1, "axes") or []
    return axes if axes or source.get("noop_with_empty_axes") else [*range(source.x.rank)]


def _row_axes(source: Source) -> list[int]:
    """Before opset 13, a row has all the axes from the one that is named."""
    return [source.axis(-1)] if source.opset >= 13 else [*range(source.axis(1), source.x.rank)]


@converts("Softmax", "axis")
def _softmax(source: Source) -> Tensor:
    return softmax(source.x, _row_axes(source))


@converts("LogSoftmax", "axis")
def _log_softmax(source: Source) -> Tensor:
    axes = _row_axes(source)
    lowered = op.subtract(source.x, reduce("max", source.x, axes))
    return op.subtract(lowered, _log_of_summed_exp(lowered, axes))


@converts("Hardmax", "axis")
def _hardmax(source: Source) -> Tensor:
    shape, axes = source.x.shape, _row_axes(source)
    length = sizes.count(shape[axis] for axis in axes)
    rows = move.reshape(source.x, [*shape[: axes[0]], length, *shape[axes[-1] + 1 :]])
    places = move.along(move.positions(length), axes[0], rows.rank)
    is_peak = op.compare("eq", places, position_of("max", rows, axes[0]))
    return move.reshape(op.cast(is_peak, rows.dtype), shape)


@converts("ArgMax ArgMin", "axis keepdims select_last_index")
def _arg_extreme(source: Source) -> Tensor:
    name, axis = source.node.op_type.removeprefix("Arg").lower(), source.axis(0)
    found = position_of(name, source.x, axis, bool(source.get("select_last_index")))
    return found if source.get("keepdims", 1) else move.squeeze(found, [axis])


def position_of(extreme: str, x: Tensor, axis: int, takes_last: bool = False) -> Tensor:
    """Of the first NaN, or else of the first extreme. The axis stays, with one element."""

    def candidate(index: Index, values: Formula, peaks: Formula) -> Any:
        value, zero = values.at(index), tirx.const(0, "int32")
        size = as_number(x.shape[axis], "int32")
        delay = tirx.Select(tirx.EQ(value, peaks.broadcast(index)), zero, size)
        delay = tirx.Select(is_number(value), delay, zero) if x.is_float else delay
        return move.as_index(index[axis]) + (-delay if takes_last else delay)

    peaks = reduce(extreme, x, [axis])
    candidates = move.indexed("position", x.shape, "int32", candidate, x, peaks, copies=2)
    return op.cast(reduce("max" if takes_last else "min", candidates, [axis]), "int64")


@converts("CumSum CumProd", "exclusive reverse")
def _running_total(source: Source) -> Tensor:
    (axis,) = source.integers(1) or [0]
    combine, start = (operator.add, 0) if source.node.op_type == "CumSum" else (operator.mul, 1)
    x = move.flip(source.x, axis) if source.get("reverse") else source.x
    totals = routines.running(x, axis % x.rank, combine, start, bool(source.get("exclusive")))
    return move.flip(totals, axis) if source.get("reverse") else totals


@converts("TopK", "axis k largest", sorted=(1,))
def _top_k(source: Source) -> tuple[Tensor, ...]:
    x, axis = source.x, source.axis(-1)
    k = source.get("k") if source.operand(1) is None else actions.elements_of(source[1])[0]
    actions.require_at_most(k := actions.as_length(k), x.shape[axis])
    outputs = [Tensor(tuple(move.replaced(x.shape, axis, k)), t) for t in (x.dtype, "int64")]
    return tuple(actions.act("top_k", [x], outputs, axis, k, source.get("largest", 1)))


@converts("Unique", "axis sorted")
def _unique(source: Source) -> tuple[Tensor, ...]:
    x, axis = source.x, source.axis(0)
    if source.get("axis") is None:
        x = move.reshape(x, [sizes.count(x.shape)])
    length = x.shape[axis]
    distinct = sizes.symbol("", min(sizes.low(length), 1), sizes.high(length))
    outputs = [Tensor(tuple(move.replaced(x.shape, axis, distinct)), x.dtype)]
    outputs += [Tensor((size,), "int64") for size in (distinct, length, distinct)]
    return tuple(actions.act("unique", [x], outputs, axis, source.get("sorted", 1)))


@converts("LpNormalization", "axis", p=(1, 2))
def _lp_normalization(source: Source) -> Tensor:
    x, axes = source.x, [source.axis(-1)]
    if source.get("p", 2) == 1:
        norm = reduce("sum", _magnitude(x), axes)
    else:
        norm = op.function("sqrt", reduce("sum", _square(x), axes))
    return op.where(op.compare("eq", norm, 0), 0, op.divide(x, norm))
