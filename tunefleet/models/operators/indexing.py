"""Operators that pick or replace elements by index.

A session refuses an index that is out of range. The kernels wrap it around its axis, which takes
care of negative ones, and means that none can reach outside.
"""

import operator
from collections.abc import Sequence
from typing import Any

from tvm import tirx

from tunefleet.compiler.extremes import MAX, MIN
from tunefleet.models import sizes
from tunefleet.models.formulas import Formula, Index, ravel, term
from tunefleet.models.graph import Tensor, constant
from tunefleet.models.operators.registry import converts
from tunefleet.models.operators.source import Source
from tunefleet.models.primitives import actions, routines
from tunefleet.models.primitives import elementwise as op
from tunefleet.models.primitives import movement as move
from tunefleet.models.sizes import Dim

_COMBINATIONS: dict[str, routines.Combine] = {
    "none": lambda _, new: new,
    "add": operator.add,
    "mul": operator.mul,
    "max": lambda *values: MAX.of(values),
    "min": lambda *values: MIN.of(values),
}


def checked_indices(source: Source, limits: Sequence[Dim]) -> Tensor:
    """The second operand, which indexes the first."""
    table, indices = source.node.input[:2]
    actions.check_indices(source[1], limits, f"'{source.origin_of(indices)}' indexes '{table}'")
    return source[1]


def looked_up(source: Source, position: int, indices: Tensor) -> Tensor:
    """Rows of one of the node's operands."""
    table = source[position]
    actions.check_indices(indices, [table.shape[0]], f"'{source.node.input[position]}' is indexed")
    return move.take(table, indices, 0)


@converts("Gather", "axis")
def _gather(source: Source) -> Tensor:
    axis = source.axis(0)
    return move.take(source.x, checked_indices(source, [source.x.shape[axis]]), axis)


@converts("GatherElements", "axis")
def _gather_elements(source: Source) -> Tensor:
    x, axis = source.x, source.axis(0)
    indices = _elementwise_indices(source, axis)

    def at(index: Index, table: Formula, rows: Formula) -> Any:
        return table.at(move.replaced(index, axis, move.wrapped(rows.at(index), x.shape[axis])))

    return move.indexed("gather", indices.shape, x.dtype, at, x, indices)


def _elementwise_indices(source: Source, axis: int) -> Tensor:
    for n, pair in enumerate(zip(source[1].shape, source.x.shape, strict=True)):
        if n != axis:
            actions.require_at_most(*pair)
    return checked_indices(source, [source.x.shape[axis]])


@converts("GatherND", "batch_dims")
def _gather_nd(source: Source) -> Tensor:
    x, skipped = source.x, source.get("batch_dims", 0)
    limits, outer = x.shape[skipped:][: _coordinates_in(source)], source[1].rank - 1
    for pair in zip(x.shape[:skipped], source[1].shape, strict=False):
        actions.require_equal(*pair)

    def at(index: Index, table: Formula, rows: Formula) -> Any:
        place = (move.wrapped(rows(*index[:outer], n), size) for n, size in enumerate(limits))
        return table(*index[:skipped], *place, *index[outer:])

    shape = [*source[1].shape[:-1], *x.shape[skipped + len(limits) :]]
    return move.indexed("gather", shape, x.dtype, at, x, checked_indices(source, limits))


def _coordinates_in(source: Source) -> int:
    count = source[1].shape[-1]
    actions.require_equal(count, sizes.low(count))
    return sizes.low(count)


@converts("Scatter ScatterElements", "axis", reduction=_COMBINATIONS)
def _scatter_elements(source: Source) -> Tensor:
    x, axis = source.x, source.axis(0)
    indices = _elementwise_indices(source, axis)

    def at(index: Index, rows: Formula) -> Any:
        place = move.replaced(index, axis, move.wrapped(rows.at(index), x.shape[axis]))
        return move.as_index(ravel(place, x.shape))

    return _scattered(
        source, move.indexed("positions", indices.shape, "int32", at, indices), x.rank
    )


