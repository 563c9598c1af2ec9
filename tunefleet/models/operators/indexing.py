"""Conversions of the operators that move elements.

An index wraps around its axis. That takes care of negative ones, and none can reach outside.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from tvm import relax, te
from tvm.relax import op

from tunefleet.models.operators.source import (
    Source,
    dtype_of,
    fixed_shape,
    is_constant,
    is_tensor,
    named_sizes,
)


def gather(source: Source) -> Any:
    if all(map(is_constant, source.inputs)) or not all(map(is_tensor, source.inputs)):
        return source.by_tvm()
    return op.take(*source.inputs, source.attributes.get("axis", 0), mode="wrap")


def gather_elements(source: Source) -> Any:
    axis = source.axis(0)
    return op.gather_elements(source.x, _wrapped(source, lambda _: axis), axis)


def gather_nd(source: Source) -> Any:
    skipped = source.attributes.get("batch_dims", 0)
    return op.gather_nd(source.x, _wrapped(source, lambda i: skipped + i[-1]), skipped)


def scatter_elements(source: Source) -> Any:
    """On flattened tensors: TVM's kernel takes the indices to be as wide as the data."""
    axis = source.axis(0)

    def flat_positions(data: te.Tensor, indices: te.Tensor) -> te.Tensor:
        def position(*index: Any) -> Any:
            total = 0
            for n, (i, size) in enumerate(zip(index, data.shape, strict=True)):
                total = total * size + (indices(*index).astype("int64") % size if n == axis else i)
            return total

        return te.compute(indices.shape, position, "position")

    positions = op.reshape(source.builder.emit_te(flat_positions, *source.inputs[:2]), [-1])

    def scatter(data: Any, updates: Any, reduction: str) -> Any:
        data, updates = (op.reshape(source.builder.normalize(x), [-1]) for x in (data, updates))
        flat = op.scatter_elements(data, positions, updates, 0, reduction)
        return op.reshape(flat, source.x.ty.shape)

    return _scattered(source, scatter)


def scatter_nd(source: Source) -> Any:
    indices = _wrapped(source, lambda index: index[-1])
    return _scattered(source, lambda data, updates, how: op.scatter_nd(data, indices, updates, how))


def _scattered(source: Source, scatter: Callable[[Any, Any, str], Any]) -> Any:
    data, _, updates = source.inputs
    reduction = source.attributes.get("reduction", "none")
    result = scatter(data, updates, "update" if reduction == "none" else reduction)
    if reduction not in ("max", "min") or not source.is_float:
        return result
    flags = [op.astype(op.isnan(x), "int32") for x in (data, updates)]
    nans = scatter(flags[0], flags[1], "add")
    return op.where(op.astype(nans, "bool"), source.number(math.nan), result)


def _wrapped(source: Source, axis_at: Callable[[Any], Any]) -> Any:
    """The second operand, each index within the first one's axis that it counts along."""

    def wrap(data: te.Tensor, indices: te.Tensor) -> te.Tensor:
        def at(*index: Any) -> Any:
            axis, size = axis_at(index), data.shape[0]
            for n, other in enumerate(data.shape):
                size = te.if_then_else(axis == n, other, size)
            return indices(*index).astype("int64") % size

        return te.compute(indices.shape, at, "wrapped")

    return source.builder.emit_te(wrap, *source.inputs[:2])


def compress(source: Source) -> Any:
    """TVM would read past the data if the condition is the longer."""
    axis, condition = source.attributes.get("axis"), source.inputs[1]
    sizes = source.x.ty.shape.values
    size = math.prod(sizes) if axis is None else sizes[axis]
    return source.by_tvm(source.x, op.strided_slice(condition, [0], [0], [size]))


def one_hot(source: Source) -> Any:
    """TVM forgets the type of the values. An index outside the depth selects nothing."""
    indices, _, values = source.inputs
    stored, rank = source.stored(1), indices.ty.ndim + 1
    assert stored is not None
    depth, axis = int(stored.item()), source.attributes.get("axis", -1) % rank
    classes = np.arange(depth).reshape(-1, *[1] * (rank - 1 - axis))
    index = source.builder.normalize(op.expand_dims(op.astype(indices, "int64"), axis))
    hot = op.logical_or(*(op.equal(index, relax.const(classes - n, "int64")) for n in (0, depth)))
    on, off = (op.take(values, relax.const(n, "int64"), 0, "wrap") for n in (1, 0))
    return op.where(hot, on, off)


