"""Recipes for quantisation."""

import numpy as np

from tests.fuzz.graphs import tensor_type
from tests.fuzz.recipes.book import recipe


def _quantisation(g, x, dtype):
    axis = g.axis(x.rank)
    shape = (x.shape[axis],) if g.opset >= 13 and g.chance() else ()
    zero = g.operand(shape, dtype) if dtype != "uint8" or g.chance() else None
    scale = g.pick(g.operand(shape, "float32", 0.01, 0.3), g.setting(np.ones(shape), "float32"))
    return (scale, zero), ({"axis": axis} if shape else {}) | g.since(21, block_size=(0,))


@recipe("QuantizeLinear")
def quantize(g, name):
    g.is_finite_only = True
    x, dtype = g.tensor(("float32",), exact=True), g.pick("int8", "uint8", "int16")
    operands, settings = _quantisation(g, x, dtype)
    settings |= g.since(19, saturate=(1,)) | g.since(21, output_dtype=(tensor_type(dtype),))
    g.add(name, x, *operands, **settings, **g.since(23, precision=(0,)), exact=True)


@recipe("DequantizeLinear")
def dequantize(g, name):
    x = g.tensor(("int8", "uint8", "int32"))
    (scale, zero), settings = _quantisation(g, x, x.dtype)
    settings |= g.since(23, output_dtype=(tensor_type("float32"),))
    g.add(name, x, scale, None if x.dtype == "int32" else zero, **settings)


@recipe("DynamicQuantizeLinear")
def dynamic_quantize(g, name):
    x = g.input(g.shape(2), "float32", *g.pick((-1, 3), (1, 2), (-4, -1), (0, 0)))
    g.add(name, x, outputs=3)


@recipe("MatMulInteger")
def integer_matmul(g, name):
    a = g.tensor(("uint8", "int8"), (2, 3))
    b = g.operand((a.shape[-1], g.between(1, 9)), g.pick("uint8", "int8"))
    zeros = g.operand((), a.dtype), g.operand(g.pick((), b.shape[1:]), b.dtype)
    g.add(name, a, b, *(zero if g.chance() else None for zero in zeros), exact=True)
