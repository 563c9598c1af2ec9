"""Sizes and ranges of sizes, as a job states them."""

import pytest

from tunefleet.core.ranges import SizeRange
from tunefleet.errors import BadInput
from tunefleet.protocol.spec import parse_job


def model_job(**fields):
    return parse_job({"workloads": [{"onnx": "upload", **fields}]})


def test_ranges_are_read_from_flags_and_from_json_and_survive_storage():
    dims = {"a": "1..512", "b": {"min": 0, "max": 8}, "c": "0,4"}
    job = model_job(dims=dims, shapes={"x": "1x3x32..960", "y": [0, {"min": 1, "max": 2}]})
    (workload,) = job.workloads
    assert workload.dims == {
        "a": SizeRange(min=1, max=512),
        "b": SizeRange(min=0, max=8),
        "c": [0, 4],
    }
    assert workload.shapes == {
        "x": [1, 3, SizeRange(min=32, max=960)],
        "y": [0, SizeRange(min=1, max=2)],
    }
    assert parse_job(job.model_dump(mode="json", warnings="error")) == job


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"dims": {"n": "9..2"}}, r"dims\.n: the range 9\.\.2 is empty"),
        ({"dims": {"n": "1.."}}, r"dims\.n: '1\.\.' is no range"),
        ({"dims": {"n": "1,2..4"}}, r"dims\.n: give either a list of sizes or one range"),
        ({"dims": {"n": {"min": 1}}}, r"dims\.n: a range has just its two ends"),
        ({"dims": {"n": {"min": True, "max": 2}}}, r"dims\.n: expected a number"),
        ({"dims": {"n": {"min": -1, "max": 2}}}, r"dims\.n\.min: should be greater"),
        ({"dims": {"n": [1, -1]}}, r"dims\.n\[1\]: should be greater"),
        ({"shapes": {"x": "1xa"}}, r"shapes\.x\[1\]: should be a valid integer"),
        ({"shapes": {"x": "1x2...4"}}, r"shapes\.x\[1\]: '2\.\.\.4' is no range"),
    ],
)
def test_a_bad_size_gets_one_clear_complaint(fields, message):
    with pytest.raises(BadInput, match=message) as refusal:
        model_job(**fields)
    assert str(refusal.value).count("workloads[0]") == 1
