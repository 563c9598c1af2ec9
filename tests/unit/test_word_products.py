"""The kernels that are written for AVX-512's dot products are right at every size.

On a CPU that lacks those instructions, plain arithmetic stands in for them.
"""

import numpy as np
import pytest

from tests.support import onnx_models
from tests.support.kernels import HARDWARE, ZEN_4
from tests.support.onnx_models import model
from tests.unit.test_byte_products import extremes, weights, writers
from tests.unit.test_model_int8 import LAYERS, error_of, npz
from tests.unit.test_model_precision import CONVOLUTIONS, products_of
from tests.unit.test_written_kernels import WIDE, normal, packed_heads, written
from tunefleet.compiler.patches import byte_dot, word_dot
from tunefleet.core.hardware import BFLOAT16_DOT, BYTE_DOT
from tunefleet.core.model_choice import choose
from tunefleet.core.tensors import to_bfloat16
from tunefleet.ranged.objects import compile_ranged
from tunefleet.session_library.instructions import needed_features
from tunefleet_runtime import Session

pytestmark = pytest.mark.slow

WORDS, FLOATS = "<16 x i32>", "<16 x float>"


def bytes_in_plain_arithmetic():
    steps, total = [], "%sums"
    for n in range(4):
        for name, shift in (("data", "lshr"), ("weights", "ashr")):
            steps.append(f"%{name}.up{n} = shl {WORDS} %{name}, splat (i32 {24 - 8 * n})")
            steps.append(f"%{name}{n} = {shift} {WORDS} %{name}.up{n}, splat (i32 24)")
        steps.append(f"%p{n} = mul {WORDS} %data{n}, %weights{n}")
        steps.append(f"{(new := '%x' if n == 3 else f'%t{n}')} = add {WORDS} {total}, %p{n}")
        total = new
    return " ".join(steps)


def pairs_in_plain_arithmetic():
    steps = []
    for half, move, by in (("low", "shl", 16), ("high", "and", -65536)):
        for name in ("vector", "broadcast"):
            steps.append(f"%{name}.{half}.bits = {move} {WORDS} %{name}, splat (i32 {by})")
            steps.append(f"%{name}.{half} = bitcast {WORDS} %{name}.{half}.bits to {FLOATS}")
        steps.append(f"%{half} = fmul {FLOATS} %vector.{half}, %broadcast.{half}")
    return f"{' '.join(steps)} %t = fadd {FLOATS} %sums, %high %new = fadd {FLOATS} %t, %low"


@pytest.fixture
def instructions(monkeypatch):
    if BYTE_DOT not in HARDWARE.features:
        monkeypatch.setattr(byte_dot, "_with_vnni", bytes_in_plain_arithmetic)
    if BFLOAT16_DOT not in HARDWARE.features:
        monkeypatch.setattr(word_dot, "_in_bfloat16", pairs_in_plain_arithmetic)


def parse(source, *samples, **more):
    return onnx_models.parse(source, *samples, features=(BYTE_DOT, BFLOAT16_DOT), **more)


def built(parsed, cores=2):
    """A small cache cuts even these rows into several panels."""
    hardware = WIDE.model_copy(update={"cores": cores, "l2_bytes": 64 << 10})
    choices = choose(parsed.model.plan, {}).implementations
    return onnx_models.build(parsed, choices, written(parsed, hardware)), choices


def rounded(x):
    return to_bfloat16(x).astype("float32")


def span(least, most):
    return {"min": least, "max": most}


@pytest.mark.parametrize(
    ("depth", "columns", "cores"), [(5, 3, 2), (68, 83, 3), (1028, 130, 6), (64, 256, 2)]
)
def test_a_matmul_of_bytes_is_exact_at_every_size(instructions, depth, columns, cores):
    w = weights(depth, columns, outputs=1)
    signature = f"(uint8[b,n,{depth}] x) => (int32[b,n,{columns}] y)"
    source = model(signature, "y = MatMulInteger (x, w)", w=w)
    parsed = parse(source, dims={"b": span(1, 3), "n": span(1, 300)})
    session = Session(built(parsed, cores)[0])

    assert writers(parsed) == {"words"}
    for shape in (*((1, n) for n in range(1, 20)), (2, 49), (3, 299)):
        x = extremes(*shape, depth)[1]
        np.testing.assert_array_equal(session.run(None, {"x": x})[0], x.astype("int32") @ w)


@pytest.mark.parametrize(("depth", "columns"), [(9, 17), (330, 100)])
def test_a_matmul_sums_rounded_operands_and_keeps_a_nan_in_its_row(instructions, depth, columns):
    w, bias = normal(depth, columns), normal(columns)
    source = model(
        f"(float[{depth},n] x, float[n,{columns}] r) => (float[n,{columns}] y)",
        "p = Gemm <transA = 1> (x, w, bias) y = Add (p, r)",
        w=w,
        bias=bias,
    )
    parsed = parse(source, precision="bf16", dims={"n": span(0, 200)})
    session = Session(built(parsed)[0])

    assert writers(parsed) == {"words"}
    for rows in (0, 1, 7, 13, 199):
        x, residual = normal(depth, rows), normal(rows, columns)
        x[0, 1:2], x[-1, 3:4] = np.nan, np.inf
        exact = rounded(x).T.astype("float64") @ rounded(w) + bias + residual
        np.testing.assert_allclose(session.run(None, {"x": x, "r": residual})[0], exact, atol=1e-4)


