"""Resize and Upsample, one axis at a time, from tables of positions and weights.

TVM's kernel takes the scale to be the ratio of the two sizes, resizes only the axes after the
second, and ignores `axes`, `antialias` and `keep_aspect_ratio_policy`.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import relax
from tvm.relax import op

from tunefleet.core.tensors import Array
from tunefleet.models.operators.indexing import along, take_or
from tunefleet.models.operators.source import Source, Unsupported

_CROP = "tf_crop_and_resize"
_FIRST_MODERN_OPSET = 11
_RIGHT_IN_TVM = ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")
_ROUNDINGS: dict[str, Callable[[Any], Any]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


@dataclass(frozen=True)
class _Axis:
    size: int
    resized: int
    scale: np.float32
    """In float32, like all coordinates here: it decides which of two equally near pixels wins."""
    region: tuple[Any, Any] = (0, 1)


def resize(source: Source) -> Any:
    is_old = source.opset < _FIRST_MODERN_OPSET
    mapping = "asymmetric" if is_old else "half_pixel"
    mapping = source.attributes.get("coordinate_transformation_mode", mapping)
    mode, axes = source.attributes.get("mode", "nearest"), _axes(source, mapping)
    if mode != "nearest" and not source.is_float:
        raise Unsupported(f"it interpolates {source.dtype} values; cast them to float first")
    if mapping != _CROP and all(axis.size == axis.resized for axis in axes):
        return source.x
    if not is_old and _suits_tvm(source, axes, mode, mapping):
        sizes = relax.const([axis.resized for axis in axes], "int64")
        return source.by_tvm(source.x, None, None, sizes)

    result, rank = source.x, len(axes)
    outside = source.setting("extrapolation_value", 0)
    for number, axis in enumerate(axes):
        if axis.scale == 1 and axis.size == axis.resized and axis.region == (0, 1):
            continue
        places = _places(axis, mapping)
        is_inside = (places >= 0) & (places <= axis.size - 1) | (mapping != _CROP)
        if mode == "nearest":
            old_rounding = "ceil" if axis.scale < 1 else "floor"
            rounding = source.attributes.get("nearest_mode", "round_prefer_floor")
            rows = _ROUNDINGS[old_rounding if is_old else rounding](places).clip(0, axis.size - 1)
            result = take_or(result, np.where(is_inside, rows, -1), number, rank, outside)
        else:
            result = source.builder.normalize(result)
            terms = (
                op.multiply(
                    take_or(result, rows, number, rank, None),
                    along(weights.astype(source.dtype), number, rank),
                )
                for rows, weights in zip(*_taps(source, axis, places, mode), strict=True)
            )
            result = functools.reduce(op.add, terms)
            if not is_inside.all():
                result = op.where(along(is_inside, number, rank), result, outside)
    return result


def _axes(source: Source, mapping: str) -> list[_Axis]:
    shape = source.shape
    chosen = [axis % len(shape) for axis in source.attributes.get("axes", range(len(shape)))]
    own = np.array([shape[axis] for axis in chosen], "float32")
    scales = source.stored(1 if source.opset < _FIRST_MODERN_OPSET else 2)
    scales = np.array(source.attributes.get("scales", ()) if scales is None else scales, "float32")
    if scales.size:
        sizes = scales * own
    else:
        sizes = np.array(source.stored(3), "float32")
        scales = sizes / own
        if (policy := source.attributes.get("keep_aspect_ratio_policy", "stretch")) != "stretch":
            scales[:] = scales.min() if policy == "not_larger" else scales.max()
            sizes = np.floor(scales * own + 0.5)
    regions = [(0, 1)] * len(chosen)
    if mapping == _CROP and (stored := source.stored(1)) is not None:
        regions = list(zip(*stored.astype("float32").reshape(2, -1), strict=True))
    axes = [_Axis(size, size, np.float32(1)) for size in shape]
    for axis, size, scale, region in zip(chosen, sizes, scales, regions, strict=True):
        axes[axis] = _Axis(shape[axis], int(size), scale, region)
    return axes


def _suits_tvm(source: Source, axes: list[_Axis], mode: str, mapping: str) -> bool:
    """The common forms, for which its kernel is right and needs no tables."""
    if len(axes) != 4 or source.attributes.get("antialias") or source.dtype != "float32":
        return False
    if any(axis.scale != 1 for axis in axes[:2]):
        return False
    if mode == "nearest":
        is_floor = (mapping, source.attributes.get("nearest_mode")) == ("asymmetric", "floor")
        return is_floor and all(axis.scale == axis.resized // axis.size for axis in axes)
    return (
        mode == "linear"
        and mapping in _RIGHT_IN_TVM
        and all(a.resized > 1 and a.scale == np.float32(a.resized / a.size) for a in axes[2:])
    )


def _places(axis: _Axis, mapping: str) -> Any:
    """Where in the input each element of the output lies."""
    index, last = np.arange(axis.resized, dtype="float32"), axis.size - 1
    centres, steps = (index + 0.5) / axis.scale, max(axis.resized - 1, 1)
    (start, end), is_single = axis.region, axis.resized == 1
    match mapping:
        case "asymmetric":
            return index / axis.scale
        case "align_corners":
            return index * last / steps
        case "tf_half_pixel_for_nn":
            return centres
        case "pytorch_half_pixel" if is_single:
            return index
        case "half_pixel_symmetric":
            return axis.size / 2 * (1 - axis.resized / (axis.scale * axis.size)) + centres - 0.5
        case "tf_crop_and_resize" if is_single:
            return index + (start + end) / 2 * last
        case "tf_crop_and_resize":
            return start * last + index * (end - start) * last / steps
    return centres - 0.5


def _taps(source: Source, axis: _Axis, places: Any, mode: str) -> tuple[Array, Array]:
    """For each term of the sum, and each element of the output: what to read, and its weight."""
    stretch = max(1 / float(axis.scale), 1) if source.attributes.get("antialias") else 1
    reach = stretch * (2 if mode == "cubic" else 1)
    rows = np.floor(places.astype("float64") - reach) + 1 + np.arange(math.ceil(2 * reach))[:, None]
    distance = np.abs(rows - places) / stretch
    weights = np.maximum(1 - distance, 0)
    if mode == "cubic":
        a = source.attributes.get("cubic_coeff_a", -0.75)
        near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
        far = a * (((distance - 5) * distance + 8) * distance - 4)
        weights = np.select([distance <= 1, distance < 2], [near, far])
    if source.attributes.get("exclude_outside"):
        weights *= (rows >= 0) & (rows < axis.size)
    totals = weights.sum(0)
    return rows.clip(0, axis.size - 1), weights / np.where(totals, totals, 1)
