"""A float model in bytes: the arithmetic, its check, and the mix that stays within an error."""

import io

import numpy as np
import pytest

from tests.support import onnx_models
from tests.support.onnx_models import model
from tunefleet.core.hardware import BFLOAT16_DOT, BYTE_DOT
from tunefleet.core.model_choice import choose
from tunefleet.core.model_plan import ErrorLimit, Implementation, Plan, Site, Steps
from tunefleet.core.tensors import norm_of_error
from tunefleet.errors import BadInput
from tunefleet.models.integer_operands import IntegerOperands
from tunefleet.models.steps_of_bytes import factors_of, of_input, spanning

RNG = np.random.default_rng(0)
FORMS = pytest.mark.parametrize("features", [(), (BYTE_DOT,)], ids=["int16", "bytes"])

LAYERS = model(
    "(float[n,8,9,9] x) => (float[n,12] y)",
    """
    a = Conv <pads = [1, 1, 1, 1]> (x, w0, b0) r = Relu (a)
    b = Conv <strides = [2, 2]> (r, w1) s = Sigmoid (b) m = Mul (b, s)
    c = Conv <pads = [0, 1, 2, 0]> (m, w2) f = Flatten (c)
    d = MatMul (f, w3) t = Tanh (d)
    y = Gemm <transB = 1, alpha = 0.5> (t, w4, b4)
    """,
    w0=(16, 8, 3, 3),
    b0=(16,),
    w1=(24, 16, 1, 1),
    w2=(16, 24, 3, 3),
    w3=RNG.normal(0, 0.1, (320, 32)).astype("float32"),
    w4=(12, 32),
    b4=(12,),
)


def images(count, batch=3):
    return [RNG.normal(size=(batch, 8, 9, 9)).astype("float32") for _ in range(count)]


def npz(x):
    np.savez(file := io.BytesIO(), x=x)
    return file.getvalue()


def error_of(folder, source, x):
    (exact,) = onnx_models.unoptimised(source).run(None, {"x": x})
    return norm_of_error(onnx_models.runner_for(folder)(x)[0], exact)


@pytest.mark.parametrize(
    ("least", "greatest", "zero"),
    [(0, 6, 0), (-0.17, 9, 8), (-1, 5, 32), (-3, 3, 128), (-4, 0, 128)],
)
def test_steps_reach_both_ends_of_every_channel(least, greatest, zero):
    ends = (np.array([[least], [greatest]]) * [1, 0.3, 1e-3, 0]).astype("float32")

    steps = spanning(*ends)

    assert steps.zero == zero
    assert np.abs(of_input(steps, ends, 1) - ends * factors_of(steps)).max() <= 0.5
    assert np.abs(of_input(steps, ends, 1)).max() >= 32
    assert steps == Steps.model_validate_json(steps.model_dump_json())


@pytest.mark.slow
@FORMS
@pytest.mark.parametrize("batch", [[3], {"min": 1, "max": 5}], ids=["fixed", "ranged"])
def test_every_implementation_passes_the_check_and_is_near_the_float_model(features, batch):
    samples = map(npz, images(3))
    parsed = onnx_models.parse(
        LAYERS, *samples, precision="int8", features=features, dims={"n": batch}
    )
    sites, kernels = parsed.model.plan.sites, onnx_models.first_guesses(parsed)

    for pick in (0, -1):
        choices = [range(len(site.implementations))[pick] for site in sites]
        folder = onnx_models.build(parsed, choices, kernels, for_stock=True)

        assert parsed.model.plan.rounded_products(choices).keys() == {"a", "b", "c", "d", "y"}
        assert onnx_models.checked(parsed, folder, choices=choices).mismatch is None
        assert 1e-3 < error_of(folder, LAYERS, *images(1)) < 0.06


