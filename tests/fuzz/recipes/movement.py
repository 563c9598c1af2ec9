"""Recipes for shapes, and the operators that move elements."""

import numpy as np
from onnx import numpy_helper

from tests.fuzz.graphs import ANY, FLAG, FLOATS, LARGEST, NUMBERS, SIGNED, tensor_type
from tests.fuzz.recipes.book import recipe


@recipe("Concat")
def concat(g, name):
    x = g.tensor(ANY)
    axis, shape, parts = g.axis(x.rank), list(x.shape), [x]
    for _ in range(g.between(0, 2)):
        shape[axis] = g.between(1, 4)
        parts.insert(g.between(0, len(parts)), g.operand(shape, x.dtype))
    g.move(name, *parts, axis=axis)


@recipe("Constant ConstantOfShape EyeLike Range Shape Size")
def made_up(g, name):
    """Of a shape that may depend on the data, since onnxruntime folds the others away."""
    x = g.tensor(SIGNED, (2,), exact=True)
    value = numpy_helper.from_array(np.array([3], x.dtype))
    if name == "Constant":
        return g.add("Add", x, *g.step(name, value=value))
    if name == "EyeLike":
        return g.move(name, x, **g.some(k=(-1, 2), dtype=(tensor_type(x.dtype), 1)))
    if name == "Range":
        numbers = g.pick((1, 9, 2), (7, -3, -3), (0.5, 4, 1.25))
        g.move(name, *(g.setting(n, x.dtype, 0.7) for n in numbers))
    else:
        (x,) = g.step("NonZero", x) if g.chance() else (x,)
        if name == "ConstantOfShape":
            g.move(name, *g.step("Shape", x), **g.some(value=(value,)))
        else:
            g.move(name, x, **(g.since(15, start=(1, -1), end=(2, 9)) if name == "Shape" else {}))
    g.last = None
    return None


@recipe("DepthToSpace SpaceToDepth")
def blocks(g, name):
    size = g.pick(2, 3)
    x = g.input((g.between(1, 2), 2 * size**2, size, 3 * size), g.pick(*FLOATS))
    mode = g.since(11, mode=("DCR", "CRD")) if name == "DepthToSpace" else {}
    g.move(name, x, blocksize=size, **mode)


@recipe("Expand Tile")
def repetition(g, name):
    x = g.tensor(ANY, (1, 2, 3))
    sizes = [g.between(1, 3) for _ in x.shape]
    if name == "Expand":
        wanted = [
            new if old == 1 else g.pick(1, old) for old, new in zip(x.shape, sizes, strict=True)
        ]
        sizes = g.pick([2, *wanted], wanted, wanted[-1:])
    g.move(name, x, g.setting(sizes))


@recipe("Flatten Reshape Squeeze Transpose Unsqueeze")
def reshaping(g, name):
    x = g.tensor(ANY)
    if name == "Flatten":
        return g.move(name, x, **g.some(axis=(g.axis(x.rank), x.rank)))
    if name == "Transpose":
        return g.move(name, x, **g.some(perm=(g.rng.sample(range(x.rank), x.rank),)))
    if name == "Reshape":
        shape = g.setting(g.pick([-1], [0, -1], [1, -1, x.shape[-1]], x.shape[::-1]))
        return g.move(name, x, shape, **g.since(14, allowzero=FLAG))
    axes = g.axes(x.rank + 1)[:2]
    if name == "Squeeze":
        axes = [axis for axis, size in enumerate(x.shape) if size == 1][: g.between(0, 2)]
    if g.opset < 13:
        return g.move(name, x, **({"axes": axes} if axes else {}))
    return g.move(name, x, g.setting(axes) if axes else None)


@recipe("Gather GatherElements GatherND")
def gathering(g, name):
    x = g.tensor(ANY)
    axis, dtype = g.axis(x.rank), g.pick("int32", "int64")
    if name == "GatherND":
        skipped = g.between(0, x.rank - 1) * (g.opset >= 12)
        depth = g.between(1, x.rank - skipped)
        size = min(x.shape[skipped : skipped + depth])
        indices = g.operand((*x.shape[:skipped], *g.shape(1), depth), "int64", -size, size)
        return g.move(name, x, indices, **({"batch_dims": skipped} if skipped else {}))
    shape = [g.between(1, size) for size in x.shape]
    shape = g.shape(g.between(0, 2)) if name == "Gather" else shape
    return g.move(name, x, g.operand(shape, dtype, -x.shape[axis], x.shape[axis]), axis=axis)


