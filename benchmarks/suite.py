"""The kinds of operator that are benchmarked. A seed draws each one's shape."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass

import tvm
from onnx.helper import make_node

from benchmarks import cases
from benchmarks.cases import Case, convolution, from_catalog, product

_MOST_FLOPS = 600e6
_MOST_ELEMENTS = 6e6


@dataclass
class Draw:
    rng: random.Random

    def between(self, low: int, high: int, step: int = 1) -> int:
        """Each doubling is as likely as any other."""
        return step * round(math.exp(self.rng.uniform(math.log(low), math.log(high))) / step)

    def one_of(self, *options: int) -> int:
        return self.rng.choice(options)

    def width(self, low: int, high: int) -> int:
        """Of a layer, which networks make a multiple of some power of two."""
        return self.between(low, high, min(low, self.one_of(8, 16, 32, 64)))

    def image(self, low: int, high: int, rank: int = 2) -> list[int]:
        return [self.between(low, high)] * rank


def _dense(draw: Draw) -> Case:
    m, n, k = draw.between(4, 64), draw.width(256, 3072), draw.width(256, 3072)
    gemm = make_node("Gemm", ["x0", "x1", "x2"], ["y"], transB=1)
    return from_catalog(f"dense:m={m},n={n},k={k},bias=true", gemm, constants=(1, 2))


def _batched(draw: Draw) -> Case:
    sizes = draw.between(2, 32), draw.between(32, 256), draw.width(32, 256), draw.width(32, 128)
    return product(*sizes, (draw.one_of(0, 1) == 1, True))


def _depthwise(draw: Draw) -> Case:
    c, taps, stride = draw.width(32, 960), draw.one_of(3, 3, 5, 7), draw.one_of(1, 1, 2)
    return convolution(draw.image(14, 112), c, c, taps, stride, groups=c)


def _grouped(draw: Draw) -> Case:
    c = (groups := draw.one_of(4, 8, 16, 32)) * draw.one_of(4, 8, 16, 32)
    return convolution(draw.image(14, 56), c, c, 3, groups=groups)


def _rows(name: str, node: str, operands: int, draw: Draw) -> Case:
    text = f"{name}:m={draw.between(64, 2048)},n={draw.between(64, 2048, draw.one_of(1, 16, 64))}"
    onnx_node = make_node(node, [f"x{n}" for n in range(operands)], ["y"])
    return from_catalog(text, onnx_node, constants=tuple(range(1, operands)))


def _channels_first(draw: Draw) -> Case:
    (h, w), ci, co = draw.image(14, 112), draw.width(8, 128), draw.width(16, 128)
    text = f"conv2d:h={h},w={w},ci={ci},co={co},kh=3,kw=3,padding=1,layout=NCHW"
    return from_catalog(text, make_node("Conv", ["x0", "x1"], ["y"], pads=[1] * 4), constants=(1,))


_COMPARED: dict[str, Callable[[Draw], Case]] = {
    "matmul": lambda d: product(
        0, d.between(49, 1500), d.width(64, 1536), d.width(64, 1536), (False, False)
    ),
    "dense": _dense,
    "matrix_vector": lambda d: product(0, 1, d.width(512, 4096), d.width(512, 4096), (False, True)),
    "batch_matmul": _batched,
    "conv_1d": lambda d: convolution(
        d.image(100, 3000, 1),
        d.width(32, 256),
        d.width(32, 256),
        d.one_of(3, 5, 7),
        1,
        d.one_of(1, 3),
    ),
    "conv_2d": lambda d: convolution(
        d.image(7, 80), d.width(16, 256), d.width(16, 256), 3, d.one_of(1, 1, 2)
    ),
    "conv_3d": lambda d: convolution(d.image(6, 24, 3), d.width(8, 64), d.width(16, 64), 3),
    "depthwise": _depthwise,
    "grouped": _grouped,
    "transposed_conv": lambda d: cases.transposed_convolution(
        d.between(8, 48), d.width(16, 256), d.width(16, 128), d.one_of(3, 4)
    ),
    "softmax": lambda d: _rows("softmax", "Softmax", 1, d),
    "layer_norm": lambda d: _rows("layer_norm", "LayerNormalization", 3, d),
}
_KINDS = _COMPARED | {
    "pointwise": lambda d: product(
        0, d.between(7, 112) ** 2, d.width(16, 1024), d.width(16, 1024), (False, False)
    ),
    "square": lambda d: from_catalog(
        f"matmul:m={d.width(64, 768)},n={d.width(64, 768)},k={d.width(64, 768)}",
        make_node("MatMul", ["x0", "x1"], ["y"]),
    ),
    "first_layer": lambda d: convolution(d.image(96, 320), 3, d.width(16, 96), d.one_of(3, 7), 2),
    "channels_first": _channels_first,
    "max_pool": lambda d: cases.max_pool(d.between(28, 160), d.width(16, 256), d.one_of(2, 3)),
}
COMPARED, KINDS = [*_COMPARED], [*_KINDS]


def case_of(name: str) -> Case:
    """From a kind and a seed, such as `dense@7`, or from one of the catalog's operators."""
    return drawn(name, _KINDS, _MOST_FLOPS, _MOST_ELEMENTS)


def drawn(
    name: str, kinds: dict[str, Callable[[Draw], Case]], most_flops: float, most_elements: float
) -> Case:
    def is_quick(case: Case) -> bool:
        flops = tvm.s_tir.analysis.estimate_tir_flops(tvm.IRModule({"main": case.function}))
        elements = sum(math.prod(map(int, tensor.shape)) for tensor in case.function.params)
        return bool(flops <= most_flops and elements <= most_elements)

    kind, is_drawn, _ = name.partition("@")
    if not is_drawn:
        return from_catalog(name)
    draw = Draw(random.Random(name))
    return next(filter(is_quick, iter(lambda: kinds[kind](draw), None)))
