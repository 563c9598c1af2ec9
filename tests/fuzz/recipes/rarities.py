"""Recipes for operators that few models have."""

from tests.fuzz.graphs import tensor_type
from tests.fuzz.recipes.book import RECIPES, recipe


@recipe("Col2Im")
def columns_to_image(g, name):
    g.add(name, g.input((1, 8, 12), "float32"), g.setting([4, 5]), g.setting([2, 2]))


@recipe("CumProd")
def running_product(g, name):
    RECIPES["CumSum"](g, name)


@recipe("LpNormalization")
def lp_normalization(g, name):
    x = g.input(g.shape(3), "float32", -2, 2)
    g.add(name, x, **g.some(axis=(0, 1, -1), p=(1, 2)))


@recipe("Expm1")
def near_zero(g, name):
    """onnxruntime has no such operator, but the standard's body for Celu uses it."""
    g.add("Celu", g.input(g.shape(2), "float32", *g.pick((-3, 3), (-0.1, 0.1))))


@recipe("BitCast")
def bit_cast(g, name):
    given, wanted = g.pick(("float32", "int32"), ("float64", "int64"), ("int8", "uint8"))
    g.move(name, g.input(g.shape(2), given, -5, 5), to=tensor_type(wanted))


@recipe("TensorScatter")
def tensor_scatter(g, name):
    settings = g.some(mode=("linear", "circular"), axis=(1, -2))
    starts = g.input((2,), "int64", 0, 20 if settings.get("mode") == "circular" else 5)
    g.move(
        name,
        g.input((2, 7, 4), "float32"),
        g.operand((2, 3, 4), "float32"),
        g.pick(None, starts),
        **settings,
    )


@recipe("MelWeightMatrix")
def mel_weights(g, name):
    operands = *map(g.setting, (8, 16, 8192)), *(g.setting(hertz, "float32") for hertz in (0, 4000))
    g.add("Mul", g.input((9, 8), "float32"), *g.step(name, *operands))


@recipe("DeformConv")
def deformable_convolution(g, name):
    g.is_finite_only = True
    settings = g.some(group=(2,), offset_group=(2,))
    taps = 6 * settings.get("offset_group", 1)
    x, weights = (
        g.input((2, 4, 5, 7), "float32", -1, 1),
        g.operand((6, 4 // settings.get("group", 1), 2, 3), "float32", -1, 1),
    )
    offsets, mask = (
        g.input((2, 2 * taps, 3, 3), "float32", -2, 2),
        g.input((2, taps, 3, 3), "float32", 0, 1),
    )
    window = {"pads": [1, 0, 1, 0], "strides": [2, 1], "dilations": [1, 2]}
    g.add(
        name,
        x,
        weights,
        offsets,
        g.operand((6,), "float32", -1, 1),
        g.pick(None, mask),
        **window,
        **settings,
    )
