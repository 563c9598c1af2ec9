"""Primitives that only move elements. On constants they are done at once, mostly without a copy."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from tvm import tirx

from tunefleet.core.tensors import Array
from tunefleet.models import sizes
from tunefleet.models.formulas import (
    Formula,
    Index,
    Stages,
    as_number,
    ravel,
    select,
    term,
    unravel,
    working_type,
)
from tunefleet.models.graph import Computed, Tensor, compute, constant
from tunefleet.models.primitives.actions import require_equal
from tunefleet.models.sizes import Dim, Shape

_LARGEST_SPREAD_CONSTANT = 4096
"""In elements. A larger one is broadcast by the kernels that read it."""


def indexed(
    name: str,
    shape: Sequence[Dim],
    dtype: str,
    at: Callable[..., Any],
    *inputs: Tensor,
    copies: int = 1,
) -> Tensor:
    """Any formula: `at(index, *inputs)` reads each input by calling it with an index.

    It must stay inside the inputs whatever they hold. `copies` says how often it reads one.
    """

    def write(operands: list[Formula], stages: Stages) -> Formula:
        given = [shared(x, shape, stages, copies) for x in operands]
        loads = copies * sum(x.loads for x in given)
        return Formula(tuple(shape), working_type(dtype), lambda i: at(i, *given), loads)

    return compute(name, "movement", shape, dtype, inputs, write, copies)


def shared(x: Formula, shape: Sequence[Dim], stages: Stages, reads: int = 1) -> Formula:
    """Stored, if a reader of this shape would otherwise compute its elements again and again."""
    is_repeated = sizes.usual(sizes.count(x.shape)) < reads * sizes.usual(sizes.count(shape))
    return stages.store("shared", x) if is_repeated and x.loads and x.shape else x


def viewed(
    name: str, x: Tensor, shape: Sequence[Dim], source: Callable[[Index], Index], detail: Any = None
) -> Tensor:
    """Each element is one of `x`, at an index that costs next to nothing."""

    def write(operands: list[Formula], stages: Stages) -> Formula:
        own = shared(operands[0], shape, stages)
        return Formula(
            tuple(shape), own.dtype, lambda i: own.at(source(i)), own.loads, own.is_stored
        )

    return compute(name, "movement", shape, x.dtype, [x], write, detail=detail)


def from_sizes(values: Any, dtype: str = "int64") -> Tensor:
    """A tensor of these sizes, in an array or in nested lists."""
    known = np.array(values, object)
    if all(isinstance(size, int) for size in known.flat):
        return constant(known.astype("int64").astype(dtype))

    def at(index: Index) -> Any:
        cases = [as_number(size, working_type(dtype)) for size in known.flat]
        return select(ravel(index, known.shape), cases)

    made = indexed("sizes", known.shape, dtype, at)
    made.known = None if made.is_float else known
    return made


def positions(size: Dim, dtype: str = "int64") -> Tensor:
    if isinstance(size, int) and size <= _LARGEST_SPREAD_CONSTANT:
        return constant(np.arange(size), dtype)
    return indexed("range", [size], dtype, lambda i: as_index(i[0]).astype(working_type(dtype)))


def as_index(position: Any) -> Any:
    """An index is a Python number along an axis of one element."""
    return tirx.const(position, "int32") if isinstance(position, int) else position


def reshape(x: Tensor, shape: Sequence[Dim]) -> Tensor:
    if x.shape == (shape := tuple(shape)):
        return x
    require_equal(sizes.count(x.shape), sizes.count(shape))
    if x.constant is not None and is_fixed(shape):
        return constant(x.constant.reshape(np.array(shape, "int64")))
    if isinstance(x.producer, Computed) and x.producer.kind == "reshape":
        return reshape(x.producer.inputs[0], shape)

    def source(index: Index) -> Index:
        found: list[Any] = []
        for before, after in matching_axes(x.shape, shape):
            found += unravel(ravel(index[after], shape[after]), x.shape[before])
        return found

    def write(operands: list[Formula], _: Stages) -> Formula:
        (own,) = operands
        return Formula(shape, own.dtype, lambda i: own.at(source([*i])), own.loads, own.is_stored)

    return compute("reshape", "reshape", shape, x.dtype, [x], write)


def matching_axes(before: Shape, after: Shape) -> Iterator[tuple[slice, slice]]:
    """The shortest runs of axes that hold the same elements in both shapes."""
    totals = {sizes.count(after[:n]): n for n in range(len(after) + 1)}
    cuts = [(m, totals[c]) for m in range(len(before)) if (c := sizes.count(before[:m])) in totals]
    for start, end in itertools.pairwise([(0, 0), *cuts, (len(before), len(after))]):
        yield slice(start[0], end[0]), slice(start[1], max(start[1], end[1]))


def unsqueeze(x: Tensor, axes: Sequence[int]) -> Tensor:
    rank, rest = x.rank + len(axes), iter(x.shape)
    added = {axis % rank for axis in axes}
    return reshape(x, [1 if axis in added else next(rest) for axis in range(rank)])


def squeeze(x: Tensor, axes: Sequence[int]) -> Tensor:
    dropped = {axis % x.rank for axis in axes}
    return reshape(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])


def along(x: Tensor, axis: int, rank: int) -> Tensor:
    """A vector, shaped to broadcast along one axis of a tensor of this rank."""
    return reshape(x, [sizes.count(x.shape), *[1] * (rank - 1 - axis % rank)])


def transpose(x: Tensor, axes: Sequence[int]) -> Tensor:
    order = tuple(axis % x.rank for axis in axes)
    if x.constant is not None:
        return constant(x.constant.transpose(order))
    if inner := axes_of(x):
        assert x.producer is not None
        return transpose(x.producer.inputs[0], [inner[axis] for axis in order])
    if order == tuple(range(x.rank)):
        return x
    shape = [x.shape[axis] for axis in order]
    return viewed(
        "transpose", x, shape, lambda i: [i[order.index(a)] for a in range(x.rank)], order
    )


def axes_of(x: Tensor) -> tuple[int, ...] | None:
    """If it is the result of a transpose."""
    node = x.producer
    return node.detail if isinstance(node, Computed) and node.name == "transpose" else None


def swap(x: Tensor, first: int = -1, second: int = -2) -> Tensor:
    order = list(range(x.rank))
    order[first], order[second] = order[second], order[first]
    return transpose(x, order)


def cut(x: Tensor, axis: int, start: Dim, length: Dim, step: Dim = 1) -> Tensor:
    """So many elements along an axis, all of which must be inside it."""
    axis %= x.rank
    if (start, length, step) == (0, x.shape[axis], 1):
        return x
    if x.constant is not None and isinstance(start, int) and is_fixed([length, step]):
        chosen = (*[slice(None)] * axis, slice(start, None, sizes.low(step)))
        return constant(x.constant[chosen][(*chosen[:-1], slice(sizes.low(length)))])

    def source(index: Index) -> Index:
        return replaced(index, axis, index[axis] * term(step) + term(start))

    return viewed("slice", x, replaced(x.shape, axis, length), source)


def take_one(x: Tensor, axis: int, position: Dim) -> Tensor:
    """Without that axis."""
    return squeeze(cut(x, axis, position, 1), [axis])


def split(x: Tensor, axis: int, lengths: Sequence[Dim]) -> list[Tensor]:
    starts = [*itertools.accumulate(lengths, initial=0)]
    require_equal(starts[-1], x.shape[axis])
    return [cut(x, axis, start, length) for start, length in zip(starts, lengths, strict=False)]


def flip(x: Tensor, axis: int) -> Tensor:
    return cut(x, axis, x.shape[axis] - 1, x.shape[axis], -1)


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    axis %= parts[0].rank
    kept = [x for x in parts if x.shape[axis] != 0] or [parts[0]]
    for part in kept[1:]:
        for n, pair in enumerate(zip(kept[0].shape, part.shape, strict=True)):
            if n != axis:
                require_equal(*pair)
    if len(kept) == 1:
        return kept[0]
    if len(stored := [x.constant for x in kept if x.constant is not None]) == len(kept):
        return constant(np.concatenate(stored, axis))
    starts = [*itertools.accumulate((x.shape[axis] for x in kept), initial=0)]

    def among(index: Index, given: Sequence[Formula], first: int) -> Any:
        if len(given) == 1:
            return given[0].at(replaced(index, axis, index[axis] - term(starts[first])))
        half = len(given) // 2
        halves = among(index, given[:half], first), among(index, given[half:], first + half)
        return tirx.if_then_else(as_index(index[axis]) < term(starts[first + half]), *halves)

    shape = tuple(replaced(kept[0].shape, axis, starts[-1]))

    def write(given: list[Formula], _: Stages) -> Formula:
        loads = sum(x.loads for x in given)
        return Formula(shape, given[0].dtype, lambda index: among(index, given, 0), loads)

    return compute("concat", "movement", shape, kept[0].dtype, kept, write, detail=axis)


def stack(parts: Sequence[Tensor], axis: int) -> Tensor:
    return concat([unsqueeze(x, [axis]) for x in parts], axis)


def expand(x: Tensor, shape: Sequence[Dim]) -> Tensor:
    """Each of its sizes must be the shape's or 1, though only a run may know which."""
    if x.shape == (shape := tuple(shape)):
        return x
    is_small = is_fixed(shape) and sizes.high(sizes.count(shape)) <= _LARGEST_SPREAD_CONSTANT
    if x.constant is not None and is_small:
        return constant(np.broadcast_to(x.constant, np.array(shape, "int64")).copy())

    def source(index: Index) -> Index:
        aligned = zip(index[::-1], x.shape[::-1], shape[::-1], strict=False)
        return [
            0 if own == 1 else i if own == wanted else tirx.min(as_index(i), term(own - 1))
            for i, own, wanted in aligned
        ][::-1]

    return viewed("expand", x, shape, source)


