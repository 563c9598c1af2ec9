"""The check of a model passes whatever rounding explains, and catches every planted fault."""

import io
from dataclasses import replace

import numpy as np
import pytest

from tests.support import onnx_models
from tests.support.onnx_models import model
from tunefleet.models.operators.every import OPERATORS
from tunefleet.models.primitives import elementwise as op
from tunefleet.models.primitives import movement as move
from tunefleet_workers.measure.model_check import differences


@pytest.mark.parametrize(
    ("ours", "theirs", "is_right"),
    [
        ([1.0, 100.005], [1.0, 100.0], True),
        ([1.02, 100.0], [1.0, 100.0], False),
        ([np.nan, 1.0], [1.0, 1.0], False),
        ([np.nan, 1.0], [np.nan, 1.0], True),
        ([3e38, 1.0], [np.inf, 1.0], False),
        ([-np.inf, 1.0], [-np.inf, 1.0], True),
        ([[1.0]], [1.0], False),
        ([100_000, 2], [100_001, 2], False),
        ([2**62, -(2**63)], [2**62 + 1, 0], False),
    ],
)
def test_outputs_must_agree(ours, theirs, is_right):
    dtype = "int64" if isinstance(theirs[0], int) else "float32"
    ours, theirs = np.array(ours, dtype), np.array(theirs, dtype)

    assert differences.is_within_tolerance(ours, theirs, None, 0) == is_right
    assert (differences.unexplained(ours, theirs, [], None, 0) is None) == is_right


@pytest.mark.parametrize(("ours", "is_right"), [(101, True), (101.1, False), (102, False)])
def test_a_step_of_a_quantiser_is_explained_by_one_that_falls_just_short(ours, is_right):
    ours, exact, disturbed = (np.array([x], "float32") for x in (ours, 100, 101 * (1 - 2e-4)))

    assert (differences.unexplained(ours, exact, [disturbed], None, 0) is None) == is_right


def number(value, dtype="float32"):
    return np.array(value, dtype)


def quantised(layers=4):
    """Values near a step's edge round either way, and each layer passes that on."""
    body = "".join(
        f"""
        q{n} = QuantizeLinear (h{n}, scale, zero)
        d{n} = DequantizeLinear (q{n}, scale, zero)
        h{n + 1} = Conv <pads = [1, 1, 1, 1]> (d{n}, w{n})
        """
        for n in range(layers)
    )
    return model(
        f"(float[1,16,32,32] h0) => (float[1,16,32,32] h{layers})",
        body,
        scale=number(0.0137),
        zero=number(128, "uint8"),
        **{f"w{n}": (16, 16, 3, 3) for n in range(layers)},
    )


def saturated(by):
    body = "h = MatMul (x, w) low = Sub (h, far) y = Sigmoid (low)"
    return model("(float[8,64] x) => (float[8,32] y)", body, w=(64, 32), far=number(by))


BOXES_AND_SCORES = model(
    "(float[8,64] x) => (float[8,32] y)",
    """
    a = MatMul (x, w0) boxes = Mul (a, wide)
    b = MatMul (x, w1) c = Softsign (b) scores = Mul (c, narrow)
    y = Concat <axis = 1> (boxes, scores)
    """,
    w0=(64, 16),
    w1=(64, 16),
    wide=number(640),
    narrow=number(0.01),
)
RESIZED = model(
    "(float[1,8,5,5] x) => (float[1,8,15,15] y)",
    'a = Conv (x, w) r = Resize <mode = "nearest"> (a, , scales) y = Relu (r)',
    w=(8, 8, 1, 1),
    scales=number([1, 1, 3, 3]),
)
ROUNDED = model("(float[64] x) => (float[64] y)", "r = Round (x) y = Neg (r)")


def reply_for(source, *samples, winograd=False):
    parsed = onnx_models.parse(source, *samples)
    choices = [
        max(
            range(len(s.implementations)),
            key=lambda n: winograd * s.implementations[n].winograd_tile,
        )
        for s in parsed.model.plan.sites
    ]
    return onnx_models.checked(parsed, onnx_models.build(parsed, choices))


def npz(**arrays):
    np.savez(stream := io.BytesIO(), **arrays)
    return stream.getvalue()


def plant(monkeypatch, operator, wrong):
    """`wrong` gets the node, and its right conversion."""
    right = OPERATORS[operator]
    faulty = replace(right, conversion=lambda source: wrong(source, right.conversion))
    monkeypatch.setitem(OPERATORS, operator, faulty)


@pytest.mark.slow
@pytest.mark.parametrize("source", [quantised(), saturated(16)], ids=["quantised", "saturated"])
def test_a_model_that_magnifies_rounding_passes_and_says_so(source):
    reply = reply_for(source, winograd=True)

    assert (reply.mismatch, reply.relative_error > 1e-4) == (None, True)
    assert reply.notes[0].startswith("the model magnifies rounding")


