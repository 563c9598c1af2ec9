"""Each form of an ONNX operator comes out right, or is refused with its node's name."""

import numpy as np
import pytest

from tests.support import onnx_models
from tests.support.onnx_models import model
from tunefleet.errors import BadInput

pytestmark = pytest.mark.slow

IMAGE = "(float[1,2,5,7] x) => (float[?,?,?,?] y)"


def floats(*values):
    return np.array(values, "float32")


def integers(*values):
    return np.array(values, "int64")


def normal(*shape):
    return np.random.default_rng(1).normal(0, 2, shape).astype("float32")


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ("m = ReduceMin <axes = [1]> (x) y = Sub (m, m)", [np.nan, 0, 0]),
        ("r = Relu (x) y = Sub (r, x)", [np.nan, 0, 2]),
        ("c = Greater (x, one) w = Where (c, x, one) y = Sub (w, x)", [np.nan, 0, 3]),
        (
            "c = Less (x, one) s = Add (one, x) a = Where (c, one, s) b = Where (c, one, x)"
            " y = Sub (a, b)",
            [np.nan, 0, 0],
        ),
    ],
)
def test_a_value_does_not_cancel_itself_in_the_branches_of_a_choice(nodes, expected):
    source = model("(float[3,1] x) => (float[3,1] y)", nodes, opset=17, one=floats(1))
    (y,) = onnx_models.compiled(source)(floats([np.inf], [1e9], [-2]))
    np.testing.assert_array_equal(y.ravel(), expected)


def test_suppression_obeys_limits_that_are_inputs():
    source = model(
        "(float[1,5,4] boxes, float[1,1,5] scores, int64[1] most, float[1] overlap, float[1] floor)"
        " => (int64[?,3] kept)",
        "kept = NonMaxSuppression (boxes, scores, most, overlap, floor)",
    )
    # The second box covers 0.6 of its union with the first. The others are apart.
    boxes = floats([[0, left, 1, left + 4] for left in (0, 1, 10, 20, 30)])
    scores = floats([[0.9, 0.8, 0.2, 0.7, -0.5]])
    suppress = onnx_models.compiled(source)

    for most, overlap, floor, expected in (
        (9, 0.5, 0.1, [0, 3, 2]),
        (9, 0.7, 0.5, [0, 1, 3]),
        (2, 0.5, 0.1, [0, 3]),
        (9, 0, -1, [0, 3, 2, 4]),
    ):
        (kept,) = suppress(boxes, scores, integers(most), floats(overlap), floats(floor))
        assert kept.tolist() == [[0, 0, box] for box in expected]


def test_the_number_of_boxes_may_depend_on_the_data():
    source = model(
        "(float[1,5,4] boxes, float[5] scores) => (int64[?,3] kept, float[?] zeros)",
        """
        likely = Greater (scores, half) at = NonZero (likely) rows = Squeeze (at, first)
        some = Gather <axis = 1> (boxes, rows)
        theirs = Gather (scores, at) ranked = Unsqueeze (theirs, first)
        kept = NonMaxSuppression (some, ranked, most, half)
        size = Shape (rows) zeros = ConstantOfShape (size)
        """,
        **{"half": np.float32(0.5), "first": integers(0), "most": integers(9)},
    )
    boxes = floats([[0, left, 1, left + 4] for left in (0, 1, 10, 20, 30)])
    suppress = onnx_models.compiled(source)

    for scores, expected, count in (([0.8, 0.9, 0, 0.7, 0], [1, 2], 3), ([0] * 5, [], 0)):
        kept, zeros = suppress(boxes, floats(*scores))
        assert (kept[:, 2].tolist(), zeros.tolist()) == (expected, [0] * count)


def test_a_fractional_resize_samples_by_its_scale_and_not_by_the_rounded_size():
    source = model(
        "(float[1,1,1,5] x) => (float[1,1,1,7] y)",
        'y = Resize <mode = "linear", coordinate_transformation_mode = "asymmetric"> (x, , scales)',
        scales=floats(1, 1, 1, 1.5),
    )

    (y,) = onnx_models.compiled(source)(floats([[[0, 3, 6, 9, 12]]]))

    np.testing.assert_allclose(y.ravel(), [0, 2, 4, 6, 8, 10, 12], rtol=1e-6)


FORMS = {
    "antialias": model(
        IMAGE,
        'y = Resize <mode = "linear", antialias = 1> (x, , , sizes)',
        opset=18,
        sizes=integers(1, 2, 2, 3),
    ),
    "output_shape": model(
        IMAGE,
        "y = ConvTranspose <strides = [2, 2], output_shape = [10, 14]> (x, w)",
        w=(2, 3, 3, 3),
    ),
    "SAME_LOWER": model(
        IMAGE, 'y = MaxPool <kernel_shape = [3, 3], strides = [2, 2], auto_pad = "SAME_LOWER"> (x)'
    ),
    "one sign of infinity": model(
        IMAGE,
        "z = Sub (x, x) q = Div (x, z) i = IsInf <detect_negative = 0> (q) y = Cast <to = 1> (i)",
    ),
    "a second output": model(
        "(float[1,2,5,7] x) => (float[1,2,5,7] y, float[1,2,5,1] mean)",
        "y, mean = LayerNormalization (x, gamma)",
        gamma=(7,),
    ),
    "quantised twice": model(
        IMAGE,
        """
        a = QuantizeLinear (x, coarse, zero) b = DequantizeLinear (a, coarse, zero)
        c = QuantizeLinear (b, fine, zero) y = DequantizeLinear (c, fine, zero)
        """,
        **{"coarse": np.float32(0.5), "fine": np.float32(1 / 64), "zero": np.uint8(100)},
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_form_that_tvm_or_onnxruntime_would_change_comes_out_right(form):
    x = normal(1, 2, 5, 7)
    expected = onnx_models.unoptimised(FORMS[form]).run(None, {"x": x})

    for ours, theirs in zip(onnx_models.compiled(FORMS[form])(x), expected, strict=True):
        assert np.ptp(theirs) > 0
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("inputs", "body", "message"),
    [
        (
            "int64[1] along",
            "[total] y = ReduceSum (x, along)",
            "ReduceSum node 'total' is not supported: its operand 'axes' comes from 'along'",
        ),
        (
            "bool training",
            "y = Dropout (x, half, training)",
            "Dropout node that gives 'y' is not supported: its operand 'training_mode'",
        ),
        (
            "bool unused",
            "[best] y, at = TopK <sorted = 0> (x, first)",
            "TopK node 'best' is not supported: its sorted is 0; export it with 1",
        ),
        (
            "bool flag",
            """y = If (flag) <
                then_branch = yes () => (float[?,?,?,?] t) {
                    [inner] t = RandomNormalLike (x) },
                else_branch = no () => (float[?,?,?,?] e) { e = Neg (x) }>""",
            "If node that gives 'y' is not supported: it draws random numbers",
        ),
    ],
)
def test_a_form_that_would_be_wrong_is_refused_by_name(inputs, body, message):
    signature = f"(float[1,2,5,7] x, {inputs}) => (float[?,?,?,?] y)"
    source = model(signature, body, half=np.float32(0.5), first=integers(0))

    with pytest.raises(BadInput, match=f"test.onnx: its {message}"):
        onnx_models.parse(source)
