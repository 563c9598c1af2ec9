import numpy as np
import pytest

from tunefleet.core.measurements import Measured
from tunefleet.core.signatures import Argument
from tunefleet_workers.measure.final_race import place
from tunefleet_workers.measure.runner.accuracy import compare

SIZE = 200_000


def verdict(change, dtype="float32", scale=1):
    expected = (np.random.default_rng(0).normal(size=SIZE) * scale).astype(dtype)
    expected[:2] = 0
    actual = expected.copy()
    change(actual, expected)
    return compare(Argument(name="C", shape=(SIZE,), dtype=dtype, role="output"), actual, expected)


@pytest.mark.parametrize("scale", [1e-9, 1, 1e9])
def test_one_wrong_element_shows_at_any_scale(scale):
    found = verdict(lambda actual, _: actual.put(150_000, actual[150_000] + scale), scale=scale)

    assert found.relative_error > 0.1
    assert "C[150000]" in found.detail


def test_rounding_beside_a_zero_is_small():
    assert 0 < verdict(lambda actual, _: actual.put(0, 1e-7)).relative_error < 1e-6


def test_poison_that_is_left_is_never_acceptable():
    found = verdict(lambda actual, _: actual.put([5, 199_999], np.nan))

    assert found.relative_error is None
    assert f"2 of the {SIZE} elements of C are unwritten" in found.detail


def test_infinities_must_match_the_reference():
    def infinite(sign):
        return lambda actual, expected: (actual.put(3, sign * np.inf), expected.put(3, np.inf))

    assert verdict(infinite(1)).relative_error == 0
    assert verdict(infinite(-1)).relative_error is None


def test_integers_must_be_exact():
    assert verdict(lambda *_: None, "int32", 1e6).relative_error == 0
    assert (
        verdict(lambda actual, _: actual.put(9, actual[9] + 1), "int32", 1e6).relative_error is None
    )


def test_a_race_is_judged_round_by_round():
    # The faster kernel's median is the higher one, because it drew more slow rounds.
    fast = Measured(1, "ok", samples_s=[1.0, 1.0, 2.0, 2.0, 2.0])
    slow = Measured(2, "ok", samples_s=[1.1, 1.1, 1.1, 2.2, 2.2])

    first, second = place([fast, slow])

    assert second.latency_s / first.latency_s == pytest.approx(1.1)
    assert first.spread == 0.5