def filled(shape: Sequence[Dim], value: float, dtype: str) -> Tensor:
    return expand(constant(value, dtype), shape)


def take(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """An index wraps around its axis. That takes care of negative ones."""
    axis %= x.rank
    size, end = x.shape[axis], axis + indices.rank
    if (stored := indices.constant) is not None and stored.size == 1 and sizes.low(size) > 0:
        position = int(stored.item())
        if -sizes.low(size) <= position < sizes.low(size):
            single = cut(x, axis, position + size * (position < 0), 1)
            return reshape(single, [*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]])
    if x.constant is not None and stored is not None:
        return constant(np.take(x.constant, stored, axis, mode="wrap"))

    def at(index: Index, table: Formula, rows: Formula) -> Any:
        return table(*index[:axis], wrapped(rows.at(index[axis:end]), size), *index[end:])

    shape = [*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]]
    return indexed("take", shape, x.dtype, at, x, indices)


def wrapped(position: Any, size: Dim) -> Any:
    """An index from a tensor, brought inside an axis."""
    return (position.astype("int64") % as_number(sizes.maximum(size, 1), "int64")).astype("int32")


def inside(position: Any, size: Dim) -> Any:
    """The nearest index that an axis has."""
    return tirx.max(tirx.min(as_index(position), term(size - 1)), 0)


