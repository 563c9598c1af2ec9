"""Resize and Upsample, one axis at a time, from tables of positions and weights.

The tables are tensors, so they are stored where the sizes are fixed, and computed where they vary.
"""

import functools
import math
import operator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from tvm import tirx

from tunefleet.models import sizes
from tunefleet.models.formulas import Formula, Index
from tunefleet.models.graph import Computed, Tensor, Unsupported, constant
from tunefleet.models.operators.registry import converts
from tunefleet.models.operators.source import Source
from tunefleet.models.primitives import actions
from tunefleet.models.primitives import elementwise as op
from tunefleet.models.primitives import movement as move
from tunefleet.models.primitives.reductions import reduce, summed
from tunefleet.models.sizes import Dim

_CROP = "tf_crop_and_resize"
_CENTRED = ("half_pixel", "pytorch_half_pixel", "half_pixel_symmetric")
_MAPPINGS = (*_CENTRED, "align_corners", "asymmetric", "tf_half_pixel_for_nn", _CROP)
_FIRST_MODERN_OPSET = 11
_LARGEST_EXACT_FRACTION = 256
"""A size times such a fraction needs no rounding in float32."""


@dataclass(frozen=True)
class _Axis:
    number: int
    size: Dim
    resized: Dim
    scale: Tensor
    """In float32, like all coordinates here: it decides which of two equally near pixels wins."""

    @property
    def factor(self) -> float | None:
        return None if self.scale.constant is None else float(self.scale.constant)