@recipe("Scatter ScatterElements ScatterND")
def scattering(g, name):
    x = g.tensor(SIGNED)
    settings = g.since(16, reduction=("none", "add", "mul", "max", "min"))
    # onnxruntime and the reference drop some NaNs here.
    g.is_finite_only |= settings.get("reduction") in ("max", "min")
    axis = 0 if name == "ScatterND" else g.axis(x.rank)
    size = x.shape[axis]
    draw = g.rng.sample if settings.get("reduction", "none") == "none" else g.rng.choices
    rows = np.array(draw(range(size), k=g.between(1, size))) - g.pick(0, size)
    if name == "ScatterND":
        others = [np.full_like(rows, g.between(-n, n - 1)) for n in x.shape[1 : g.between(1, 4)]]
        indices, shape = np.stack([rows, *others], 1), (len(rows), *x.shape[1 + len(others) :])
    else:
        shape = [g.between(1, n) for n in x.shape]
        shape[axis], settings["axis"] = len(rows), axis
        indices = np.broadcast_to(rows.reshape(-1, *[1] * (x.rank - 1 - axis % x.rank)), shape)
    g.add(name, x, g.setting(indices, varying=0.5), g.operand(shape, x.dtype), **settings)


@recipe("OneHot")
def one_hot(g, name):
    indices = g.input(g.shape(g.between(1, 2)), g.pick("int64", "int32", "float32"), -7, 7)
    depth = g.setting(g.pick(5, [5]), g.pick("int64", "int32", "float32"))
    values = g.operand((2,), g.pick("float32", "int64", "int32"))
    g.move(name, indices, depth, values, **g.some(axis=(-1, 0, 1)))


@recipe("Pad")
def pad(g, name):
    x, mode = g.tensor(NUMBERS), g.pick("constant", "constant", "edge", "reflect", "wrap")
    axes = g.axes(x.rank) if g.opset >= 18 and g.chance() else None
    least = g.pick(0, 0, -1)
    pads = [g.between(least, 3) for _ in range(2 * len(axes or x.shape))]
    if g.opset < 11:
        return g.move(name, x, pads=pads, mode=mode, **g.some(value=(1.5,)))
    value = g.operand((), x.dtype) if g.chance() else None
    return g.move(name, x, g.setting(pads), value, axes and g.setting(axes), mode=mode)


@recipe("Slice")
def slicing(g, name):
    x = g.tensor(ANY)
    axes = g.axes(x.rank)
    steps = [g.pick(1, 1, 2, 3, -1, -2) if g.opset >= 10 else 1 for _ in axes]
    starts = [g.pick(0, 0, 1, -2, -99) if step > 0 else g.pick(-1, 2, 99, -99) for step in steps]
    ends = [g.pick(-1, 3, LARGEST) if step > 0 else g.pick(0, -99, -LARGEST) for step in steps]
    if g.opset < 10:
        return g.move(name, x, starts=starts, ends=ends, axes=axes)
    return g.move(name, x, *(g.setting(n, varying=0.06) for n in (starts, ends, axes, steps)))


@recipe("Split")
def split(g, name):
    x = g.tensor(ANY)
    axis = g.axis(x.rank)
    sizes = g.cuts(x.shape[axis])
    settings = {"axis": axis, "outputs": len(sizes)}
    if g.chance():
        return g.move(name, x, **settings, **g.since(18, num_outputs=(len(sizes),)))
    if g.opset < 13:
        return g.move(name, x, split=sizes, **settings)
    return g.move(name, x, g.setting(sizes), **settings)


@recipe("Trilu")
def triangle(g, name):
    k = g.operand((), "int64") if g.chance(0.7) else None
    g.move(name, g.tensor(SIGNED, (2, 3)), k, **g.some(upper=FLAG))


@recipe("Compress NonZero Unique")
def selection(g, name):
    x = g.tensor(SIGNED, (1, 2, 3), exact=True)
    axis = g.some(axis=(g.axis(x.rank),))
    if name == "Compress":
        size = x.shape[axis["axis"]] if axis else int(np.prod(x.shape))
        return g.move(name, x, g.operand((g.between(1, size + 1),), "bool"), **axis)
    if name == "NonZero":
        return g.move(name, x)
    g.is_finite_only = True
    return g.move(name, x, **axis, **g.some(sorted=FLAG), outputs=g.between(1, 4))