def pad(x: Tensor, widths: Sequence[tuple[Dim, Dim]], value: Tensor | float = 0) -> Tensor:
    """With a single value, before and after each axis. A negative width crops."""
    value = reshape(value, ()) if isinstance(value, Tensor) else constant(value, x.dtype)
    flat = [width for pair in widths for width in pair]
    if all(width == 0 for width in flat):
        return x
    if x.constant is not None and value.constant is not None and is_fixed(flat):
        margins: Array = np.array(widths, "int64")
        if margins.min() >= 0:
            return constant(np.pad(x.constant, margins, constant_values=value.constant))

    def at(index: Index, own: Formula, outside: Formula) -> Any:
        source = [as_index(i - term(pair[0])) for i, pair in zip(index, widths, strict=True)]
        inside = []
        for i, size, (before, after) in zip(source, x.shape, widths, strict=True):
            inside += [i >= 0] * (sizes.high(before) > 0)
            inside += [i < term(size)] * (sizes.high(after) > 0)
        read = own.at(source)
        return tirx.if_then_else(tirx.all(*inside), read, outside()) if inside else read

    shape = [size + a + b for size, (a, b) in zip(x.shape, widths, strict=True)]
    if 0 in x.shape:
        return expand(value, shape)
    return indexed("pad", shape, x.dtype, at, x, value)


def replaced(items: Sequence[Any], position: int, item: Any) -> list[Any]:
    return [*items[:position], item, *items[position + 1 :]]


def is_fixed(shape: Sequence[Dim]) -> bool:
    return all(isinstance(size, int) for size in shape)
