"""A few of the generated models of `make fuzz`, and that its recipes leave nothing out."""

import pytest

from tests.fuzz.cases import Outcome, draw, judge
from tests.fuzz.recipes import RECIPES
from tunefleet.models.operators.every import OPERATORS


def test_every_operator_has_a_recipe():
    assert RECIPES.keys() == OPERATORS.keys()


@pytest.mark.slow
@pytest.mark.parametrize(
    "operator", ["Clip", "Gemm", "NonMaxSuppression", "Pad", "ReduceMin", "Resize", "ScatterND"]
)
def test_a_generated_model_comes_out_right(operator):
    assert judge(draw(operator, seed=0)) == Outcome("right")
