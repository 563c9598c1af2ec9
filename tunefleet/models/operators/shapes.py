"""Operators that make, change or cut shapes."""

from typing import Any

import numpy as np
from tvm import tirx

from tunefleet.models import sizes
from tunefleet.models.formulas import Index, term, working_type
from tunefleet.models.graph import Tensor, constant
from tunefleet.models.operators.registry import converts
from tunefleet.models.operators.source import Source, Value, dtype_named
from tunefleet.models.primitives import actions
from tunefleet.models.primitives import elementwise as op
from tunefleet.models.primitives import movement as move
from tunefleet.models.sizes import LARGEST, Dim

_LARGEST_FILLED_CONSTANT = 1 << 27
_CONSTANT_TYPES = {"float": "float32", "int": "int64"}


@converts("Identity")
def _identity(source: Source) -> Value:
    return source.values[0]


@converts("Constant", "value sparse_value value_float value_floats value_int value_ints")
def _constant(source: Source) -> Tensor:
    ((name, value),) = source.attributes.items()
    return constant(value, _CONSTANT_TYPES.get(name.removeprefix("value_").removesuffix("s")))


@converts("Shape", "start end")
def _shape(source: Source) -> Tensor:
    return move.from_sizes(source.x.shape[source.get("start") : source.get("end")])


@converts("Size")
def _size(source: Source) -> Tensor:
    return move.from_sizes(sizes.count(source.x.shape))


@converts("ConstantOfShape", "value")
def _constant_of_shape(source: Source) -> Tensor:
    shape = [*map(actions.as_length, actions.elements_of(source.x))]
    value = source.get("value", np.zeros(1, "float32")).reshape(())
    if move.is_fixed(shape) and sizes.high(sizes.count(shape)) <= _LARGEST_FILLED_CONSTANT:
        return constant(np.broadcast_to(value, np.array(shape, "int64")))
    return move.expand(constant(value), shape)


@converts("Reshape", "allowzero")
def _reshape(source: Source) -> Tensor:
    x, wanted = source.x, actions.elements_of(source[1])
    total, flags = sizes.count(x.shape), [sizes.is_less(size, 0) for size in wanted]
    for axis, size in enumerate(wanted[: 0 if source.get("allowzero") else x.rank]):
        # One that a shape gave is 0 only for an empty tensor, where it is meant as it stands.
        if size == 0 or flags[axis] != 0 != sizes.high(size) + 1:
            wanted[axis] = sizes.either(sizes.is_equal(size, 0), x.shape[axis], size)
    given = [_unless(flag, size, 1) for flag, size in zip(flags, wanted, strict=True)]
    rest = total // sizes.count(given)
    return move.reshape(x, [_unless(f, n, rest) for f, n in zip(flags, given, strict=True)])


def _unless(flag: Dim, size: Dim, otherwise: Dim) -> Dim:
    return sizes.maximum(sizes.either(flag, otherwise, size), 0)


@converts("Flatten", "axis")
def _flatten(source: Source) -> Tensor:
    shape, axis = source.x.shape, source.get("axis", 1)
    return move.reshape(source.x, [sizes.count(shape[:axis]), sizes.count(shape[axis:])])


@converts("Squeeze", "axes")
def _squeeze(source: Source) -> Tensor:
    shape, axes = source.x.shape, source.integers(1, "axes")
    if not axes:
        axes = [axis for axis, size in enumerate(shape) if size == 1]
        for size in (size for size in shape if size != 1):
            # At a size of 1 the result would have fewer axes.
            actions.require_equal(sizes.is_equal(size, 1), 0)
    return move.squeeze(source.x, axes)


@converts("Unsqueeze", "axes")
def _unsqueeze(source: Source) -> Tensor:
    return move.unsqueeze(source.x, source.integers(1, "axes") or [])


@converts("Transpose", "perm")
def _transpose(source: Source) -> Tensor:
    return move.transpose(source.x, source.get("perm", range(source.x.rank)[::-1]))


@converts("Concat", "axis")
def _concat(source: Source) -> Tensor:
    return move.concat(source.inputs, source.get("axis"))


@converts("Split", "axis num_outputs split")
def _split(source: Source) -> tuple[Tensor, ...]:
    axis, count = source.axis(0), len(source.node.output)
    size, lengths = source.x.shape[axis], source.sizes(1, "split")
    if not lengths:
        part = sizes.ceil_div(size, count)
        lengths = [*[part] * (count - 1), size - part * (count - 1)]
    return tuple(move.split(source.x, axis, [*map(actions.as_length, lengths)]))


@converts("Slice", "axes starts ends")
def _slice(source: Source) -> Tensor:
    x, starts, ends = source.x, source.sizes(1, "starts") or [], source.sizes(2, "ends") or []
    axes, steps = source.sizes(3, "axes") or [*range(len(starts))], source.sizes(4)
    if not move.is_fixed(axes):
        source.stored(3)
    for axis, start, end, step in zip(axes, starts, ends, steps or [1] * len(axes), strict=True):
        size, step = x.shape[sizes.low(axis)], sizes.clamped(step, -LARGEST, LARGEST)
        back = sizes.is_less(step, 0)
        first = sizes.clamped(_from_the_start(start, size), 0, size - back)
        last = sizes.clamped(_from_the_start(end, size), -back, size - back)
        sign = 1 - 2 * back
        length = sizes.maximum(sizes.ceil_div((last - first) * sign, step * sign), 0)
        x = move.cut(x, sizes.low(axis), first, length, step if length != 1 else 1)
    return x


def _from_the_start(position: Dim, size: Dim) -> Dim:
    if isinstance(position, int) and abs(position) >= LARGEST:
        return size if position > 0 else -1
    return position + sizes.is_less(position, 0) * size


