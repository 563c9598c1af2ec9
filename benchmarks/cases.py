"""Operators that both tuners get as one TIR function, and the vendors as ONNX nodes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx
from onnx.helper import make_node
from tvm import te, tirx, topi

from tunefleet.compiler.operators import build_operator
from tunefleet.core import catalog
from tunefleet.core.catalog import window_count
from tunefleet.protocol.operator_strings import read_operator


@dataclass(frozen=True)
class Case:
    description: str
    function: Any
    constants: tuple[int, ...] = ()
    nodes: Sequence[onnx.NodeProto] = ()
    """From `x0`, `x1` and so on to `y`."""
    orders: Mapping[int, tuple[int, ...]] = field(default_factory=dict)
    """By argument, the transposition that gives it ONNX's order of axes."""
    transposed: tuple[bool, bool] | None = None
    """For a plain product, which OpenBLAS can do: whether each operand is."""


def call_of(text: str) -> catalog.OperatorCall:
    workload = read_operator(text)
    return catalog.resolve(workload["op"], workload["params"], workload["dtype"])


def from_catalog(text: str, *nodes: onnx.NodeProto, constants: tuple[int, ...] = ()) -> Case:
    return Case(text, build_operator(call_of(text)), constants, nodes)


def product(batch: int, m: int, n: int, k: int, transposed: tuple[bool, bool]) -> Case:
    """Without a batch, the second operand is constant."""
    lead, (a_step, b_step) = (batch,) * bool(batch), (-1 if t else 1 for t in transposed)
    a = te.placeholder((*lead, *(m, k)[::a_step]), name="A")
    b = te.placeholder((*lead, *(k, n)[::b_step]), name="B")
    r = te.reduce_axis((0, k), "k")

    def term(*at: Any) -> Any:
        *p, i, j = at
        return te.sum(a(*p, *(i, r)[::a_step]) * b(*p, *(r, j)[::b_step]), r)

    order = [*range(len(lead)), len(lead) + 1, len(lead)]
    swapped = [n for n in range(2) if transposed[n]]
    nodes = [make_node("Transpose", [f"x{n}"], [f"t{n}"], perm=order) for n in swapped]
    nodes.append(make_node("MatMul", [f"{'xt'[transposed[n]]}{n}" for n in range(2)], ["y"]))
    function = te.create_prim_func([a, b, te.compute((*lead, m, n), term, "C")])
    words = f"{_by(a.shape)}{'ᵀ' * transposed[0]} times {_by(b.shape)}{'ᵀ' * transposed[1]}"
    return Case(words, function, () if batch else (1,), nodes, transposed=transposed)


def convolution(
    sides: Sequence[int],
    ci: int,
    co: int,
    taps: int,
    stride: int = 1,
    gap: int = 1,
    groups: int = 1,
) -> Case:
    """With the channels last, a bias and a ReLU."""
    rank, padding, depth = len(sides), gap * (taps // 2), ci // groups
    x, bias = te.placeholder((1, *sides, ci), name="X"), te.placeholder((co,), name="bias")
    w = te.placeholder((*[taps] * rank, depth, co), name="W")
    window = [te.reduce_axis((0, taps), f"r{n}") for n in range(rank)]
    within = [te.reduce_axis((0, depth), "rc")] * (depth > 1)
    source = topi.nn.pad(x, [0, *[padding] * rank, 0], name="pad") if padding else x

    def term(*at: Any) -> Any:
        batch, *pixel, c = at
        place = [i * stride + tap * gap for i, tap in zip(pixel, window, strict=True)]
        own, first = sum(within), c // (co // groups) * depth if groups > 1 else 0
        return te.sum(source(batch, *place, first + own) * w(*window, own, c), [*window, *within])

    shape = 1, *(window_count(side, taps, stride, padding, gap) for side in sides), co
    total = te.compute(shape, term, "total")
    y = te.compute(shape, lambda *at: tirx.max(total(*at) + bias(at[-1]), 0.0), "Y")
    geometry: dict[str, Any] = {"strides": [stride] * rank, "dilations": [gap] * rank}
    pads, image = [padding] * 2 * rank, (0, rank + 1, *range(1, rank + 1))
    nodes = [
        make_node("Conv", ["x0", "x1", "x2"], ["c"], pads=pads, group=groups, **geometry),
        make_node("Relu", ["c"], ["y"]),
    ]
    others = {"stride": stride, "dilation": gap, "groups": groups}
    words = f"{_by(sides)}, {ci} to {co} channels, window {taps}"
    words += "".join(f", {name} {value}" for name, value in others.items() if value > 1)
    orders = {0: image, 1: (rank + 1, rank, *range(rank)), 3: image}
    return Case(words, te.create_prim_func([x, w, bias, y]), (1, 2), nodes, orders)


def transposed_convolution(side: int, ci: int, co: int, taps: int) -> Case:
    """Of stride 2, as TVM's own library writes it: a convolution over inserted zeros."""
    x = te.placeholder((1, ci, side, side), name="X")
    w, more = te.placeholder((ci, co, taps, taps), name="W"), (taps % 2,) * 2
    y = topi.nn.conv2d_transpose_nchw(x, w, (2, 2), 1, "float32", more)
    geometry: dict[str, Any] = {"strides": [2, 2], "pads": [1] * 4, "output_padding": more}
    node = make_node("ConvTranspose", ["x0", "x1"], ["y"], **geometry)
    words = f"{side}×{side}, {ci} to {co} channels, window {taps}"
    return Case(words, te.create_prim_func([x, w, y]), (1,), [node])


def max_pool(side: int, channels: int, taps: int) -> Case:
    x = te.placeholder((1, side, side, channels), name="X")
    y = topi.nn.pool2d(x, (taps, taps), (2, 2), (1, 1), (0,) * 4, "max", layout="NHWC")
    node = make_node("MaxPool", ["x0"], ["y"], kernel_shape=[taps, taps], strides=[2, 2])
    words, image = f"{side}×{side}, {channels} channels, window {taps}", (0, 3, 1, 2)
    return Case(words, te.create_prim_func([x, y]), (), [node], {0: image, 1: image})


def _by(sizes: Sequence[Any]) -> str:
    return "×".join(map(str, sizes))
