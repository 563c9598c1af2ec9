"""The catalog's operators as TIR functions.

Narrow types are summed in a wider one: 16-bit floats in float32, with the result rounded back,
and bytes in int32, which is also the result's type. `uint8` data goes with `int8` weights, the
pair that CPUs have instructions for.
"""

from collections.abc import Callable, Iterable
from typing import Any

from tvm import te, tirx

from tunefleet.compiler.extremes import MAX, like
from tunefleet.core import dtypes
from tunefleet.core.catalog import OperatorCall, window_count


def build_operator(call: OperatorCall, open_sizes: Iterable[str] = ()) -> tirx.PrimFunc:
    """The open sizes become variables of their names."""
    params = call.params | {name: tirx.Var(name, "int32") for name in open_sizes}
    return te.create_prim_func(_BUILDERS[call.name](call.dtype, **params))


def _result_type(dtype: str) -> str:
    return "int32" if dtype.endswith("int8") else dtype


def _weight_type(dtype: str) -> str:
    return "int8" if dtype == "uint8" else dtype


def _product(dtype: str, left: Any, right: Any) -> Any:
    return left.astype(dtypes.wide(dtype)) * right.astype(dtypes.wide(dtype))


def _summed(
    dtype: str,
    shape: tuple[int, ...],
    term: Callable[..., Any],
    name: str,
    channel_axis: int = -1,
    bias: bool = False,
    relu: bool = False,
) -> list[te.Tensor]:
    """A sum with its epilogue. Returns the bias, if there is one, and the result."""
    if not (bias or relu or dtypes.wide(dtype) != _result_type(dtype)):
        return [te.compute(shape, term, name=name)]
    total = te.compute(shape, term, name="total")
    offsets = [te.placeholder((shape[channel_axis],), _result_type(dtype), "bias")] if bias else []

    def finish(*index: Any) -> Any:
        value = total(*index)
        for offset in offsets:
            value = value + offset[index[channel_axis]].astype(dtypes.wide(dtype))
        if relu:
            value = MAX.bounded(value, like(value, 0))
        return value.astype(_result_type(dtype))

    return [*offsets, te.compute(shape, finish, name=name)]


def _matmul(dtype: str, m: int, n: int, k: int) -> list[te.Tensor]:
    a, b = te.placeholder((m, k), dtype, "A"), te.placeholder((k, n), _weight_type(dtype), "B")
    r = te.reduce_axis((0, k), "k")
    return [
        a,
        b,
        *_summed(dtype, (m, n), lambda i, j: te.sum(_product(dtype, a[i, r], b[r, j]), r), "C"),
    ]


def _dense(dtype: str, m: int, n: int, k: int, bias: bool, relu: bool) -> list[te.Tensor]:
    x, w = te.placeholder((m, k), dtype, "X"), te.placeholder((n, k), _weight_type(dtype), "W")
    r = te.reduce_axis((0, k), "k")

    def term(i: Any, j: Any) -> Any:
        return te.sum(_product(dtype, x[i, r], w[j, r]), r)

    return [x, w, *_summed(dtype, (m, n), term, "Y", bias=bias, relu=relu)]


def _batch_matmul(dtype: str, b: int, m: int, n: int, k: int, transpose_b: bool) -> list[te.Tensor]:
    left = te.placeholder((b, m, k), dtype, "A")
    right = te.placeholder((b, n, k) if transpose_b else (b, k, n), _weight_type(dtype), "B")
    r = te.reduce_axis((0, k), "k")

    def term(p: Any, i: Any, j: Any) -> Any:
        other = right[p, j, r] if transpose_b else right[p, r, j]
        return te.sum(_product(dtype, left[p, i, r], other), r)

    return [left, right, *_summed(dtype, (b, m, n), term, "C")]