@pytest.mark.slow
def test_winograd_may_round_where_the_image_is_empty():
    x = np.zeros((1, 16, 12, 12), "float32")
    x[..., 5, 5] = 100
    source = model(
        "(float[1,16,12,12] x) => (float[1,16,12,12] y)",
        "y = Conv <pads = [1, 1, 1, 1]> (x, w)",
        w=(16, 16, 3, 3),
    )

    assert reply_for(source, npz(x=x), winograd=True).mismatch is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("x", "y", "call", "weights"),
    [
        ("uint8[4,64]", "int32[4,48]", "MatMulInteger (x, w)", (64, 48)),
        ("uint8[1,8,6,6]", "int32[1,16,4,4]", "ConvInteger (x, w)", (16, 8, 3, 3)),
        ("uint8[4,64]", "uint8[4,48]", "QLinearMatMul (x, s, u, w, s, z, wide, u)", (64, 48)),
        (
            "uint8[1,8,6,6]",
            "uint8[1,16,4,4]",
            "QLinearConv (x, s, u, w, s, z, wide, u)",
            (16, 8, 3, 3),
        ),
        ("uint8[4,64]", "float[4,48]", "com.microsoft.QGemm (x, s, u, w, s, z)", (64, 48)),
        ("uint8[4,64]", "float[4,48]", "com.microsoft.MatMulIntegerToFloat (x, w, s, s)", (64, 48)),
        ("float[4,64]", "float[4,48]", "com.microsoft.DynamicQuantizeMatMul (x, w, s)", (64, 48)),
        ("float[4,64]", "float[4,48]", "com.microsoft.DynamicQuantizeMatMul (x, w, v)", (64, 48)),
        (
            "uint8[1,4,16]",
            "float[1,4,16]",
            "com.microsoft.QAttention <num_heads = 2> (x, w, v, s, s)",
            (16, 48),
        ),
    ],
)
def test_exact_sums_of_bytes_pass_where_onnxruntimes_would_saturate(x, y, call, weights):
    rng = np.random.default_rng(0)
    stored = {
        "w": rng.choice([-128, 127], weights).astype("int8"),
        "s": number(0.00371),
        "v": rng.uniform(0.001, 0.01, 48).astype("float32"),
        "wide": number(0.0313),
        "u": number(120, "uint8"),
        "z": number(0, "int8"),
    }
    source = model(f"({x} x) => ({y} y)", f"y = {call}", **stored)

    assert reply_for(source).mismatch is None


@pytest.mark.slow
def test_two_bit_weights_pass_whether_or_not_onnxruntime_would_round_their_input():
    rng = np.random.default_rng(0)
    source = model(
        "(float[4,128] x) => (float[4,40] y)",
        """y = com.microsoft.MatMulNBits
            <K = 128, N = 40, bits = 2, block_size = 64, accuracy_level = 4> (x, w, s)""",
        w=rng.integers(0, 256, (40, 2, 16), "uint8"),
        s=rng.random((40, 2), "float32"),
    )

    assert reply_for(source).mismatch is None


def off_by(factor):
    return lambda source, right: op.multiply(right(source), factor)


def with_a_nudged_input(source, right):
    return right(replace(source, values=[op.add(source.x, 0.0137 / 50), *source.values[1:]]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "operator", "wrong"),
    [
        (quantised(), "QuantizeLinear", with_a_nudged_input),
        (quantised(), "Conv", off_by(1.002)),
        (saturated(10), "MatMul", off_by(1.05)),
        (BOXES_AND_SCORES, "Softsign", off_by(1.01)),
        (RESIZED, "Resize", lambda source, right: move.flip(right(source), 3)),
    ],
    ids=["a fiftieth of a step", "under the spread", "saturated", "small outputs", "resized"],
)
def test_a_planted_fault_is_caught_at_its_node(monkeypatch, source, operator, wrong):
    plant(monkeypatch, operator, wrong)

    reply = reply_for(source)

    assert f"{operator} node" in reply.mismatch
    assert reply.suspects
    assert "tolerance" not in reply.mismatch


@pytest.mark.slow
def test_a_result_on_a_threshold_may_tip_after_many_values_that_are_near_one(monkeypatch):
    """Whichever of those a disturbance tips, it raises the sum away from its own threshold."""
    body = (
        "q = QuantizeLinear (x, one) d = DequantizeLinear (q, one) "
        "s = ReduceSum (d) y = QuantizeLinear (s, step)"
    )
    source = model("(float[64] x) => (uint8[1] y)", body, one=number(1), step=number(4266.666))
    plant(monkeypatch, "ReduceSum", off_by(1 - 5e-7))

    assert reply_for(source, npz(x=np.full(64, 100.495))).mismatch is None


@pytest.mark.slow
def test_nothing_excuses_an_operator_that_does_not_round_and_every_sample_counts(monkeypatch):
    ties, plain = npz(x=np.arange(64) + 0.5), npz(x=np.arange(64) + 0.25)
    plant(monkeypatch, "Round", lambda s, _: op.function("floor", op.add(s.x, 0.5)))

    assert reply_for(ROUNDED, plain).mismatch is None
    assert "Round node" in reply_for(ROUNDED, plain, ties).mismatch


@pytest.mark.slow
def test_a_damaged_weight_is_caught_in_its_own_layer_alone():
    parsed = onnx_models.parse(onnx_models.two_convolutions())
    folder = onnx_models.build(parsed)
    weights = np.memmap(folder / "model_weights.bin", "float32")
    weights[-1] += 0.01
    weights.flush()

    reply = onnx_models.checked(parsed, folder)

    assert "in the Conv node that gives 'y'" in reply.mismatch
    assert [name for name in reply.suspects if "conv" in name] == ["conv3x3_direct_1x24x12x12"]


def test_a_model_without_samples_is_checked_on_two():
    first, second = onnx_models.samples_of(onnx_models.parse(ROUNDED))

    assert (first["x"] != second["x"]).all()


@pytest.mark.slow
def test_an_index_out_of_range_is_an_error_that_names_its_input():
    source = model(
        "(int64[1,3] ids) => (float[3,4] y)",
        "flat = Reshape (ids, three) e = Gather (table, flat) y = Relu (e)",
        table=(7, 4),
        three=np.array([3]),
    )
    run = onnx_models.compiled(source)

    assert np.array_equal(*(run(np.array([ids]))[0] for ids in ([6, 0, 1], [-1, -7, 1])))
    with pytest.raises(ValueError, match=r"index 7 .* 'ids'"):
        run(np.array([[0, 7, 1]]))
