"""Operators that read an image at places that another tensor gives."""

import functools
import itertools
import math
import operator
from typing import Any

from tvm import tirx

from tunefleet.compiler.extremes import clipped, like
from tunefleet.models import sizes
from tunefleet.models.formulas import Formula, Index, term, unravel, working_type
from tunefleet.models.graph import Tensor, constant
from tunefleet.models.operators.layers import window_of, with_bias
from tunefleet.models.operators.registry import converts
from tunefleet.models.operators.resizing import cubic_weights
from tunefleet.models.operators.source import Source
from tunefleet.models.primitives import actions
from tunefleet.models.primitives import elementwise as op
from tunefleet.models.primitives import movement as move
from tunefleet.models.primitives.reductions import matmul, reduce, summed
from tunefleet.models.sizes import Dim

_TAPS = {"nearest": 1, "linear": 2, "bilinear": 2, "cubic": 4, "bicubic": 4}
_MOST_UNROLLED_TAPS = 8
_FURTHEST = 2.0**29
"""A coordinate is brought within this, so that it fits an index."""


@converts("AffineGrid", "align_corners")
def _affine_grid(source: Source) -> Tensor:
    theta, dtype = source.x, working_type(source.x.dtype)
    shape = [*map(actions.as_length, actions.elements_of(source[1])[2:])]
    columns = []
    for axis, size in enumerate(shape):
        doubled = op.multiply(move.positions(size, dtype), 2)
        if source.get("align_corners"):
            places = op.divide(doubled, move.from_sizes(sizes.maximum(size - 1, 1), dtype))
        else:
            places = op.divide(op.add(doubled, 1), move.from_sizes(size, dtype))
        columns.append(move.expand(move.along(op.subtract(places, 1), axis, len(shape)), shape))
    points = move.stack([*columns[::-1], move.filled(shape, 1, dtype)], -1)
    points = move.reshape(points, [sizes.count(shape), len(shape) + 1])
    grid = matmul(points, move.swap(op.cast(theta, dtype)))
    return op.cast(move.reshape(grid, [theta.shape[0], *shape, len(shape)]), theta.dtype)


@converts(
    "GridSample com.microsoft.GridSample",
    "align_corners",
    mode=_TAPS,
    padding_mode=("zeros", "border", "reflection"),
)
def _grid_sample(source: Source) -> Tensor:
    x, grid, count = source.x, source[1], _TAPS[source.get("mode", "linear")]
    image = x.shape[2:]
    actions.require_equal(grid.shape[0], x.shape[0])
    actions.require_equal(grid.shape[-1], len(image))
    parts = move.split(op.cast(grid, working_type(x.dtype)), -1, [1] * len(image))[::-1]
    tables = [_grid_taps(source, *pair, count) for pair in zip(parts, image, strict=True)]

    def share(index: Index, taps: Index, pixels: Formula, *given: Formula) -> Any:
        batch, channel, *place = index
        firsts, weights = given[: len(image)], given[len(image) :]
        rows = [first(batch, *place, 0) + tap for first, tap in zip(firsts, taps, strict=True)]
        value = _padded_pixel(source, pixels, [batch, channel], rows)
        factors = (weight(batch, *place, tap) for weight, tap in zip(weights, taps, strict=True))
        return value * functools.reduce(operator.mul, factors) if count > 1 else value

    def at(index: Index, *given: Formula) -> Any:
        corners = itertools.product(range(count), repeat=len(image))
        return functools.reduce(operator.add, (share(index, taps, *given) for taps in corners))

    shape, terms = [*x.shape[:2], *grid.shape[1:-1]], count ** len(image)
    operands = x, *itertools.chain(*zip(*tables, strict=True))
    if terms > _MOST_UNROLLED_TAPS:
        return summed("grid_sample", shape, x.dtype, [count] * len(image), share, *operands)
    return move.indexed("grid_sample", shape, x.dtype, at, *operands, copies=terms)