def expand(source: Source) -> Any:
    """A size of 1 in a shape that only the run knows keeps the input's own size."""
    wanted = source.inputs[1]
    if is_constant(wanted) or not all(map(is_tensor, source.inputs)):
        return source.by_tvm()
    own, (count,) = source.shape, fixed_shape(wanted) or ()
    if count < len(own):
        wanted = op.concat([relax.const([1] * (len(own) - count), "int64"), wanted])
    sizes = relax.const([1] * (count - len(own)) + list(own), "int64")
    ones = op.equal(wanted, relax.const(1, "int64"))
    return source.by_tvm(source.x, op.where(ones, sizes, wanted))


def constant_of_shape(source: Source) -> Any:
    """TVM compiles it only if each size has a name."""
    shape = source.x
    if is_constant(shape) or isinstance(shape, relax.ShapeExpr):
        return source.by_tvm()
    shape = source.builder.normalize(op.tensor_to_shape(shape)) if is_tensor(shape) else shape
    sizes = named_sizes(shape.ty.ndim)
    source.builder.match_cast(shape, relax.ShapeType(sizes))
    return source.by_tvm(relax.ShapeExpr(sizes))


def pad(source: Source) -> Any:
    """TVM cannot crop, take a value that is no constant, or go around the input twice."""
    stored, axes, rank = source.stored(1), source.stored(3), source.x.ty.ndim
    widths = np.zeros((2, rank), "int64")
    given = source.attributes["pads"] if stored is None else stored
    widths[:, slice(None) if axes is None else axes] = np.reshape(given, (2, -1))
    mode, value = source.attributes.get("mode", "constant"), source.operand(2)
    if mode == "constant" and widths.min() >= 0 and (value is None or is_constant(value)):
        return source.by_tvm()
    value = source.setting("value", 0) if value is None else op.reshape(value, ())
    result = source.x
    for axis, (size, (before, after)) in enumerate(zip(source.shape, widths.T, strict=True)):
        if before or after:
            kept = np.arange(max(-before, 0), size - max(-after, 0))
            options = {"constant_values": -1} if mode == "constant" else {}
            rows = np.pad(kept, (max(before, 0), max(after, 0)), mode, **options)
            result = take_or(result, rows, axis, rank, value)
    return result


def take_or(x: Any, rows: Any, axis: int, rank: int, otherwise: Any) -> Any:
    """These positions along an axis, and another value where one is negative."""
    taken = op.take(x, relax.const(np.maximum(rows, 0), "int64"), axis, mode="wrap")
    if rows.min() >= 0:
        return taken
    return op.where(along(rows >= 0, axis, rank), taken, otherwise)


def along(values: Any, axis: int, rank: int) -> Any:
    return relax.const(values.reshape(-1, *[1] * (rank - 1 - axis)), str(values.dtype))


def split(source: Source) -> Any:
    """As slices, each of which can join its reader's kernel."""
    count, stored = len(source.node.output), source.stored(1)
    sizes = source.attributes.get("split") if stored is None else stored.tolist()
    if not sizes and fixed_shape(source.x) is None:
        return source.by_tvm()
    axis = source.attributes.get("axis", 0)
    parts = _slices(source.x, axis, sizes or [math.ceil(source.shape[axis] / count)] * count)
    return relax.Tuple(parts)


def split_to_sequence(source: Source) -> Any:
    """TVM makes the parts equal, where only the last should be shorter."""
    axis, stored = source.axis(0), source.stored(1)
    given = 1 if stored is None else stored.tolist()
    sizes = given if isinstance(given, list) else [given] * math.ceil(source.shape[axis] / given)
    parts = _slices(source.x, axis, sizes)
    if stored is None and not source.attributes.get("keepdims", 1):
        parts = [op.squeeze(part, [axis]) for part in parts]
    return relax.Tuple(parts)


def _slices(x: Any, axis: int, sizes: list[int]) -> list[Any]:
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [op.strided_slice(x, [axis], [start], [end]) for start, end in bounds]


def sequence_insert(source: Source) -> Any:
    """TVM puts it one place too late if the position is negative."""
    items, position = list(source.x), source.stored(2)
    items.insert(len(items) if position is None else int(position.item()), source.inputs[1])
    return relax.Tuple(items)


def max_unpool(source: Source) -> Any:
    values, indices = source.inputs[:2]
    kernel, stored = np.array(source.attributes["kernel_shape"]), source.stored(2)
    pads = np.reshape(source.attributes.get("pads", [0, 0] * len(kernel)), (2, -1)).sum(0)
    sizes = (np.array(source.shape[2:]) - 1) * source.attributes.get("strides", 1) + kernel - pads
    shape = [*source.shape[:2], *sizes.tolist()] if stored is None else stored.tolist()
    count = math.prod(shape)
    positions = op.floor_mod(op.reshape(indices, [-1]), relax.const(count, dtype_of(indices)))
    flat = op.scatter_elements(op.zeros([count], source.dtype), positions, op.reshape(values, [-1]))
    return op.reshape(flat, shape)