WINDOWS = [
    ((2, 3, 37, 41), (7, 7), "<strides = [2, 2], pads = [3, 3, 3, 3]>"),
    ((1, 2, 19, 18), (3, 3), ""),
    ((1, 41, 29, 28), (3, 2), "<dilations = [2, 1], pads = [1, 0, 2, 1]>"),
    ((1, 8, 9, 9), (1, 1), "<strides = [2, 3]>"),
    ((2, 16, 9, 9), (3, 1), "<strides = [4, 1]>"),
    ((3, 12, 221), (5,), "<pads = [6, 6], dilations = [3]>"),
    ((1, 4, 5, 6, 7), (2, 3, 2), "<pads = [1, 1, 0, 0, 1, 1]>"),
]


def convolution(call, types, image, w):
    """Its last axis is a range."""
    shape, result = ",".join([*map(str, image[:-1]), "n"]), ",".join("?" * len(image))
    return model(f"({types[0]}[{shape}] x) => ({types[1]}[{result}] y)", f"y = {call} (x, w)", w=w)


@pytest.mark.parametrize(("image", "window", "settings"), WINDOWS)
def test_a_convolution_of_bytes_is_exact(instructions, image, window, settings):
    w = weights(37, image[1], *window, outputs=0)
    source = convolution(f"ConvInteger {settings}", ("uint8", "int32"), image, w)
    in_floats = convolution(f"Conv {settings}", ("float", "float"), image, w.astype("float32"))
    parsed = parse(source, dims={"n": [image[-1]]})
    session = Session(built(parsed)[0])

    assert "words" in writers(parsed)
    for x in extremes(*image):
        (exact,) = onnx_models.unoptimised(in_floats).run(None, {"x": x.astype("float32")})
        np.testing.assert_array_equal(session.run(None, {"x": x})[0], exact)


@pytest.mark.parametrize(("image", "window", "settings"), WINDOWS)
def test_a_convolution_sums_rounded_operands_at_every_width(instructions, image, window, settings):
    w = normal(70, image[1], *window)
    source = convolution(f"Conv {settings}", ("float", "float"), image, w)
    same = convolution(f"Conv {settings}", ("float", "float"), image, rounded(w))
    parsed = parse(source, precision="bf16", dims={"n": span(3, image[-1])})
    session = Session(built(parsed, cores=3)[0])

    assert "words" in writers(parsed)
    for width in (3, 4, image[-1] - 1, image[-1]):
        x = normal(*image[:-1], width)
        x[0, 0, ..., 1] = np.inf
        (exact,) = onnx_models.unoptimised(same).run(None, {"x": rounded(x)})
        np.testing.assert_allclose(session.run(None, {"x": x})[0], exact, atol=1e-4)


def test_attention_rounds_both_products_at_every_length(instructions):
    parsed = parse(packed_heads("t"), precision="bf16", dims={"t": span(1, 200)})
    folder, choices = built(parsed)
    session = Session(folder)

    assert products_of(parsed) == {"scores", "mixed"}
    assert onnx_models.checked(parsed, folder, choices=choices).mismatch is None
    for n in (1, 2, 15, 16, 17, 33, 131):
        x, mask, root = normal(2, n, 180), normal(2, 1, 1, n), np.float32(0.47)
        q, k, v = np.split(x.reshape(2, n, 9, 20).swapaxes(1, 2), 3, 1)
        powers = np.exp(rounded(q * root) @ rounded(k * root).swapaxes(2, 3) + mask)
        exact = rounded(powers / powers.sum(-1, keepdims=True)) @ rounded(v)
        ours = session.run(None, {"x": x, "mask": mask})[0].reshape(2, n, 3, 20).swapaxes(1, 2)
        # A share that lies on a rounding step may go either way.
        assert np.quantile(np.abs(ours - exact), 0.9) < 1e-6
        np.testing.assert_allclose(ours, exact, atol=4e-3)


def test_a_first_layer_is_rounded_too_and_passes_the_check(instructions):
    parsed = parse(CONVOLUTIONS, precision="bf16")
    folder, choices = built(parsed)

    assert products_of(parsed) == {"shallow", "wide", "strided", "y"}
    assert onnx_models.checked(parsed, folder, choices=choices).mismatch is None


def test_a_float_model_is_quantised_for_it_and_passes_the_check(instructions):
    images = normal(4, 3, 8, 9, 9)
    parsed = parse(LAYERS, *map(npz, images[:3]), precision="int8", dims={"n": span(1, 5)})
    folder, choices = built(parsed)

    assert "words" in writers(parsed)
    assert onnx_models.checked(parsed, folder, choices=choices).mismatch is None
    assert 1e-3 < error_of(folder, LAYERS, images[3]) < 0.06


@pytest.mark.parametrize(("precision", "feature"), [("bf16", BFLOAT16_DOT), ("int8", BYTE_DOT)])
def test_the_kernels_have_the_instruction(precision, feature, tmp_path):
    source = model("(float[9,32] x) => (float[9,32] y)", "y = MatMul (x, w)", w=(32, 32))
    (request,) = written(parse(source, npz(normal(9, 32)), precision=precision), ZEN_4).values()
    (code := tmp_path / "kernel.o").write_bytes(compile_ranged(request).code)

    assert feature in {each.name for each in needed_features([code], ZEN_4.target)}


@pytest.mark.skipif(BFLOAT16_DOT not in HARDWARE.features, reason="this CPU has no bfloat16")
def test_the_instruction_rounds_as_the_reference_does():
    halves = np.arange(1 << 16, dtype="uint32")[:, None] << 16
    values = (halves + np.array([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], "uint32")).view("float32")
    x = np.pad(values.reshape(-1, 1), [(0, 0), (0, 7)])
    signature = f"(float[{len(x)},8] x) => (float[{len(x)},3] y)"
    source = model(signature, "y = MatMul (x, w)", w=np.ones((8, 3), "float32"))

    (ours,) = Session(built(parse(source, precision="bf16"))[0]).run(None, {"x": x})

    np.testing.assert_array_equal(ours[:, 0], rounded(x[:, 0]))
