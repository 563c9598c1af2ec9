"""Recipes for products, windows and normalisations."""

import numpy as np

from tests.fuzz.graphs import FLAG, FLOATS, SIGNED
from tests.fuzz.recipes.book import recipe

_IMAGES = (3, 4, 4, 4, 5)


@recipe("MatMul")
def matmul(g, name):
    a = g.tensor(SIGNED)
    batch = g.broadcastable(a.shape[:-2]) if a.rank > 2 else g.pick((), (), (2,))
    shape = (a.shape[-1],) if g.chance(0.15) else (*batch, a.shape[-1], *g.shape(1))
    g.add(name, a, g.operand(shape, a.dtype))


@recipe("Gemm")
def gemm(g, name):
    a, (n,) = g.tensor(ranks=(2,)), g.shape(1)
    settings = g.some(transA=FLAG, transB=FLAG, alpha=(0.5, -2.0), beta=(0.0, 1.0, 0.25))
    m, k = a.shape[:: -1 if settings.get("transA") else 1]
    b = g.operand((n, k) if settings.get("transB") else (k, n), a.dtype)
    c = g.operand(g.broadcastable((m, n)), a.dtype) if g.chance(0.8) else None
    g.add(name, a, b, c, **settings)


@recipe("Einsum")
def einsum(g, name):
    equation = g.pick(
        *("ij,jk->ik", "bij, bkj -> bik", "ij->ji", "ii->i", "ij->", "i,j", "kj,ji", "ji", "i,i"),
        *("...ij,...jk->...ik", "...ij->...j", "ij,jk,kl->il", "bhid,bhjd->bhij", "iJ,Jk", "jI"),
    )
    sizes, dtype = {letter: g.shape(1)[0] for letter in dict.fromkeys(equation)}, g.pick(*FLOATS)
    terms = equation.replace(" ", "").replace("...", ".").partition("->")[0].split(",")
    first, *others = ([sizes[letter] for letter in term] for term in terms)
    operands = g.input(first, dtype), *(g.operand(shape, dtype) for shape in others)
    g.add(name, *operands, equation=equation)


def _window(g, x, largest=3, dilated=True):
    def each(*options):
        return [g.pick(*options) for _ in x.shape[2:]]

    kernel = each(*range(1, largest + 1)) if g.chance() else [largest] * (x.rank - 2)
    settings = g.some(strides=(each(1, 2, 3),))
    if g.chance(0.3):
        return kernel, settings | {"auto_pad": g.pick("SAME_UPPER", "SAME_LOWER", "VALID")}
    settings |= g.some(pads=([g.between(0, size - 1) for size in kernel * 2],))
    return kernel, settings | (g.some(dilations=(each(1, 1, 2),)) if dilated else {})


