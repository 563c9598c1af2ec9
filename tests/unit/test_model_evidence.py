"""A model is checked on inputs that show something, or else its job says that they do not."""

import io

import numpy as np
import pytest

from tests.support import onnx_models
from tests.support.onnx_models import model

pytestmark = pytest.mark.slow


def beside_a_good_output(body, kind="float[?]", **weights):
    return model(f"(float[40] x) => (float[40] n, {kind} y)", f"n = Neg (x) {body}", **weights)


def doubts(parsed):
    return [warning for warning in parsed.model.warnings if "proves nothing" in warning]


@pytest.mark.parametrize(
    ("body", "kind", "flaw"),
    [
        ("d = Sub (x, far) y = Relu (d)", "float[40]", "is always 0.0"),
        ("d = Sub (x, far) y = Sqrt (d)", "float[40]", "holds no finite number"),
        ("g = Greater (x, far) y = NonZero (g)", "int64[1,?]", "is empty"),
    ],
)
def test_an_output_that_shows_nothing_is_named(body, kind, flaw):
    parsed = onnx_models.parse(beside_a_good_output(body, kind, far=np.float32(1000)))

    assert doubts(parsed) == [
        f"test.onnx: output 'y' {flaw} on the check's inputs, so the check proves nothing about "
        "it; give --inputs on which it varies"
    ]


def test_other_inputs_are_tried_unless_the_user_chose_them():
    source = beside_a_good_output("d = Sub (x, five) y = Relu (d)", five=np.float32(5))
    sample = io.BytesIO()
    np.savez(sample, x=np.linspace(0, 1, 40))

    free = onnx_models.parse(source)
    sampled = onnx_models.parse(source, sample.getvalue())
    bounded = onnx_models.parse(source, input_ranges={"x": (0, 1)})

    assert (doubts(free), onnx_models.inputs_of(free)["x"].max() > 5) == ([], True)
    for chosen in (sampled, bounded):
        assert (len(doubts(chosen)), onnx_models.inputs_of(chosen)["x"].max() <= 1) == (1, True)
