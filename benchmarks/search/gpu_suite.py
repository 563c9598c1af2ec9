"""The kinds of operator that a GPU's pools are of. A seed draws each one's shape and type."""

from collections.abc import Callable
from typing import Any

from tvm import te

from benchmarks import cases
from benchmarks.cases import Case, from_catalog
from benchmarks.suite import Draw, drawn
from tunefleet.core.model_program import IS_ATTENTION, LOGITS

_MOST_FLOPS, _MOST_ELEMENTS = 80e9, 40e6
_FLOATS = "float32", "float32", "float16", "bfloat16"
_OF_PRODUCTS = "float32", "float32", "float16", "float16", "bfloat16", "int8"


def _call(draw: Draw, name: str, dtypes: tuple[str, ...], **params: object) -> Case:
    listed = ",".join(f"{key}={value}" for key, value in params.items())
    return from_catalog(f"{name}:{listed},dtype={draw.rng.choice(dtypes)}")


def _product(draw: Draw, name: str, m: int, **more: object) -> Case:
    sizes = {"m": m, "n": draw.width(128, 4096), "k": draw.width(128, 4096)}
    return _call(draw, name, _OF_PRODUCTS, **sizes, **more)


def _window(draw: Draw, name: str, taps: int, side: int, **more: object) -> Case:
    window = {"kh": taps, "kw": taps, "padding": taps // 2, "stride": draw.one_of(1, 1, 2)}
    image = {"n": draw.between(1, 32), "h": side, "w": side, "bias": "true", "relu": "true"}
    return _call(draw, name, _FLOATS, **image, **window, **more)


def _convolution(draw: Draw, taps: int, **more: object) -> Case:
    channels = {"ci": draw.width(32, 512), "co": draw.width(32, 512)}
    return _window(draw, "conv2d", taps, draw.between(7, 64), **channels, **more)


def _rows(draw: Draw, name: str) -> Case:
    n = draw.between(64, 8192, draw.one_of(1, 16, 64))
    return _call(draw, name, _FLOATS, m=draw.width(128, 32768), n=n)


def _batched(d: Draw) -> Case:
    sizes = {"b": d.between(4, 128), "m": d.between(64, 1024), "n": d.width(64, 1024)}
    flag = d.rng.choice(["true", "false"])
    return _call(d, "batch_matmul", _FLOATS, **sizes, k=d.width(32, 512), transpose_b=flag)


def _attention(d: Draw) -> Case:
    heads, tokens, depth = d.between(8, 128), d.between(64, 1024), d.one_of(32, 64, 64, 128)
    dtype, r = d.rng.choice(_FLOATS), te.reduce_axis((0, depth), "k")
    q, k, v = (te.placeholder((heads, tokens, depth), dtype, name) for name in "qkv")

    def along_rows(combine: Any, x: te.Tensor) -> te.Tensor:
        key = te.reduce_axis((0, tokens), "key")
        return te.compute(x.shape[:2], lambda h, i: combine(x[h, i, key], key), f"of_{x.name}")

    def times(a: Any, b: Any) -> Any:
        return a.astype("float32") * b.astype("float32")

    square, key = (heads, tokens, tokens), te.reduce_axis((0, tokens), "key")
    scores = te.compute(square, lambda h, i, j: te.sum(times(q[h, i, r], k[h, j, r]), r), "scores")
    logits = te.compute(square, lambda *at: scores(*at) * depth**-0.5, LOGITS)
    peak = along_rows(te.max, logits)
    power = te.compute(square, lambda h, i, j: te.exp(logits[h, i, j] - peak[h, i]), "power")
    total = along_rows(te.sum, power)
    shares = te.compute(square, lambda *at: (power(*at) / total(*at[:2])).astype(dtype), "shares")
    mix = te.compute(
        q.shape, lambda h, i, j: te.sum(times(shares[h, i, key], v[h, key, j]), key), "mix"
    )
    y = te.compute(q.shape, lambda *at: mix(*at).astype(dtype), "y")
    function = te.create_prim_func([q, k, v, y]).with_attr(IS_ATTENTION, True)
    return Case(f"{heads} heads of {tokens}×{depth} in {dtype}", function)


_KINDS: dict[str, Callable[[Draw], Case]] = {
    "matmul": lambda d: _product(d, "matmul", d.between(128, 4096)),
    "large_matmul": lambda d: _call(
        d, "matmul", _OF_PRODUCTS, **{size: d.between(1536, 6144, 128) for size in "mnk"}
    ),
    "dense": lambda d: _product(d, "dense", d.between(128, 4096), bias="true"),
    "few_rows": lambda d: _product(d, "matmul", d.between(16, 256)),
    "matrix_vector": lambda d: _product(d, d.rng.choice(["matmul", "dense"]), d.between(1, 8)),
    "batch_matmul": _batched,
    "attention": _attention,
    "conv_2d": lambda d: _convolution(d, 3),
    "pointwise": lambda d: _convolution(d, 1),
    "channels_first": lambda d: _convolution(d, 3, layout="NCHW"),
    "first_layer": lambda d: _window(
        d, "conv2d", d.one_of(3, 7), d.between(96, 320), ci=3, co=d.width(16, 96)
    ),
    "depthwise": lambda d: _window(
        d, "depthwise_conv2d", d.one_of(3, 3, 5, 7), d.between(14, 112), c=d.width(32, 960)
    ),
    "max_pool": lambda d: cases.max_pool(d.between(56, 400), d.width(32, 256), d.one_of(2, 3)),
    "embedding": lambda d: _call(
        d, "embedding", _FLOATS, n=d.between(128, 8192), vocab=8000, dim=d.width(128, 2048)
    ),
    "softmax": lambda d: _rows(d, "softmax"),
    "layer_norm": lambda d: _rows(d, "layer_norm"),
    "rms_norm": lambda d: _rows(d, "rms_norm"),
}
KINDS = [*_KINDS]


def case_of(name: str) -> Case:
    return drawn(name, _KINDS, _MOST_FLOPS, _MOST_ELEMENTS)
