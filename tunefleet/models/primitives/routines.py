"""Kernels whose elements depend on the order in which they are computed."""

from collections.abc import Callable, Sequence
from typing import Any

from tvm import tirx

from tunefleet.models import sizes
from tunefleet.models.formulas import working_type
from tunefleet.models.graph import Tensor
from tunefleet.models.primitives.actions import routine
from tunefleet.models.primitives.elementwise import cast
from tunefleet.models.primitives.movement import reshape

Combine = Callable[[Any, Any], Any]


def running(x: Tensor, axis: int, combine: Combine, start: int, is_exclusive: bool) -> Tensor:
    """Each element combined with those before it, or only those before it."""
    dtype, extents = working_type(x.dtype), free_sizes(3)
    given, totals = (tirx.decl_buffer(extents, dtype, name) for name in ("x", "y"))

    def step(outer: Any, n: Any, inner: Any) -> Any:
        first = tirx.const(start, dtype) if is_exclusive else given[outer, 0, inner]
        later = combine(totals[outer, n - 1, inner], given[outer, n - int(is_exclusive), inner])
        return tirx.BufferStore(totals, tirx.if_then_else(n > 0, later, first), [outer, n, inner])

    shape = sizes.count(x.shape[:axis]), x.shape[axis], sizes.count(x.shape[axis + 1 :])
    function = function_of([given, totals], loops(extents, step))
    (result,) = routine(
        "running", function, [reshape(cast(x, dtype), shape)], [Tensor(shape, dtype)]
    )
    return cast(reshape(result, x.shape), x.dtype)


def scatter(rows: Tensor, positions: Tensor, updates: Tensor, combine: Combine) -> Tensor:
    """A copy of a matrix, with each row of `updates` combined in turn with the row at its position.

    The positions are int32, and must be inside the matrix.
    """
    count, width, changes = free_sizes(3)
    given, result = (tirx.decl_buffer((count, width), rows.dtype, name) for name in ("x", "y"))
    places = tirx.decl_buffer((changes,), "int32", "positions")
    values = tirx.decl_buffer((changes, width), rows.dtype, "updates")

    def update(n: Any, column: Any) -> Any:
        place = [places[n].astype("int64"), column]
        return tirx.BufferStore(result, combine(result[*place], values[n, column]), place)

    copy = loops((count, width), lambda *i: tirx.BufferStore(result, given[*i], [*i]))
    body = tirx.SeqStmt([copy, loops((changes * tirx.min(count, 1), width), update)])
    function = function_of([given, places, values, result], body)
    return routine(
        "scatter", function, [rows, positions, updates], [Tensor(rows.shape, rows.dtype)]
    )[0]


def free_sizes(count: int) -> list[Any]:
    return [tirx.Var("size", "int64") for _ in range(count)]


def loops(extents: Sequence[Any], body: Callable[..., Any]) -> Any:
    index = [tirx.Var("i", "int64") for _ in extents]
    statement = body(*index)
    for i, extent in reversed([*zip(index, extents, strict=True)]):
        statement = tirx.For(i, tirx.const(0, "int64"), extent, tirx.ForKind.SERIAL, statement)
    return statement


def function_of(parameters: Sequence[Any], body: Any) -> tirx.PrimFunc:
    return tirx.PrimFunc([*parameters], body).with_attr("s_tir", True)