@FORMS
def test_the_check_finds_a_sum_that_is_off_by_a_little(features, monkeypatch):
    right = IntegerOperands.constants

    def one_weight_off(self, weights):
        steps, *others = right(self, weights)
        steps.flat[np.abs(steps).argmin()] += 1
        return [steps, *others]

    monkeypatch.setattr(IntegerOperands, "constants", one_weight_off)
    parsed = onnx_models.parse(
        LAYERS, npz(*images(1)), precision="int8", features=features, dims={"n": [3]}
    )

    assert "first differs" in onnx_models.checked(parsed, onnx_models.build(parsed)).mismatch


def test_a_model_that_draws_random_numbers_is_refused():
    body = "r = RandomNormalLike (x) s = Add (x, r) y = MatMul (s, w)"
    source = model("(float[4,16] x) => (float[4,16] y)", body, w=(16, 16))

    with pytest.raises(BadInput, match="draws random numbers"):
        onnx_models.parse(source, npz(np.ones((4, 16), "float32")), precision="int8")


def loud_and_quiet():
    """Both layers do as much work, but the second adds little to the result."""
    body = "a = MatMul (x, w0) b = MatMul (x, w1) small = Mul (b, little) y = Add (a, small)"
    weights = {"w0": (64, 48), "w1": (64, 48), "little": np.float32(0.05)}
    return model("(float[32,64] x) => (float[32,48] y)", body, **weights)


def rows(count):
    return [RNG.normal(size=(32, 64)).astype("float32") for _ in range(count)]


def test_a_mix_rounds_the_layer_that_the_output_hardly_feels():
    source, features = loud_and_quiet(), (BFLOAT16_DOT, BYTE_DOT)
    parsed = onnx_models.parse(
        source, *map(npz, rows(4)), precision="auto", features=features, max_error=4e-3
    )
    plan = parsed.model.plan
    options = [one for site in plan.sites for one in site.implementations]
    times_s = {o.kernel: {"bf16": 2, "int8": 1}[o.rounds_to] if o.rounds else 4 for o in options}

    choices = choose(plan, times_s).implementations
    folder = onnx_models.build(parsed, choices)
    reply = onnx_models.checked(parsed, folder, choices=choices)

    assert (plan.limit.seen, plan.limit.held_out) == ((0, 2), (1, 3))
    assert {one.rounds: one.rounds_to for one in plan.chosen(choices)} == {
        ("a",): "bf16",
        ("b",): "int8",
    }
    assert reply.held_out_error == pytest.approx(plan.expected_error(choices), rel=0.2)
    assert error_of(folder, source, *rows(1)) == pytest.approx(reply.held_out_error, rel=0.2)


def test_a_held_out_sample_that_leaves_the_range_fails_the_check():
    first, second = rows(2)
    parsed = onnx_models.parse(
        loud_and_quiet(), npz(first), npz(3 * second), precision="auto", features=(), max_error=0.03
    )
    choices = [len(site.implementations) - 1 for site in parsed.model.plan.sites]

    reply = onnx_models.checked(parsed, onnx_models.build(parsed, choices), choices=choices)

    assert "output 'y' has an error of" in reply.mismatch
    assert reply.excess > 3


@pytest.mark.parametrize(
    ("allowed", "rounded"), [(0, ""), (0.9, ""), (1.1, "a"), (2.3, "ab"), (3.8, "abc")]
)
def test_the_choice_saves_the_most_time_for_the_error_that_is_allowed(allowed, rounded):
    def site(number, name):
        exact = Implementation(kernel="exact", reads=["plain"], writes="plain")
        narrow = exact.model_copy(
            update={"kernel": "narrow", "rounds": (name,), "error": number + 1}
        )
        return Site(inputs=[number], output=number + 1, implementations=[narrow, exact])

    plan = Plan(
        sites=[site(*pair) for pair in enumerate("abc")],
        layout_changes={},
        other_calls={},
        guessed_s={"exact": 2, "narrow": 1},
        limit=ErrorLimit(max_error=1, seen=[0], held_out=[1]),
    )

    choice = choose(plan, {"narrow": 1}, allowed_error=allowed)

    assert "".join(plan.rounded_products(choice.implementations)) == rounded
