"""Recipes for what onnxruntime's optimiser and its quantiser write."""

import ml_dtypes
import numpy as np

from tests.fuzz.graphs import FLAG
from tests.fuzz.recipes.book import recipe


def own(names):
    return recipe(" ".join(f"com.microsoft.{name}" for name in names.split()))


def _floats(g, *shape):
    g.is_finite_only = True
    return g.operand(shape, "float32", -1, 1)


@own("QuantizeLinear DequantizeLinear")
def quantisation(g, name):
    g.is_finite_only = True
    x = g.input(g.shape(2), "uint8" if "Deq" in name else "float32")
    g.add(name, x, *_scale(g, "uint8"))


@own("GridSample")
def grid_sample(g, name):
    g.add(
        name,
        g.input((1, 2, 4, 5), "float32", -1, 1),
        _floats(g, 1, 3, 2, 2),
        **g.some(align_corners=FLAG, mode=("bilinear",)),
    )


@own("Gelu BiasGelu FastGelu QuickGelu")
def gelu(g, name):
    x = g.tensor(("float32",))
    has_bias = "Bias" in name or ("Fast" in name and g.chance())
    g.is_finite_only = True
    g.add(
        name,
        x,
        _floats(g, x.shape[-1]) if has_bias else None,
        **g.some(alpha=(1.0,)) if "Quick" in name else {},
    )


@own("SkipLayerNormalization SkipSimplifiedLayerNormalization")
def skip_normalization(g, name):
    x = g.input((*g.shape(2), g.between(4, 17)), "float32", -3, 3)
    optional = (g.pick(None, _floats(g, x.shape[2])) for _ in range(1 + ("Simplified" not in name)))
    made = g.step(
        name,
        x,
        _floats(g, *x.shape),
        _floats(g, x.shape[2]),
        *optional,
        outputs=4,
        **g.some(epsilon=(0.01,)),
    )
    g.nodes[-1].output[1] = g.nodes[-1].output[2] = ""
    g.add("Add", made[0], made[3])


@recipe("SimplifiedLayerNormalization")
def simplified_normalization(g, name):
    x = g.input(g.shape(3), "float32", -3, 3)
    g.add(name, x, _floats(g, x.shape[2]), **g.some(epsilon=(0.01,), axis=(-1,)))


@own("EmbedLayerNormalization")
def embedding(g, name):
    shape, has_segments = g.shape(2), g.chance()
    ids, segments = (
        g.input(shape, "int32", 0, 7),
        g.input(shape, "int32", 0, 2) if has_segments else None,
    )
    tables = _floats(g, 7, 8), _floats(g, 20, 8), _floats(g, 2, 8) if has_segments else None
    mask = g.setting(np.arange(shape[1]) <= np.arange(shape[0])[:, None], "int32", 1)
    positions = g.pick(None, g.input(shape, "int32", 0, 20))
    g.add(
        name,
        ids,
        segments,
        *tables,
        _floats(g, 8),
        _floats(g, 8),
        mask,
        positions,
        outputs=3,
        **g.some(epsilon=(0.01,)),
    )


@own("FusedMatMul TransposeMatMul")
def fused_matmul(g, name):
    settings = g.some(alpha=(0.5,), transA=FLAG, transB=FLAG)
    settings |= g.some(transBatchA=FLAG, transBatchB=FLAG) if "Fused" in name else {}
    g.add(name, g.input((3, 3, 3), "float32", -1, 1), _floats(g, 3, 3, 3), **settings)


@own("FusedGemm")
def fused_gemm(g, name):
    settings = g.pick({"activation": "Relu"}, {"activation": "LeakyRelu", "activation_alpha": 0.2})
    g.add(
        name,
        g.input((4, 4), "float32", -1, 1),
        _floats(g, 4, 4),
        _floats(g, 4),
        **settings,
        **g.some(alpha=(0.5,), beta=(2.0,), transA=FLAG, transB=FLAG),
    )


@own("FusedConv")
def fused_convolution(g, name):
    activation, given = g.pick(
        ("Relu", []),
        ("Tanh", []),
        ("LeakyRelu", [0.2]),
        ("Clip", [0.0, 0.5]),
        ("HardSigmoid", [0.3, 0.4]),
    )
    settings = {"activation": activation} | ({"activation_params": given} if given else {})
    operands = g.input((1, 3, 5, 5), "float32", -1, 1), _floats(g, 4, 3, 3, 3), _floats(g, 4)
    g.add(name, *operands, g.pick(None, _floats(g, 1, 4, 5, 5)), pads=[1] * 4, **settings)


def _scale(g, dtype):
    """Irrational, so that no result lies halfway between two steps."""
    return g.constant(np.float32(g.rng.uniform(0.02, 0.1))), g.constant(
        np.array(g.between(0, 60), dtype)
    )


def _bytes(g, dtype, *shape):
    """Small enough that onnxruntime's sums do not saturate."""
    return g.input(shape, dtype, 0, 64), *_scale(g, dtype)


