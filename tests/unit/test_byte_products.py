"""On AVX2, products of bytes use the instruction that saturates, and are exact all the same."""

import itertools

import numpy as np
import pytest

from tests.support import onnx_models
from tests.support.instructions import instructions_in
from tests.support.kernels import HARDWARE
from tests.support.onnx_models import model
from tests.unit.test_model_int8 import LAYERS, error_of, npz
from tunefleet.core import isas
from tunefleet.core.model_choice import choose
from tunefleet_runtime import Session

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif("x86-64-v3" not in HARDWARE.isas, reason="this CPU has no AVX2"),
]

RNG = np.random.default_rng(0)


def parse(source, *samples, **more):
    return onnx_models.parse(source, *samples, features=(), has_only_avx2=True, **more)


def built(parsed):
    choices = choose(parsed.model.plan, {}).implementations
    return onnx_models.build(parsed, choices, onnx_models.ranged_guesses(parsed)), choices


def writers(parsed):
    return {each.writer for each in onnx_models.program_of(parsed).functions.values()} - {None}


def weights(*shape, outputs):
    """Mostly small. The first outputs are as large as can be."""
    drawn = np.clip(RNG.normal(0, 25, shape).round(), -128, 127).astype("int8")
    by_output = np.moveaxis(drawn, outputs, 0)
    by_output[:2] = np.reshape([-128, 127], (2, *[1] * (len(shape) - 1)))
    return drawn


def normal(count, *shape):
    return RNG.normal(size=(count, *shape)).astype("float32")


def extremes(*shape):
    kinds = [255], [0, 254, 255], [*range(100, 120)], [*range(20)] * 9 + [255], [255] * 30 + [0]
    return [RNG.choice(np.array(values, "uint8"), shape) for values in kinds]


def test_only_a_cpu_with_avx2_and_nothing_wider_is_taken_for_one():
    found = {n: isas.has_only_avx2(isas.restrict(HARDWARE, n)) for n in isas.NAMES}

    assert [name for name, has in found.items() if has] == ["x86-64-v3"]


@pytest.mark.parametrize(("depth", "columns"), [(4, 24), (68, 83), (1028, 300)])
def test_a_matmul_is_exact_at_every_size(depth, columns):
    w = weights(depth, columns, outputs=1)
    signature = f"(uint8[b,n,{depth}] x) => (int32[b,n,{columns}] y)"
    dims = {"b": {"min": 1, "max": 3}, "n": {"min": 1, "max": 300}}
    parsed = parse(model(signature, "y = MatMulInteger (x, w)", w=w), dims=dims)
    session = Session(folder := built(parsed)[0])

    assert writers(parsed) == {"bytes"}
    assert "vpmaddubsw" in " ".join(instructions_in(folder / "model_session.so"))
    for shape in ((1, 1), (1, 4), (3, 3), (2, 49), (1, 299)):
        for x in extremes(*shape, depth):
            np.testing.assert_array_equal(session.run(None, {"x": x})[0], x.astype("int32") @ w)


@pytest.mark.parametrize(
    ("image", "window", "settings", "zero"),
    [
        ((2, 3, 17, 12), (7, 7), "<strides = [2, 2], pads = [3, 3, 3, 3]>", 0),
        ((1, 40, 9, 8), (3, 2), "<dilations = [2, 1], pads = [1, 0, 2, 1]>", 7),
        ((1, 8, 9, 9), (1, 1), "<strides = [2, 3]>", 200),
        ((3, 12, 21), (5,), "<pads = [2, 2]>", 0),
        ((1, 4, 1, 1), (1, 1), "", 0),
    ],
)
def test_a_convolution_is_exact(image, window, settings, zero):
    w, result = weights(37, image[1], *window, outputs=0), ",".join("?" * len(image))
    source = model(
        f"(uint8{list(image)} x) => (int32[{result}] y)",
        f"y = ConvInteger {settings} (x, w, z)",
        w=w,
        z=np.uint8(zero),
    )
    in_floats = model(
        f"(float{list(image)} x) => (float[{result}] y)",
        f"y = Conv {settings} (x, w)",
        w=w.astype("float32"),
    )
    parsed = parse(source)
    session = Session(built(parsed)[0])

    assert "bytes" in writers(parsed)
    for x in extremes(*image):
        (exact,) = onnx_models.unoptimised(in_floats).run(None, {"x": x.astype("float32") - zero})
        np.testing.assert_array_equal(session.run(None, {"x": x})[0], exact)


@pytest.mark.parametrize("sizes", [[127] * 32, [128] * 32, [40] * 32, [127, 127] + [0] * 30])
def test_sums_are_exact_on_both_sides_of_what_sixteen_bits_hold(sizes):
    """Each input leaves the mean along a column of weights, a little further than the last."""
    column = np.array(sizes) * (-1 if 128 in sizes else 1)
    w = np.stack([column, column // 2], 1).astype("int8")
    source = model("(uint8[16,32] x) => (int32[16,2] y)", "y = MatMulInteger (x, w)", w=w)
    session = Session(built(parse(source))[0])

    for mean, value, row in itertools.product((0, 128, 255), range(256), (0, 15)):
        x = np.full((16, 32), mean, "uint8")
        x[row, column != 0] = value
        np.testing.assert_array_equal(session.run(None, {"x": x})[0], x.astype("int32") @ w)


def test_a_float_model_is_quantised_for_it_and_passes_the_check():
    parsed = parse(
        LAYERS, *map(npz, normal(3, 3, 8, 9, 9)), precision="int8", dims={"n": {"min": 1, "max": 5}}
    )
    folder, choices = built(parsed)

    assert "bytes" in writers(parsed)
    assert onnx_models.checked(parsed, folder, choices=choices).mismatch is None
    assert 1e-3 < error_of(folder, LAYERS, *normal(1, 3, 8, 9, 9)) < 0.06


def test_under_a_limit_it_is_used_only_where_its_error_is_allowed():
    body = "a = MatMul (x, w0) b = MatMul (x, w1) small = Mul (b, little) y = Add (a, small)"
    w0, w1 = RNG.laplace(size=(2, 64, 48)).astype("float32")
    source = model(
        "(float[32,64] x) => (float[32,48] y)", body, w0=w0, w1=w1, little=np.float32(0.05)
    )

    def rounded(max_error):
        samples = map(npz, normal(4, 32, 64))
        parsed = parse(source, *samples, precision="auto", max_error=max_error)
        plan = parsed.model.plan
        assert all(function.calls for function in parsed.functions)
        chosen = plan.chosen(choose(plan, {}).implementations)
        return sum(one.kernel in plan.written for one in chosen)

    assert 0 == rounded(1e-7) < rounded(4e-3) < rounded(0.5)