@converts("ScatterND", reduction=_COMBINATIONS)
def _scatter_nd(source: Source) -> Tensor:
    limits = source.x.shape[: _coordinates_in(source)]
    indices = checked_indices(source, limits)

    def at(index: Index, rows: Formula) -> Any:
        place = [move.wrapped(rows(*index, n), size) for n, size in enumerate(limits)]
        return move.as_index(ravel(place, limits))

    positions = move.indexed("positions", indices.shape[:-1], "int32", at, indices)
    return _scattered(source, positions, len(limits))


def _scattered(source: Source, positions: Tensor, indexed_axes: int) -> Tensor:
    shape, changes = source.x.shape, sizes.count(positions.shape)
    rows, width = sizes.count(shape[:indexed_axes]), sizes.count(shape[indexed_axes:])
    result = routines.scatter(
        move.reshape(source.x, [rows, width]),
        move.reshape(positions, [changes]),
        move.reshape(source[2], [changes, width]),
        _COMBINATIONS[source.get("reduction", "none")],
    )
    return move.reshape(result, shape)


@converts("NonZero")
def _non_zero(source: Source) -> Tensor:
    return _coordinates_of(source.x if source.x.rank else move.reshape(source.x, [1]))


def _coordinates_of(x: Tensor) -> Tensor:
    found = sizes.symbol("", 0, min(sizes.high(sizes.count(x.shape)), sizes.LARGEST))
    return actions.act("nonzero", [x], [Tensor((x.rank, found), "int64")])[0]


@converts("Compress", "axis")
def _compress(source: Source) -> Tensor:
    x, axis, condition = source.x, source.axis(0), source[1]
    if source.get("axis") is None:
        x = move.reshape(x, [sizes.count(x.shape)])
    condition = move.cut(condition, 0, 0, sizes.minimum(condition.shape[0], x.shape[axis]))
    return move.take(x, move.squeeze(_coordinates_of(condition), [0]), axis)


@converts("OneHot", "axis")
def _one_hot(source: Source) -> Tensor:
    """An index outside the depth selects nothing."""
    indices, values, axis = (
        op.cast(source.x, "int64"),
        source[2],
        source.axis(-1, source.x.rank + 1),
    )
    depth = actions.as_length(actions.elements_of(op.cast(source[1], "int64"))[0])
    classes = move.along(move.positions(depth), axis, indices.rank + 1)

    def is_hot(index: Any, own: Any, count: Any) -> Any:
        return tirx.any(tirx.EQ(index, own), tirx.EQ(index + count, own))

    operands = move.unsqueeze(indices, [axis]), classes, move.from_sizes(depth)
    off, on = (move.reshape(move.cut(values, 0, n, 1), ()) for n in (0, 1))
    return op.where(op.each("one_hot", is_hot, *operands, dtype="bool", copies=2), on, off)


@converts("TensorScatter", "axis", mode=("linear", "circular"))
def _tensor_scatter(source: Source) -> Tensor:
    x, new, axis = source.x, source[1], source.axis(-2)
    starts, is_circular = source.operand(2) or constant([0]), source.get("mode") == "circular"
    room = x.shape[axis] - new.shape[axis] + 1
    actions.check_indices(starts, [] if is_circular else [room], "rows are written to a cache")

    def at(index: Index, old: Formula, rows: Formula, firsts: Formula) -> Any:
        row = index[axis] - move.wrapped(firsts.broadcast(index[:1]), x.shape[axis])
        row = move.wrapped(row, x.shape[axis]) if is_circular else row
        written = rows.at(move.replaced(index, axis, move.inside(row, new.shape[axis])))
        return tirx.if_then_else(
            tirx.all(row >= 0, row < term(new.shape[axis])), written, old.at(index)
        )

    return move.indexed("written", x.shape, x.dtype, at, x, new, starts)
