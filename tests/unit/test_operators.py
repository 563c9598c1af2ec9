"""Each catalog operator against NumPy or SciPy."""

import numpy as np
import pytest
import scipy.signal
import scipy.special
import tvm

from tests.support import kernels
from tunefleet.core import catalog, dtypes, tensors
from tunefleet.protocol.operator_strings import read_operator

pytestmark = pytest.mark.slow


def convolve(x, w, /, *, stride, padding, dilation, groups, layout, **_):
    if layout == "NHWC":
        x, w = x.transpose(0, 3, 1, 2), w.transpose(3, 2, 0, 1)
    x = np.pad(x, [(0, 0), (0, 0), (padding, padding), (padding, padding)])
    spread = np.zeros([*w.shape[:2], *((size - 1) * dilation + 1 for size in w.shape[2:])])
    spread[:, :, ::dilation, ::dilation] = w
    inputs, per_group = np.split(x, groups, axis=1), len(w) // groups
    y = [
        scipy.signal.correlate(inputs[n // per_group], taps[None], "valid", "direct")
        for n, taps in enumerate(spread)
    ]
    y = np.concatenate(y, axis=1)[:, :, ::stride, ::stride]
    return y.transpose(0, 2, 3, 1) if layout == "NHWC" else y


def finish(y, rest, *, relu, layout="NHWC", **_):
    for bias in rest:
        y = y + (bias if layout == "NHWC" else bias[:, None, None])
    return np.maximum(y, 0) if relu else y


def normalise(x, eps):
    return x / np.sqrt(np.mean(x * x, axis=1, keepdims=True) + eps)


EXPECTED = {
    "matmul": lambda a, b, **p: a @ b,
    "dense": lambda x, w, *rest, **p: finish(x @ w.T, rest, **p),
    "batch_matmul": lambda x, y, **p: x @ (y.transpose(0, 2, 1) if p["transpose_b"] else y),
    "conv2d": lambda x, taps, *rest, **p: finish(convolve(x, taps, **p), rest, **p),
    "depthwise_conv2d": lambda x, taps, *rest, **p: finish(
        convolve(x, taps, groups=p["c"], **p), rest, **p
    ),
    "softmax": lambda x, **p: scipy.special.softmax(x, axis=1),
    "layer_norm": lambda x, g, beta, **p: (
        normalise(x - x.mean(axis=1)[:, None], p["eps"]) * g + beta
    ),
    "rms_norm": lambda x, g, **p: normalise(x, p["eps"]) * g,
    "embedding": lambda table, ids, **p: table[ids.astype(int)],
}

WINDOWS = [
    "kh=1,kw=1",
    "kh=3,kw=2,stride=2,padding=1,bias=true",
    "kh=3,kw=3,dilation=2,padding=2,relu=true,bias=true",
]
CASES = [
    *(
        f"{text},dtype={dtype}"
        for name, text in kernels.SMALL_OPERATORS.items()
        for dtype in catalog.OPERATORS[name].dtypes
    ),
    "dense:m=3,n=5,k=7",
    "batch_matmul:b=2,m=3,n=5,k=7",
    "layer_norm:m=3,n=10,eps=0.5",
    *(
        f"{operator},n=2,h=9,w=7,{window},layout={layout}"
        for operator in ("conv2d:ci=4,co=6", "conv2d:ci=4,co=6,groups=2", "depthwise_conv2d:c=5")
        for window in WINDOWS
        for layout in ("NHWC", "NCHW")
    ),
]


def test_softmax_handles_masked_and_widely_spread_inputs():
    x = np.linspace(-120, 30, 4 * 64, dtype="float32").reshape(64, 4).T.copy()
    x[0, :5] = -np.inf
    module = kernels.module_of(kernels.parse_operator("softmax:m=4,n=64"))

    actual = kernels.run(tvm.tirx.build(module, "llvm"), x, x)

    np.testing.assert_allclose(actual, scipy.special.softmax(x, axis=1), rtol=2e-6, atol=1e-37)


@pytest.mark.parametrize("text", CASES)
def test_operator_computes_what_its_name_says(text):
    workload = read_operator(text)
    call = catalog.resolve(workload["op"], workload["params"], workload["dtype"])
    function = kernels.parse_operator(text)
    arrays = [
        tensors.random_array(argument, seed, *tensors.default_range(argument, positive=False))
        for seed, argument in enumerate(function.signature.arguments)
    ]
    expected = EXPECTED[call.name](*(a.astype("float64") for a in arrays[:-1]), **call.params)

    actual = kernels.run(tvm.tirx.build(kernels.module_of(function), "llvm"), *arrays)

    tolerance = 40 * dtypes.FLOATS["float32"].epsilon if call.dtype in dtypes.FLOATS else 0
    if call.dtype in ("float16", "bfloat16"):
        tolerance = dtypes.FLOATS[call.dtype].epsilon
    assert actual.shape == expected.shape
    np.testing.assert_allclose(
        actual.astype("float64"), expected, rtol=tolerance, atol=tolerance * abs(expected).mean()
    )