def _grid_taps(source: Source, given: Tensor, size: Dim, count: int) -> tuple[Tensor, Tensor]:
    """Along one axis: the first pixel that each point reads, and the weight of each pixel."""
    shifted = op.add(given, 1)
    if source.get("align_corners"):
        places = op.multiply(op.multiply(shifted, 0.5), move.from_sizes(size - 1, given.dtype))
    else:
        doubled = op.multiply(shifted, move.from_sizes(size, given.dtype))
        places = op.multiply(op.subtract(doubled, 1), 0.5)
    places = op.minimum(op.maximum(places, -_FURTHEST), _FURTHEST)
    if count == 1:
        firsts = op.function("round", places)
    else:
        firsts = op.subtract(op.function("floor", places), count // 2 - 1)
    distance = op.subtract(op.subtract(places, firsts), move.positions(count, given.dtype))
    distance = op.function("abs", distance)
    weights = cubic_weights(distance, -0.75) if count > 2 else op.subtract(1, distance)
    return op.cast(firsts, "int32"), weights


def _padded_pixel(source: Source, pixels: Formula, leading: Index, rows: Index) -> Any:
    mode, image = source.get("padding_mode", "zeros"), pixels.shape[2:]
    if mode == "reflection":
        # The mirror stands in the middle of the last pixel, or else at its edge.
        gap = 0 if source.get("align_corners") else 1
        periods = [term(sizes.maximum(2 * (size - 1 + gap), 1)) for size in image]
        rows = [tirx.min(i % n, n - gap - i % n) for i, n in zip(rows, periods, strict=True)]
    within = [*map(move.inside, rows, image)]
    value = pixels(*leading, *within)
    if mode != "zeros":
        return value
    return tirx.Select(tirx.all(*map(tirx.EQ, rows, within)), value, like(value, 0))


@converts("DeformConv", "dilations group kernel_shape offset_group pads strides")
def _deformable_convolution(source: Source) -> Tensor:
    """Samples a patch for each pixel, and multiplies those by the weights."""
    x, weights, window = source.x, source[1], window_of(source, source[1].shape[2:])
    rank, taps, groups = len(window.size), math.prod(window.size), source.get("group", 1)
    sharing = x.shape[1] // source.get("offset_group", 1)

    def at(index: Index, image: Formula, offsets: Formula, *masks: Formula) -> Any:
        batch, channel, tap, *pixel = index
        own, centres = (
            channel // term(sharing) * taps + tap,
            window.source(pixel, unravel(tap, window.size)),
        )
        places = [
            clipped(offsets(batch, own * rank + n, *pixel), -_FURTHEST, _FURTHEST)
            + centres[n].astype(image.dtype)
            for n in range(rank)
        ]
        total = like(places[0], 0)
        for corner in itertools.product((0, 1), repeat=rank):
            rows = [
                tirx.floor(place) + like(place, n) for place, n in zip(places, corner, strict=True)
            ]
            shares = (like(a, 1) - tirx.abs(a - b) for a, b in zip(places, rows, strict=True))
            value = _padded_pixel(
                source, image, [batch, channel], [row.astype("int32") for row in rows]
            )
            total += functools.reduce(operator.mul, shares, value)
        return total * masks[0](batch, own, *pixel) if masks else total

    operands = x, source[2], *filter(None, [source.operand(4)])
    patches = move.indexed(
        "patches", [*x.shape[:2], taps, *window.counts], x.dtype, at, *operands, copies=2**rank
    )
    depth = weights.shape[1] * taps
    rows = move.reshape(weights, [groups, weights.shape[0] // groups, depth])
    product = matmul(
        rows, move.reshape(patches, [x.shape[0], groups, depth, sizes.count(window.counts)])
    )
    return with_bias(
        move.reshape(product, [x.shape[0], weights.shape[0], *window.counts]), source.operand(3)
    )


def _columns(table: Tensor, count: int) -> list[Tensor]:
    actions.require_equal(table.shape[1], count)
    return move.split(op.cast(table, working_type(table.dtype)), 1, [1] * count)


def _greatest(counts: Tensor) -> Dim:
    """Of these int32 counts, as a size of at least 1."""
    if counts.constant is not None:
        return int(counts.constant.max(initial=1))
    return sizes.maximum(actions.elements_of(reduce("max", counts, range(counts.rank)))[0], 1)


@converts(
    "RoiAlign",
    "output_height output_width sampling_ratio spatial_scale",
    coordinate_transformation_mode=("half_pixel", "output_half_pixel"),
    mode=("avg", "max"),
)
def _roi_align(source: Source) -> Tensor:
    x, batches, is_max = source.x, source[2], source.get("mode") == "max"
    actions.require_equal(batches.shape[0], source[1].shape[0])
    actions.check_indices(batches, x.shape[:1], f"'{source.node.input[2]}' indexes the batch")
    left, top, right, bottom = _columns(source[1], 4)
    bins = source.get("output_height", 1), source.get("output_width", 1)
    rows, columns = _samples(source, top, bottom, bins[0]), _samples(source, left, right, bins[1])

    def share(index: Index, taps: Index, image: Formula, own: Formula, *axes: Formula) -> Any:
        region, channel, *cell = index
        batch = move.wrapped(own(region), x.shape[0])
        pairs = [
            _neighbours(axes[2 * n](region, cell[n], taps[n]), x.shape[2 + n]) for n in range(2)
        ]
        terms = [
            a * b * image(batch, channel, i, j) for (i, a), (j, b) in itertools.product(*pairs)
        ]
        counts = axes[1](region, 0), axes[3](region, 0)
        is_counted, total = tirx.all(*map(operator.lt, taps, counts)), counts[0] * counts[1]
        if not is_max:
            mean = functools.reduce(operator.add, terms) / tirx.max(total, 1).astype(image.dtype)
            return tirx.Select(is_counted, mean, like(mean, 0))
        least = tirx.Select(total > 0, tirx.min_value(image.dtype), like(terms[0], 0))
        return tirx.Select(is_counted, functools.reduce(tirx.max, terms), least)

    shape, taps = [batches.shape[0], x.shape[1], *bins], [rows[0].shape[2], columns[0].shape[2]]
    operands, kind = (x, batches, *rows, *columns), "max" if is_max else "sum"
    return summed("roi_align", shape, x.dtype, taps, share, *operands, operator=kind)


def _samples(source: Source, first: Tensor, last: Tensor, bins: int) -> tuple[Tensor, Tensor]:
    """Along one axis: the places by region, bin and sample, and each region's number of samples."""
    default = "half_pixel" if source.opset >= 16 else "output_half_pixel"
    is_centred = source.get("coordinate_transformation_mode", default) == "half_pixel"
    start, end = (
        op.subtract(op.multiply(each, source.get("spatial_scale", 1)), 0.5 * is_centred)
        for each in (first, last)
    )
    length = op.subtract(end, start)
    step = op.divide(length if is_centred else op.maximum(length, 1), bins)
    if (most := source.get("sampling_ratio", 0)) > 0:
        counts = move.filled(step.shape, most, "int32")
    else:
        counts = op.maximum(op.cast(op.function("ceil", step), "int32"), 0)
        most = _greatest(counts)
    corners = op.add(start, op.multiply(move.positions(bins, step.dtype), step))
    offsets = op.multiply(op.add(move.positions(most, step.dtype), 0.5), step)
    offsets = op.divide(offsets, op.cast(op.maximum(counts, 1), step.dtype))
    return op.add(move.unsqueeze(corners, [2]), move.unsqueeze(offsets, [1])), counts


def _neighbours(place: Any, size: Dim) -> list[tuple[Any, Any]]:
    """The two pixels around a place, with weights that are 0 if it is far outside the image."""
    zero, one, end = like(place, 0), like(place, 1), tirx.Cast(place.ty.dtype, term(size))
    within = tirx.min(tirx.max(place, zero), end - one)
    low, is_near = within.astype("int32"), tirx.all(place >= -one, place <= end)
    part = within - tirx.floor(within)
    weights = (tirx.Select(is_near, weight, zero) for weight in (one - part, part))
    return [(move.inside(low + n, size), weight) for n, weight in enumerate(weights)]


@converts("MaxRoiPool", "pooled_shape spatial_scale")
def _max_roi_pool(source: Source) -> Tensor:
    x, bins, scale = source.x, source.get("pooled_shape"), source.get("spatial_scale", 1)
    batches, *corners = _columns(source[1], 5)
    batches = op.cast(batches, "int64")
    actions.check_indices(batches, x.shape[:1], f"'{source.node.input[1]}' indexes the batch")
    left, top, right, bottom = (
        op.each("round", _half_away, op.multiply(c, scale)) for c in corners
    )
    rows, columns = _bins(top, bottom, bins[0], x.shape[2]), _bins(left, right, bins[1], x.shape[3])

    def pixel(index: Index, taps: Index, image: Formula, own: Formula, *axes: Formula) -> Any:
        region, channel, *cell = index
        starts, lengths = ([axes[2 * n + k](region, cell[n]) for n in range(2)] for k in range(2))
        # A tap beyond its bin reads the bin's last pixel again.
        place = (
            move.inside(starts[n] + tirx.min(taps[n], lengths[n] - 1), x.shape[2 + n])
            for n in range(2)
        )
        value = image(move.wrapped(own(region, 0), x.shape[0]), channel, *place)
        return tirx.Select(tirx.all(lengths[0] > 0, lengths[1] > 0), value, like(value, 0))

    shape, taps = [batches.shape[0], x.shape[1], *bins], [*map(_greatest, (rows[1], columns[1]))]
    operands = x, batches, *rows, *columns
    return summed("max_roi_pool", shape, x.dtype, taps, pixel, *operands, operator="max")


def _half_away(x: Any) -> Any:
    return tirx.trunc(x + tirx.Select(x < like(x, 0), like(x, -0.5), like(x, 0.5)))


def _bins(first: Tensor, last: Tensor, count: int, size: Dim) -> tuple[Tensor, Tensor]:
    """Along one axis, by region and bin: its first pixel, and how many it has."""
    step = op.divide(op.maximum(op.add(op.subtract(last, first), 1), 1), count)

    def edges(offset: int, rounding: str) -> Tensor:
        numbers = constant(range(offset, count + offset), step.dtype)
        places = op.add(op.function(rounding, op.multiply(numbers, step)), first)
        within = op.minimum(op.maximum(places, 0), move.from_sizes(size, step.dtype))
        return op.cast(within, "int32")

    starts = edges(0, "floor")
    return starts, op.subtract(edges(1, "ceil"), starts)