@recipe("Conv ConvTranspose")
def convolution(g, name):
    x = g.tensor(ranks=_IMAGES)
    if name == "Conv" and g.chance(0.2):
        # Enough channels for Winograd, which spreads a NaN over its whole tile.
        x = g.input((1, 16, g.between(6, 13), g.between(6, 13)), "float32", -1, 1)
    channels, (kernel, settings) = x.shape[1], _window(g, x)
    groups = g.pick(1, g.pick(*(n for n in range(1, channels + 1) if channels % n == 0)))
    each = g.pick(1, 2, 3, 16)
    shape = (groups * each, channels // groups) if name == "Conv" else (channels, each)
    if name == "ConvTranspose":
        strides = settings.get("strides", [1] * len(kernel))
        # A kernel is filled with zeros to a multiple of its stride, and those pass a NaN on.
        is_filled = any(size % step for size, step in zip(kernel, strides, strict=True))
        g.is_finite_only |= is_filled or "dilations" in settings
        sizes = [n * step + g.between(-1, 1) for n, step in zip(x.shape[2:], strides, strict=True)]
        extra = {"output_padding": [g.between(0, step - 1) for step in strides]}
        settings |= g.pick({}, extra, {"output_shape": sizes})
    weights = g.operand((*shape, *kernel), x.dtype, -1, 1)
    bias = g.operand((groups * each,), x.dtype) if g.chance() else None
    g.add(name, x, weights, bias, group=groups, **settings, **g.some(kernel_shape=(kernel,)))


@recipe("AveragePool LpPool MaxPool")
def pooling(g, name):
    x = g.tensor((*FLOATS, "uint8") if name == "MaxPool" else FLOATS, _IMAGES)
    dilated_since = {"MaxPool": 10, "LpPool": 18, "AveragePool": 19}[name]
    kernel, settings = _window(g, x, g.pick(2, 3, 3, 5), g.opset >= dilated_since)
    settings |= g.since(18 if name == "LpPool" else 10, ceil_mode=FLAG)
    own = {"MaxPool": {"storage_order": FLAG}, "LpPool": {"p": (1, 2, 3)}}
    settings |= g.some(**own.get(name, {"count_include_pad": FLAG}))
    # onnxruntime and the reference each drop some NaNs here; test_special_values has our rule.
    g.is_finite_only |= name == "MaxPool"
    if g.opset >= 11 and g.chance(0.2):
        (x,) = g.step("Pad", x, g.constant([0, 0, *[1] * len(kernel)] * 2))
    outputs = 1 + (name == "MaxPool" and g.chance(0.1))
    g.add(name, x, kernel_shape=kernel, **settings, outputs=outputs, exact=name == "MaxPool")


@recipe("GlobalAveragePool GlobalLpPool GlobalMaxPool")
def global_pooling(g, name):
    g.is_finite_only |= name == "GlobalMaxPool"
    g.add(name, g.tensor(ranks=_IMAGES), **(g.some(p=(1, 3)) if name == "GlobalLpPool" else {}))


@recipe("MaxUnpool")
def unpooling(g, name):
    x, pads = g.tensor(("float32",), (4,)), [g.between(0, 1), 0, 0, 0]
    shape = [*x.shape[:2], 2 * x.shape[2] + 1 - pads[0], 2 * x.shape[3] + 1]
    places = np.reshape(g.rng.sample(range(np.prod(shape)), np.prod(x.shape)), x.shape)
    operands = g.setting(places, varying=0.5), g.setting(shape) if g.chance() else None
    g.add(name, x, *operands, kernel_shape=[3, 3], strides=[2, 2], pads=pads, exact=True)


def _spread_out(g, ranks):
    """An input for a normalisation, which magnifies rounding where values are all alike."""
    shape = [max(size, 3) for size in g.shape(g.pick(*ranks))]
    return g.input(shape, g.pick(*FLOATS), *g.pick((), (-3, 5)))


@recipe("BatchNormalization")
def batch_norm(g, name):
    is_training = g.opset >= 14 and g.chance(0.2)
    x = _spread_out(g, (2, 4)) if is_training else g.tensor(ranks=(2, 3, 4))
    make = g.pick(g.operand, lambda *how: g.constant(g.feeds["normal"][g.input(*how).name]))
    operands = [make(x.shape[1:2], x.dtype, low, 2) for low in (-2, -2, -2, 0.1)]
    settings = g.some(epsilon=(0.01,), momentum=(0.7,)) | ({"spatial": 1} if g.opset < 9 else {})
    settings |= {"training_mode": 1, "outputs": 3} if is_training else {}
    g.add(name, x, *operands, **settings)


@recipe("LayerNormalization RMSNormalization")
def layer_norm(g, name):
    x = _spread_out(g, (2, 3, 4))
    axis = g.axis(x.rank)
    shape = x.shape[axis:] if g.chance(0.7) else g.broadcastable(x.shape[axis:])
    is_layer = name == "LayerNormalization"
    operands = [g.operand(shape, x.dtype) for _ in range(g.between(1, 1 + is_layer))]
    settings = g.some(epsilon=(0.01,), stash_type=(1,))
    g.add(name, x, *operands, axis=axis, **settings, outputs=g.pick(1, 1, 3) if is_layer else 1)


@recipe("GroupNormalization InstanceNormalization")
def channel_norm(g, name):
    x, settings = _spread_out(g, _IMAGES), g.some(epsilon=(0.01,))
    count = x.shape[1]
    if name == "GroupNormalization":
        groups = g.pick(*(n for n in range(1, count + 1) if count % n == 0))
        settings |= {"num_groups": groups} | g.since(21, stash_type=(1,))
        count = count if g.opset >= 21 else groups
    g.add(name, x, *(g.operand((count,), x.dtype) for _ in range(2)), **settings)


@recipe("MeanVarianceNormalization")
def mean_variance_norm(g, name):
    x = _spread_out(g, (4,))
    # Its epsilon is 0 in float16, so onnxruntime divides a uniform input's 0 by 0.
    g.is_finite_only |= x.dtype == "float16"
    g.add(name, x, **g.some(axes=([2, 3], [1, 2, 3], [0, 1])))


@recipe("LRN")
def response_norm(g, name):
    settings = g.some(alpha=(0.01,), beta=(0.5,), bias=(2.0,))
    g.is_finite_only = True
    g.add(name, g.tensor(ranks=(4,)), size=g.pick(1, 3, 5), **settings)