@converts("Expand")
def _expand(source: Source) -> Tensor:
    wanted = [*map(actions.as_length, actions.elements_of(source[1]))]
    return move.expand(source.x, op.common_shape([source.x.shape, wanted]))


@converts("Tile")
def _tile(source: Source) -> Tensor:
    x, counts = source.x, [*map(actions.as_length, actions.elements_of(source[1]))]
    shape = [size * count for size, count in zip(x.shape, counts, strict=True)]
    if all(1 in pair for pair in zip(x.shape, counts, strict=True)):
        return move.expand(x, shape)

    def place(index: Index) -> Index:
        triples = zip(index, x.shape, counts, strict=True)
        return [i if count == 1 else i % term(sizes.maximum(size, 1)) for i, size, count in triples]

    return move.viewed("tile", x, shape, place)


@converts("Pad", "pads value", mode=("constant", "edge", "reflect", "wrap"))
def _pad(source: Source) -> Tensor:
    x, given, mode = source.x, source.sizes(1, "pads") or [], source.get("mode", "constant")
    axes = source.integers(3) or range(x.rank)
    widths: list[tuple[Dim, Dim]] = [(0, 0)] * x.rank
    for n, axis in enumerate(axes):
        widths[axis] = given[n], given[n + len(axes)]
        actions.require_at_most(0, x.shape[axis] + given[n] + given[n + len(axes)])
    if mode == "constant":
        value = source.operand(2)
        return move.pad(
            x, widths, value if value and 0 not in value.shape else source.get("value", 0)
        )
    for axis, (before, after) in enumerate(widths):
        if (before, after) != (0, 0):
            cropped = [sizes.maximum(-width, 0) for width in (before, after)]
            actions.require_at_most(1, kept := x.shape[axis] - cropped[0] - cropped[1])
            x = move.cut(x, axis, cropped[0], sizes.maximum(kept, 1))
            x = _continued(x, axis, before + cropped[0], after + cropped[1], mode)
    return x


def _continued(x: Tensor, axis: int, before: Dim, after: Dim, mode: str) -> Tensor:
    size = x.shape[axis]

    def place(index: Index) -> Index:
        i = move.as_index(index[axis] - term(before))
        if mode == "edge":
            i = tirx.max(tirx.min(i, term(size - 1)), 0)
        elif mode == "wrap":
            i %= term(size)
        else:
            period = term(sizes.maximum(2 * size - 2, 1))
            i = tirx.min(i % period, period - i % period)
        return move.replaced(index, axis, i)

    return move.viewed("pad", x, move.replaced(x.shape, axis, before + size + after), place)


@converts("Range", "stash_type")
def _range(source: Source) -> Tensor:
    start, limit, step = (move.reshape(x, ()) for x in source.inputs)
    if all(
        not x.is_float and (x.known is not None or x.constant is not None) for x in source.inputs
    ):
        first, last, stride = (actions.elements_of(x)[0] for x in source.inputs)
        count = -((first - last) // stride)
    else:
        span, wide = (op.cast(x, "float64") for x in (op.subtract(limit, start), step))
        (count,) = actions.elements_of(op.cast(op.function("ceil", op.divide(span, wide)), "int64"))
    dtype = working_type(start.dtype)
    offsets = move.positions(sizes.maximum(count, 0), dtype)
    return op.cast(
        op.add(op.multiply(offsets, op.cast(step, dtype)), op.cast(start, dtype)), start.dtype
    )


@converts("EyeLike", "dtype k")
def _eye_like(source: Source) -> Tensor:
    dtype = dtype_named(source.get("dtype")) if source.get("dtype") else source.x.dtype
    return op.cast(op.compare("eq", _diagonals(source.x), source.get("k", 0)), dtype)


@converts("Trilu", "upper")
def _triangle(source: Source) -> Tensor:
    k = source.operand(1)
    test = "ge" if source.get("upper", 1) else "le"
    is_kept = op.compare(test, _diagonals(source.x), move.reshape(k, ()) if k else 0)
    return op.where(is_kept, source.x, 0)


def _diagonals(x: Tensor) -> Tensor:
    """For each element of a matrix, how far it is above the diagonal."""

    def at(index: Index) -> Any:
        return move.as_index(index[1] - index[0]).astype("int64")

    return move.indexed("diagonals", x.shape[-2:], "int64", at)


@converts("DepthToSpace", "blocksize", mode=("DCR", "CRD"))
def _depth_to_space(source: Source) -> Tensor:
    (batch, depth, height, width), side = source.x.shape, source.get("blocksize")
    channels = depth // side**2

    def place(index: Index) -> Index:
        n, c, y, x = index
        within = y % side * side + x % side
        is_outer = source.get("mode") == "CRD"
        return (
            n,
            c * side**2 + within if is_outer else within * term(channels) + c,
            y // side,
            x // side,
        )

    actions.require_equal(channels * side**2, depth)
    return move.viewed(
        "depth_to_space", source.x, [batch, channels, height * side, width * side], place
    )


@converts("SpaceToDepth", "blocksize", mode=("DCR", "CRD"))
def _space_to_depth(source: Source) -> Tensor:
    (batch, depth, height, width), side = source.x.shape, source.get("blocksize")
    blocks = move.reshape(source.x, [batch, depth, height // side, side, width // side, side])
    order = (0, 1, 3, 5, 2, 4) if source.get("mode") == "CRD" else (0, 3, 5, 1, 2, 4)
    shape = [batch, depth * side**2, height // side, width // side]
    return move.reshape(move.transpose(blocks, order), shape)