@own("QLinearAdd QLinearMul QLinearWhere QLinearConcat")
def pairs_of_bytes(g, name):
    dtype, shape = g.pick("uint8", "int8"), g.shape(2)
    operands, result = [*_bytes(g, dtype, *shape), *_bytes(g, dtype, *shape)], _scale(g, dtype)
    if "Concat" in name:
        return g.add(name, *result, *operands, axis=g.pick(0, 1))
    return g.add(name, *[g.input(shape, "bool")] if "Where" in name else [], *operands, *result)


@own("QLinearSigmoid QLinearLeakyRelu QLinearSoftmax QLinearAveragePool QLinearGlobalAveragePool")
def function_of_bytes(g, name):
    dtype = g.pick("uint8", "int8")
    settings = (
        g.some(channels_last=FLAG)
        if "Pool" in name
        else g.some(alpha=(0.2,))
        if "Leaky" in name
        else {}
    )
    settings |= (
        {"kernel_shape": [2, 3]} | g.some(pads=([1] * 4,), count_include_pad=FLAG)
        if "rAverage" in name
        else {}
    )
    result = _scale(g, dtype)
    if "Softmax" in name:
        settings = {"opset": g.pick(11, 13), "axis": g.pick(1, -1)}
        result = g.constant(np.float32(1 / 256)), g.constant(np.array(np.iinfo(dtype).min, dtype))
    g.add(name, *_bytes(g, dtype, 2, 3, 4, 5), *result, **settings)


@recipe("QLinearMatMul com.microsoft.QGemm")
def product_of_bytes(g, name):
    operands = *_bytes(g, "uint8", 5, 5), *_bytes(g, g.pick("uint8", "int8"), 5, 5)
    if "Gemm" not in name:
        return g.add(name, *operands, *_scale(g, "uint8"))
    result = g.pick((), _scale(g, "uint8"))
    return g.add(
        name,
        *operands,
        g.pick(None, g.operand((5,), "int32")),
        *result,
        **g.some(alpha=(0.5,), transA=FLAG, transB=FLAG),
    )


@recipe("QLinearConv ConvInteger")
def convolution_of_bytes(g, name):
    settings = g.some(pads=([1, 0, 2, 1],), strides=([2, 1],), group=(2,), dilations=([1, 2],))
    x, size = _bytes(g, "uint8", 1, 4, 6, 7), g.pick(1, 3)
    weights = _bytes(g, g.pick("uint8", "int8"), 6, 4 // settings.get("group", 1), size, size)
    if name == "ConvInteger":
        return g.move(name, x[0], weights[0], x[2], g.pick(None, weights[2]), **settings)
    return g.add(
        name, *x, *weights, *_scale(g, "uint8"), g.pick(None, g.operand((6,), "int32")), **settings
    )


@own("MatMulIntegerToFloat DynamicQuantizeMatMul")
def product_in_floats(g, name):
    (b, b_scale, b_zero), bias = (
        _bytes(g, g.pick("uint8", "int8"), 7, 5),
        g.pick(None, _floats(g, 5)),
    )
    if "Dynamic" in name:
        return g.add(name, g.input((2, 3, 7), "float32", -1, 2), b, b_scale, b_zero, bias)
    a, a_scale, a_zero = _bytes(g, "uint8", 2, 3, 7)
    return g.add(name, a, b, a_scale, b_scale, a_zero, b_zero, bias)


def _random(g, shape, dtype="uint8", high=256):
    return g.constant(np.random.default_rng(g.between(0, 99)).uniform(0, high, shape).astype(dtype))


@own("MatMulNBits")
def few_bits(g, name):
    bits, block, depth, columns = (
        g.pick(4, 4, 8, 2),
        g.pick(16, 32, 64),
        g.pick(40, 64, 128),
        g.pick(3, 16, 40),
    )
    blocks = -(-depth // block)
    weights, scales = (
        _random(g, (columns, blocks, block * bits // 8)),
        _random(g, (columns, blocks), "float32", 0.1),
    )
    zeros = g.pick(None, _random(g, (columns, -(-blocks * bits // 8))))
    x = g.input((*g.shape(g.pick(1, 2)), depth), "float32", -1, 1)
    g.add(
        name,
        x,
        weights,
        scales,
        zeros,
        None,
        g.pick(None, _floats(g, columns)),
        K=depth,
        N=columns,
        bits=bits,
        block_size=block,
        # Whether onnxruntime rounds the input of two bits depends on the processor.
        **g.some(accuracy_level=(0, 1) if bits == 2 else (0, 1, 4)),
    )


@own("GatherBlockQuantized")
def gather_few_bits(g, name):
    dtype, bits = g.pick(("uint8", 4), ("uint8", 8), (ml_dtypes.uint4, 4), (ml_dtypes.int4, 4))
    in_a_byte, high = (8 // bits, 256) if dtype == "uint8" else (1, 8)
    table, zeros = (_random(g, (7, n // in_a_byte), dtype, high) for n in (32, 2))
    indices, scales = g.input(g.shape(2), "int64", -7, 7), _random(g, (7, 2), "float32", 1)
    g.add(name, table, indices, scales, g.pick(None, zeros), bits=bits, block_size=16)
