"""NaNs and infinities pass through maxima and minima as they do in NumPy, ONNX's reference."""

import re

import numpy as np
import pytest
import tvm
from numpy.lib.stride_tricks import sliding_window_view
from tvm import s_tir

from tests.support import gpus, kernels, onnx_models
from tests.support.onnx_models import model
from tunefleet.compiler import build

pytestmark = pytest.mark.slow


def image(seed):
    """With a NaN at the start, in the middle and at the end of a row, and some infinities."""
    x = np.random.default_rng(seed).normal(0, 2, (1, 4, 6, 9)).astype("float32")
    x[0, 0, [0, 2, 5], np.roll([0, 4, 8], seed)] = np.nan
    x[0, 1], x[0, 2] = -np.inf, np.inf
    x[0, 3, [0, 1], 2] = -np.inf, np.inf
    return x


def pooled(x, size):
    return sliding_window_view(x, (size, size), (2, 3)).max((4, 5))


def log_softmax(x):
    with np.errstate(invalid="ignore"):
        lowered = x - x.max(-1, keepdims=True)
        return lowered - np.log(np.exp(lowered).sum(-1, keepdims=True))


X, Z = image(0), image(1)
FORMULAS = {
    "Relu (x)": np.maximum(X, 0),
    "Clip (x, low, high)": np.clip(X, -1, 1.5),
    "Max (low, x)": np.maximum(X, -1),
    "Max (x, z)": np.maximum(X, Z),
    "Min (x, z, high)": np.minimum(np.minimum(X, Z), 1.5),
    "HardSigmoid (x)": np.clip(0.2 * X + 0.5, 0, 1),
    "Mul (x, zero)": np.where(np.isfinite(X), 0, np.nan),
    "Sub (x, x)": np.where(np.isfinite(X), 0, np.nan),
    "LogSoftmax (x)": log_softmax(X),
    "ReduceMax <axes = [3]> (x)": X.max(3, keepdims=True),
    "ReduceMin <axes = [2]> (x)": X.min(2, keepdims=True),
    "GlobalMaxPool (x)": X.max((2, 3), keepdims=True),
    "MaxPool <kernel_shape = [2, 2]> (x)": pooled(X, 2),
    "MaxPool <kernel_shape = [5, 5]> (x)": pooled(X, 5),
}


@pytest.mark.parametrize("scheduled", [False, True])
def test_a_model_keeps_them(scheduled):
    outputs = ", ".join(f"float[?,?,?,?] y{n}" for n in range(len(FORMULAS)))
    source = model(
        f"(float[1,4,6,9] x, float[1,4,6,9] z) => ({outputs})",
        " ".join(f"y{n} = {formula}" for n, formula in enumerate(FORMULAS)),
        **{"low": np.float32(-1), "high": np.float32(1.5), "zero": np.float32(0)},
    )

    results = onnx_models.compiled(source, scheduled)(X, Z)

    for (formula, expected), ours in zip(FORMULAS.items(), results, strict=True):
        np.testing.assert_allclose(ours, expected, atol=1e-6, err_msg=formula)


def test_the_kernels_outside_any_group_keep_them():
    source = model(
        "(float[1,1,4] x) => (float[1,1,3] pool, float peak, float positive, int64[1,1,1] at)",
        """
        pool = MaxPool <kernel_shape = [2]> (x)
        peak = ReduceMax <keepdims = 0> (x)
        positive = Relu (peak)
        at = ArgMax <axis = 2> (x)
        """,
    )
    x = np.array([[[1, np.nan, 3, 2]]], "float32")

    pool, peak, positive, at = onnx_models.compiled(source)(x)

    np.testing.assert_equal(pool.ravel(), [np.nan, np.nan, 3])
    np.testing.assert_equal([peak, positive, at.item()], [np.nan, np.nan, 1])


def test_missing_values_are_still_found_after_a_clip():
    source = model(
        "(float[4] x) => (float[4] y)",
        "c = Clip (x, low, high) missing = IsNaN (c) y = Where (missing, fill, c)",
        **{"low": np.float32(-2), "high": np.float32(2), "fill": np.float32(0.5)},
    )

    (y,) = onnx_models.compiled(source)(np.array([np.nan, -9, 1, np.inf], "float32"))

    assert y.tolist() == [0.5, -2, 1, 2]


def test_the_catalogs_relu_keeps_a_nan():
    module = kernels.module_of(kernels.parse_operator("dense:m=3,n=1,k=1,relu=true"))
    x, weights = np.array([[np.nan], [-1], [2]], "float32"), np.ones((1, 1), "float32")

    y = kernels.run(tvm.tirx.build(module, "llvm"), x, weights, np.zeros_like(x))

    np.testing.assert_equal(y.ravel(), [np.nan, 0, 2])


@pytest.mark.parametrize(
    ("formula", "expected"),
    [("Relu (x)", ["vmaxps"]), ("Clip (x, low, high)", ["vmaxps", "vminps"])],
)
def test_a_constant_limit_takes_one_instruction_on_x86(formula, expected):
    source = model(
        "(float[8] x) => (float[8] y)", f"y = {formula}", low=np.float32(-1), high=np.float32(6)
    )
    (function,) = onnx_models.parse(source).functions
    schedule = s_tir.Schedule(kernels.module_of(function))
    schedule.vectorize(*schedule.get_loops("y"))
    target = {"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": "haswell"}

    assembly = tvm.tirx.build(schedule.mod, tvm.target.Target(target)).inspect_source("asm")

    assert re.findall(r"\bv(?:max|min|cmp\w*|blendv|andn?|or)ps", assembly) == expected


def test_the_kernels_that_keep_them_compile_for_a_gpu():
    source = model(
        "(float[1,4,6,9] x) => (float[1,4,5,1] y)",
        "p = MaxPool <kernel_shape = [2, 2]> (x) y = ReduceMax <axes = [3]> (p)",
    )

    for function in onnx_models.parse(source).functions:
        assert gpus.architecture_of(build.build_candidate(gpus.request_for(function))) == "sm_90a"
