"""The kinds of operator that a GPU's pools are of. A seed draws each one's shape and type."""

from collections.abc import Callable

from benchmarks import cases
from benchmarks.cases import Case, from_catalog
from benchmarks.suite import Draw, drawn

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


_KINDS: dict[str, Callable[[Draw], Case]] = {
    "matmul": lambda d: _product(d, "matmul", d.between(128, 4096)),
    "large_matmul": lambda d: _call(
        d, "matmul", _OF_PRODUCTS, **{size: d.between(1536, 6144, 128) for size in "mnk"}
    ),
    "dense": lambda d: _product(d, "dense", d.between(128, 4096), bias="true"),
    "few_rows": lambda d: _product(d, "matmul", d.between(16, 256)),
    "matrix_vector": lambda d: _product(d, d.rng.choice(["matmul", "dense"]), d.between(1, 8)),
    "batch_matmul": _batched,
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
