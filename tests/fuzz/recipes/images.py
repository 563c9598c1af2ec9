"""Recipes for resizing, sampling and boxes."""

import numpy as np

from tests.fuzz.graphs import FLAG, FLOATS, LARGEST, NUMBERS
from tests.fuzz.recipes.book import recipe


@recipe("Resize Upsample")
def resize(g, name):
    mode = g.pick("nearest", "linear", "cubic")
    g.is_finite_only |= mode != "nearest"
    x = g.tensor(NUMBERS if mode == "nearest" else FLOATS, (2, 3, 4, 4, 4, 5))
    inner = range(1, x.rank - 1) or range(1)
    axes = g.pick(*[range(2 * (x.rank > 2), x.rank)] * 3, inner, range(x.rank))
    factors = g.pick((2,), (2, 3), (0.5, 0.6, 1, 1.3, 1.5, 2, 2.5))
    scales = [g.pick(*factors) if axis in axes else 1 for axis in range(x.rank)]
    if g.opset < 9:
        return g.add(name, x, mode=mode, scales=[float(scale) for scale in scales])
    if g.opset < 11:
        return g.add(name, x, g.setting(scales, "float32"), mode=mode)
    mappings = ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric", "asymmetric")
    mappings += ("tf_crop_and_resize", "half_pixel_symmetric", "tf_half_pixel_for_nn")
    settings = g.some(
        coordinate_transformation_mode=mappings,
        nearest_mode=("floor", "floor", "ceil", "round_prefer_ceil", "round_prefer_floor"),
        cubic_coeff_a=(-0.5,),
        exclude_outside=(0, int(mode == "cubic")),
        extrapolation_value=(7.0,),
    )
    crops = settings.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    settings |= g.since(18, antialias=(0, int(mode != "nearest" and not crops)))
    settings |= g.since(18, axes=(list(axes),))
    listed = settings.get("axes", range(x.rank))
    # onnxruntime does not crop an axis whose size stays.
    sizes = [max(int(x.shape[axis] * scales[axis]), 1) for axis in listed]
    kept = [size == x.shape[axis] for size, axis in zip(sizes, listed, strict=True)]
    region = [whole if same else part for whole, part in ((0, 0.21), (1, 1.13)) for same in kept]
    roi = g.setting(region if crops else [], "float32", 0.05)
    if g.chance():
        given = g.setting([scales[axis] for axis in listed], "float32", 0.05)
        return g.add(name, x, roi, given, mode=mode, **settings)
    if "axes" in settings and not crops:
        settings |= g.some(keep_aspect_ratio_policy=("not_larger", "not_smaller"))
    empty = g.constant(np.zeros(0, "float32")) if g.opset < 13 else None
    return g.add(name, x, roi, empty, g.setting(sizes, varying=0.05), mode=mode, **settings)


@recipe("AffineGrid")
def affine_grid(g, name):
    rank = g.pick(2, 3)
    theta, size = g.input((2, rank, rank + 1), "float32", -2, 2), g.setting([2, 3, *g.shape(rank)])
    g.add(name, theta, size, **g.some(align_corners=FLAG))


@recipe("GridSample")
def grid_sample(g, name):
    g.is_finite_only = True
    x = g.tensor(("float32",), (4, 4, 5))
    grid = g.operand((x.shape[0], *g.shape(x.rank - 2), x.rank - 2), x.dtype, -1.6, 1.6)
    modes = ("linear", "cubic") if g.opset >= 20 else ("bilinear", "bicubic")
    settings = g.some(mode=(*modes, "nearest"), padding_mode=("zeros", "border", "reflection"))
    g.add(name, x, grid, **settings, **g.some(align_corners=FLAG))


@recipe("MaxRoiPool RoiAlign")
def regions(g, name):
    g.is_finite_only = True
    x, settings = g.input((2, 3, 9, 11), "float32"), g.some(spatial_scale=(0.5, 0.25, 1.0))
    starts = [[g.rng.uniform(-2, 8) for _ in range(2)] for _ in range(4)]
    corners = [[*start, *(n + g.rng.uniform(0.2, 9) for n in start)] for start in starts]
    batches = [g.between(0, 1) for _ in corners]
    if name == "MaxRoiPool":
        rois = g.setting(np.column_stack([batches, corners]), "float32", 0.5)
        return g.add(name, x, rois, pooled_shape=[2, 3], **settings)
    settings |= g.some(mode=("avg", "avg", "max"), sampling_ratio=(0, 2))
    settings |= g.some(output_height=(2, 3), output_width=(2, 5))
    settings |= g.since(16, coordinate_transformation_mode=("half_pixel", "output_half_pixel"))
    rois = g.setting(corners, "float32", 0.5)
    return g.add(name, x, rois, g.setting(batches, varying=0.5), **settings)


@recipe("NonMaxSuppression")
def suppression(g, name):
    g.is_finite_only = True
    batches, classes, count = g.between(1, 2), g.between(1, 3), g.pick(1, 7, 30)
    boxes = g.input((batches, count, 4), "float32", 0, 10)
    scores = g.input((batches, classes, count), "float32")
    most = g.pick(g.operand((1,), "int64", 0, 12), g.setting(LARGEST))
    overlap = g.pick(g.operand((1,), "float32", 0, 0.6), g.setting([0], "float32"), None)
    floor = g.operand((1,), "float32") if g.chance() else None
    g.add(name, boxes, scores, most, overlap, floor, **g.some(center_point_box=FLAG))