@converts(
    "Resize Upsample",
    "antialias axes cubic_coeff_a exclude_outside extrapolation_value scales",
    coordinate_transformation_mode=_MAPPINGS,
    keep_aspect_ratio_policy=("stretch", "not_larger", "not_smaller"),
    mode=("nearest", "linear", "cubic"),
    nearest_mode=("round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
)
def _resize(source: Source) -> Tensor:
    x, axes, mapping = source.x, _axes(source), _mapping(source)
    is_nearest = source.get("mode", "nearest") == "nearest"
    if not is_nearest and not x.is_float:
        raise Unsupported(f"it interpolates {x.dtype} values; cast them to float first")
    # onnxruntime copies a tensor whose shape stays, whatever the scales are.
    flags = [sizes.is_equal(axis.size, axis.resized) for axis in axes]
    stays = functools.reduce(sizes.minimum, [int(mapping != _CROP), *flags])
    if stays == 1:
        return x
    if is_nearest and all(_repeats(source, axis) for axis in axes):
        return _repeated(x, {axis.number: int(axis.factor or 1) for axis in axes})
    # The last axis is the costly one, so it goes first, while an enlarged image is still small.
    for axis in sorted(axes, key=lambda axis: -axis.number):
        region = _region(source, axes.index(axis), len(axes))
        if axis.factor == 1 and axis.size == axis.resized and region is None:
            continue
        if stays != 0 and not (axis.factor or 0.5).is_integer():
            axis = replace(axis, scale=op.where(move.from_sizes(stays, "bool"), 1, axis.scale))
        places = _places(axis, mapping, region)
        x = (_nearest if is_nearest else _interpolated)(source, x, axis, places)
        if region is not None:
            is_inside = op.compare("eq", places, _within(places, axis.size))
            outside = source.get("extrapolation_value", 0)
            x = op.where(move.along(is_inside, axis.number, x.rank), x, outside)
    return x


def _mapping(source: Source) -> str:
    default = "asymmetric" if source.opset < _FIRST_MODERN_OPSET else "half_pixel"
    return str(source.get("coordinate_transformation_mode", default))


def _axes(source: Source) -> list[_Axis]:
    x = source.x
    chosen = [axis % x.rank for axis in source.get("axes", range(x.rank))]
    own = [x.shape[axis] for axis in chosen]
    given = source.operand(1 if source.opset < _FIRST_MODERN_OPSET else 2)
    given = given or constant(source.get("scales", ()), "float32")
    if 0 not in given.shape:
        actions.require_equal(given.shape[0], len(chosen))
        scales = [_element(given, n) for n in range(len(chosen))]
        return [*map(_Axis, chosen, own, map(_scaled, own, scales), scales)]
    wanted = [*map(actions.as_length, actions.elements_of(source[3]))]
    scales = [_ratio(*pair) for pair in zip(wanted, own, strict=True)]
    if (policy := source.get("keep_aspect_ratio_policy", "stretch")) != "stretch":
        scale = functools.reduce(op.minimum if policy == "not_larger" else op.maximum, scales)
        scales = [scale] * len(own)
        wanted = [_length(op.add(op.multiply(scale, _number(size)), 0.5)) for size in own]
    return [*map(_Axis, chosen, own, wanted, scales)]


def _element(vector: Tensor, position: int) -> Tensor:
    """Exporters join the constant scales of the batch and the channels to computed ones."""
    if isinstance(node := vector.producer, Computed) and node.name == "concat":
        for part in node.inputs:
            if not isinstance(length := part.shape[0], int):
                break
            if position < length:
                return _element(part, position)
            position -= length
            vector = move.cut(vector, 0, length, vector.shape[0] - length)
    return op.cast(move.reshape(move.cut(vector, 0, position, 1), ()), "float32")


def _number(size: Dim) -> Tensor:
    return move.from_sizes(size, "float32")


def _length(number: Tensor) -> Dim:
    return actions.as_length(actions.elements_of(op.cast(number, "int64"))[0])


def _scaled(size: Dim, scale: Tensor) -> Dim:
    if scale.constant is not None and not isinstance(size, int):
        numerator, denominator = float(scale.constant).as_integer_ratio()
        if 0 < numerator <= _LARGEST_EXACT_FRACTION:
            return size * numerator // denominator
    return _length(op.multiply(_number(size), scale))


def _ratio(resized: Dim, size: Dim) -> Tensor:
    if isinstance(whole := resized // size, int) and whole * size == resized:
        return _number(whole if size != 0 else 1)
    return op.divide(_number(resized), _number(size))


def _region(source: Source, position: int, count: int) -> tuple[Tensor, Tensor] | None:
    """The start and the end of the part that is cropped, unless that is the whole axis."""
    if _mapping(source) != _CROP:
        return None
    start, end = (_element(source[1], n) for n in (position, position + count))
    return None if start.constant == 0 and end.constant == 1 else (start, end)


def _rounding(source: Source, axis: _Axis) -> str | None:
    """None where it depends on a scale that only a run knows."""
    if source.opset >= _FIRST_MODERN_OPSET:
        return str(source.get("nearest_mode", "round_prefer_floor"))
    return None if axis.factor is None else "ceil" if axis.factor < 1 else "floor"


def _repeats(source: Source, axis: _Axis) -> bool:
    """Whether taking the nearest pixel repeats each one a whole number of times."""
    factor, mapping, rounding = axis.factor, _mapping(source), _rounding(source, axis)
    if not factor or not factor.is_integer() or mapping == _CROP:
        return False
    if factor == 1 or mapping in _CENTRED:
        return factor == 1 or rounding in ("round_prefer_floor", "round_prefer_ceil")
    is_tie = (mapping, rounding, factor) == ("asymmetric", "round_prefer_floor", 2)
    return is_tie or (mapping != "align_corners" and rounding == "floor")


def _repeated(x: Tensor, factors: dict[int, int]) -> Tensor:
    shape = [size * factors.get(axis, 1) for axis, size in enumerate(x.shape)]
    return move.viewed(
        "resize", x, shape, lambda index: [i // factors.get(n, 1) for n, i in enumerate(index)]
    )


def _places(axis: _Axis, mapping: str, region: tuple[Tensor, Tensor] | None) -> Tensor:
    """Where in the input each element of the output lies."""
    index, last = move.positions(axis.resized, "float32"), _number(axis.size - 1)
    steps = _number(sizes.maximum(axis.resized - 1, 1))
    is_single = move.from_sizes(sizes.is_equal(axis.resized, 1), "bool")
    centres = op.divide(op.add(index, 0.5), axis.scale)
    if mapping == "asymmetric":
        return op.divide(index, axis.scale)
    if mapping == "align_corners":
        return op.divide(op.multiply(index, last), steps)
    if mapping == "tf_half_pixel_for_nn":
        return centres
    if mapping == _CROP:
        start, end = region or (_number(0), _number(1))
        offsets = op.divide(op.multiply(op.multiply(index, op.subtract(end, start)), last), steps)
        middle = op.multiply(op.multiply(op.add(start, end), 0.5), last)
        return op.where(is_single, middle, op.add(op.multiply(start, last), offsets))
    if mapping == "half_pixel_symmetric":
        size = _number(axis.size)
        lost = op.subtract(1, op.divide(_number(axis.resized), op.multiply(axis.scale, size)))
        centres = op.add(op.multiply(op.multiply(size, 0.5), lost), centres)
    places = op.subtract(centres, 0.5)
    return op.where(is_single, 0, places) if mapping == "pytorch_half_pixel" else places


def _within(places: Tensor, size: Dim) -> Tensor:
    return op.minimum(op.maximum(places, 0), _number(size - 1))


def _nearest(source: Source, x: Tensor, axis: _Axis, places: Tensor) -> Tensor:
    match _rounding(source, axis):
        case "round_prefer_floor":
            rows = op.function("ceil", op.subtract(places, 0.5))
        case "round_prefer_ceil":
            rows = op.function("floor", op.add(places, 0.5))
        case None:
            both = (op.function(name, places) for name in ("ceil", "floor"))
            rows = op.where(op.compare("lt", axis.scale, 1), *both)
        case name:
            rows = op.function(name, places)

    def at(index: Index, image: Formula, table: Formula) -> Any:
        row = move.inside(table(index[axis.number]), axis.size)
        return image.at(move.replaced(index, axis.number, row))

    shape = move.replaced(x.shape, axis.number, axis.resized)
    return move.indexed("resize", shape, x.dtype, at, x, op.cast(rows, "int32"))


def _interpolated(source: Source, x: Tensor, axis: _Axis, places: Tensor) -> Tensor:
    firsts, weights = _taps(source, axis, places)
    taps, shape = weights.shape[0], move.replaced(x.shape, axis.number, axis.resized)

    def share(index: Index, tap: Index, image: Formula, first: Formula, weight: Formula) -> Any:
        row = move.inside(first(own := index[axis.number]) + tap[0], axis.size)
        value = image.at(move.replaced(index, axis.number, row))
        return value * weight(*tap, own).astype(image.dtype)

    if not isinstance(taps, int) or source.get("antialias"):
        return summed("resize", shape, x.dtype, [taps], share, x, firsts, weights)

    def at(index: Index, *given: Formula) -> Any:
        return functools.reduce(operator.add, (share(index, [n], *given) for n in range(taps)))

    return move.indexed("resize", shape, x.dtype, at, x, firsts, weights, copies=taps)


def _taps(source: Source, axis: _Axis, places: Tensor) -> tuple[Tensor, Tensor]:
    """For each element of the output: the first row that it reads, and each row's weight."""
    radius, stretch = 2 if source.get("mode") == "cubic" else 1, _number(1)
    count: Dim = 2 * radius
    if source.get("antialias"):
        stretch = op.maximum(op.divide(1, axis.scale), 1)
        if stretch.constant is not None:
            count = math.ceil(2 * radius * float(stretch.constant))
        else:
            count *= sizes.maximum(sizes.ceil_div(2 * axis.size, sizes.maximum(axis.resized, 1)), 1)
    firsts = op.add(op.function("floor", op.subtract(places, op.multiply(stretch, radius))), 1)
    rows = op.add(firsts, move.unsqueeze(move.positions(count, "float32"), [1]))
    distance = op.divide(op.function("abs", op.subtract(rows, places)), stretch)
    weights = op.maximum(op.subtract(1, distance), 0)
    if radius > 1:
        weights = cubic_weights(distance, source.get("cubic_coeff_a", -0.75))
    if source.get("exclude_outside"):
        weights = op.where(op.compare("eq", rows, _within(rows, axis.size)), weights, 0)
    if source.get("exclude_outside") or source.get("antialias"):
        stored = weights.constant
        totals = reduce("sum", weights, [0]) if stored is None else constant(stored.sum(0))
        weights = op.divide(weights, op.where(op.compare("eq", totals, 0), 1, totals))
    return op.cast(firsts, "int32"), weights


def cubic_weights(distance: Tensor, a: float) -> Tensor:
    def polynomial(x: Any, choose: Any) -> Any:
        near = ((a + 2) * x - (a + 3)) * x * x + 1
        far = a * (((x - 5) * x + 8) * x - 4)
        return choose(x <= 1, near, choose(x < 2, far, x * 0))

    formula, fold = (functools.partial(polynomial, choose=f) for f in (tirx.Select, np.where))
    return op.each("cubic", formula, distance, copies=9, fold=fold)