def _conv2d(
    dtype: str,
    *,
    n: int,
    h: int,
    w: int,
    ci: int,
    co: int,
    groups: int,
    kh: int,
    kw: int,
    stride: int,
    padding: int,
    dilation: int,
    layout: str,
    bias: bool,
    relu: bool,
) -> list[te.Tensor]:
    def stored(batch: Any, row: Any, column: Any, channel: Any) -> tuple[Any, ...]:
        return (batch, row, column, channel) if layout == "NHWC" else (batch, channel, row, column)

    def logical(index: tuple[Any, ...]) -> tuple[Any, ...]:
        return index if layout == "NHWC" else (index[0], index[2], index[3], index[1])

    def tap(row: Any, column: Any, source: Any, channel: Any) -> tuple[Any, ...]:
        return (
            (row, column, source, channel) if layout == "NHWC" else (channel, source, row, column)
        )

    group_in, group_out = ci // groups, co // groups
    image = te.placeholder(stored(n, h, w, ci), dtype, "X")
    weights = te.placeholder(tap(kh, kw, group_in, co), _weight_type(dtype), "W")

    def bordered(*index: Any) -> Any:
        batch, row, column, channel = logical(index)
        y, x = row - padding, column - padding
        inside = tirx.all(y >= 0, y < h, x >= 0, x < w)
        return tirx.if_then_else(inside, image(*stored(batch, y, x, channel)), tirx.const(0, dtype))

    source = image
    if padding:
        source = te.compute(stored(n, h + 2 * padding, w + 2 * padding, ci), bordered, name="pad")
    ry, rx = te.reduce_axis((0, kh), "ry"), te.reduce_axis((0, kw), "rx")
    rc = te.reduce_axis((0, group_in), "rc") if group_in > 1 else None
    axes = [
        axis for axis in ((ry, rx, rc) if layout == "NHWC" else (rc, ry, rx)) if axis is not None
    ]

    def term(*index: Any) -> Any:
        batch, row, column, channel = logical(index)
        within = 0 if rc is None else rc
        first = 0 if groups == 1 else channel // group_out * group_in
        y, x = row * stride + ry * dilation, column * stride + rx * dilation
        pixel = source(*stored(batch, y, x, first + within))
        return te.sum(_product(dtype, pixel, weights(*tap(ry, rx, within, channel))), axes)

    out_h = window_count(h, kh, stride, padding, dilation)
    out_w = window_count(w, kw, stride, padding, dilation)
    shape = stored(n, out_h, out_w, co)
    return [image, weights, *_summed(dtype, shape, term, "Y", layout.index("C"), bias, relu)]


def _depthwise_conv2d(dtype: str, c: int, **window: Any) -> list[te.Tensor]:
    return _conv2d(dtype, ci=c, co=c, groups=c, **window)


def _row_sum(shape: tuple[int, int], term: Callable[[Any, Any], Any], name: str) -> te.Tensor:
    r = te.reduce_axis((0, shape[1]), "k")
    return te.compute(shape[:1], lambda i: te.sum(term(i, r), r), name=name)


def _softmax(dtype: str, m: int, n: int) -> list[te.Tensor]:
    x, wide = te.placeholder((m, n), dtype, "X"), dtypes.wide(dtype)
    r = te.reduce_axis((0, n), "k")
    peak = te.compute((m,), lambda i: te.max(x[i, r].astype(wide), r), name="peak")
    power = te.compute((m, n), lambda i, j: te.exp(x[i, j].astype(wide) - peak[i]), name="power")
    total = _row_sum((m, n), power, "total")
    scale = te.compute((m,), lambda i: tirx.const(1, wide) / total[i], name="scale")
    return [x, te.compute((m, n), lambda i, j: (power[i, j] * scale[i]).astype(dtype), name="Y")]


def _inverse_rms(shape: tuple[int, int], value: Callable[[Any, Any], Any], eps: float) -> te.Tensor:
    squares = _row_sum(shape, lambda i, j: value(i, j) * value(i, j), "squares")
    one, length, epsilon = (tirx.const(number, squares.dtype) for number in (1, shape[1], eps))
    return te.compute(shape[:1], lambda i: one / te.sqrt(squares[i] / length + epsilon), "scale")


def _layer_norm(dtype: str, m: int, n: int, eps: float) -> list[te.Tensor]:
    x, wide = te.placeholder((m, n), dtype, "X"), dtypes.wide(dtype)
    gamma, beta = te.placeholder((n,), dtype, "gamma"), te.placeholder((n,), dtype, "beta")
    total = _row_sum((m, n), lambda i, j: x[i, j].astype(wide), "total")

    def centred(i: Any, j: Any) -> Any:
        return x[i, j].astype(wide) - total[i] / tirx.const(n, wide)

    scale = _inverse_rms((m, n), centred, eps)

    def result(i: Any, j: Any) -> Any:
        scaled = centred(i, j) * scale[i] * gamma[j].astype(wide)
        return (scaled + beta[j].astype(wide)).astype(dtype)

    return [x, gamma, beta, te.compute((m, n), result, name="Y")]


def _rms_norm(dtype: str, m: int, n: int, eps: float) -> list[te.Tensor]:
    x, wide = te.placeholder((m, n), dtype, "X"), dtypes.wide(dtype)
    gamma = te.placeholder((n,), dtype, "gamma")
    scale = _inverse_rms((m, n), lambda i, j: x[i, j].astype(wide), eps)

    def result(i: Any, j: Any) -> Any:
        return (x[i, j].astype(wide) * scale[i] * gamma[j].astype(wide)).astype(dtype)

    return [x, gamma, te.compute((m, n), result, name="Y")]


def _embedding(dtype: str, n: int, vocab: int, dim: int) -> list[te.Tensor]:
    table, ids = te.placeholder((vocab, dim), dtype, "table"), te.placeholder((n,), "int32", "ids")
    return [table, ids, te.compute((n, dim), lambda i, j: table[ids[i], j], name="Y")]


_BUILDERS: dict[str, Callable[..., list[te.Tensor]]] = {
    "matmul": _matmul,
    "dense": _dense,
    "batch_matmul": _batch_matmul,
    "conv2d": _conv2d,
    "depthwise_conv2d": _depthwise_conv2d,
    "softmax": _softmax,
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "embedding": _embedding,
}
