"""WORKLOAD arguments, job files and the job's spec."""

import hashlib
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tunefleet.errors import BadInput
from tunefleet.formats.job_files import assemble
from tunefleet.protocol.spec import JobSpec, WorkloadSpec, parse_job

MATMUL = "matmul:m=4,n=8,k=16"
JOB = "trials: 5\nname: nightly\nworkloads:\n  - op: matmul\n    params: {m: 4, n: 8, k: 16}\n"


def spec_of(*arguments, **overrides):
    return assemble([str(argument) for argument in arguments], overrides).spec


def test_an_operator_reads_the_same_however_it_is_spelt():
    assert spec_of(" MatMul: m = 4, n=8 ,k=16,dtype=FP32, ") == spec_of(MATMUL)
    assert spec_of(MATMUL).workloads[0].params == {"m": 4, "n": 8, "k": 16}


@pytest.mark.parametrize(
    "content",
    [
        JOB.replace("\n", "\r\n").encode("utf-8-sig"),
        JOB.encode("utf-16"),
        JOB.replace("4", '"4"').replace("5", '"5"').encode(),
    ],
)
def test_a_job_file_reads_the_same_however_it_was_saved(tmp_path, content):
    (tmp_path / "job.yaml").write_bytes(content)

    assert spec_of(tmp_path / "job.yaml") == spec_of(MATMUL, trials=5, name="nightly")


def test_a_name_may_be_in_any_script():
    name = "r\u00e9seau \U0001f469\u200d\U0001f4bb"

    assert spec_of(MATMUL, name=name).name == name


def test_paths_are_relative_to_the_job_file_and_flags_override_it(tmp_path):
    (tmp_path / "kernel.py").write_text("source")
    (tmp_path / "in.npz").write_bytes(b"arrays")
    (tmp_path / "job.json").write_text(
        '{"trials": 5, "seed": 3, "workloads": ["kernel.py",'
        ' {"tvmscript": "kernel.py", "inputs": "in.npz", "dims": {"a": 1, "b": 2}}]}'
    )

    submission = assemble([str(tmp_path / "job.json")], {"trials": 9, "seed": None}, ["b=3,4"])

    first, second = submission.spec.workloads
    assert (submission.spec.trials, submission.spec.seed) == (9, 3)
    assert first.tvmscript == second.tvmscript == "source"
    assert second.dims == {"a": [1], "b": [3, 4]}
    assert (second.inputs, [file.piece(0) for file in submission.uploads]) == (
        hashlib.sha256(b"arrays").hexdigest(),
        [b"arrays"],
    )


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("matmull:m=1", "unknown operator 'matmull' .did you mean 'matmul'"),
        ("matmul:m=1,n=1", "'k' is missing .give m, n and k, as in matmul:m=512,n=512,k=512"),
        ("matmul:m=1,n=1,k=-4", "'k' must be a positive whole number.*not '-4'"),
        ("matmul:m=1,n=1,k=1.5", "'k' must be a positive whole number"),
        ("matmul:m=1,m=2", "'m' is given twice"),
        ("matmul:512", "'512' is not NAME=VALUE"),
        ("dense:m=1,n=1,k=1,bais=true", "did you mean 'bias'"),
        ("softmax:m=1,n=1,dtype=int8", "dtype 'int8' is not supported .choose from float32"),
        ("conv2d:h=2,w=2,ci=1,co=1,kh=3,kw=3", "larger than the input"),
        ("conv2d:h=4,w=4,ci=4,co=6,kh=3,kw=3,groups=4", "groups=4 does not divide co=6"),
        ("missing.py", "missing.py cannot be read"),
        ("notes.txt", "a workload is an operator"),
    ],
)
def test_a_bad_argument_is_refused_with_its_remedy(argument, message):
    with pytest.raises(BadInput, match=message):
        spec_of(argument)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (JOB.replace("trials", "trails"), "unknown field 'trails' .did you mean 'trials'"),
        (JOB + "    wieght: 2\n", r"workloads\[0\]: unknown field 'wieght'"),
        (JOB + "trials: 6\n", "'trials' is given twice"),
        (JOB.replace("5", "true"), "trials: expected a number"),
        (JOB.replace("5", "0"), "trials: should be greater than or equal to 1"),
        (JOB + "seconds: .nan\n", "seconds: should be a finite number"),
        (JOB + "  - [\n", "line 7: not valid YAML"),
        (JOB + "    tvmscript: x\n", "exactly one of"),
        (JOB + "    traces: [[1, 2]]\n", r"trace 0 is not \[instructions, decisions\]"),
        (JOB + "    traces: [[[[Split, [.nan], [], []]], []]]\n", "trace 0 is not"),
        (JOB + "  - job.yaml\n", "cannot include another"),
        ("- matmul", "needs a 'workloads' list"),
    ],
)
def test_a_bad_job_file_is_refused_with_its_remedy(tmp_path, content, message):
    (tmp_path / "job.yaml").write_text(content)

    with pytest.raises(BadInput, match=message):
        spec_of(tmp_path / "job.yaml")


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=6,
)


@given(
    st.dictionaries(st.sampled_from(list(JobSpec.model_fields)), JSON_VALUES, max_size=1),
    st.dictionaries(st.sampled_from(list(WorkloadSpec.model_fields)), JSON_VALUES, max_size=1),
)
def test_any_job_is_refused_cleanly_or_survives_json(fields, workload):
    base = {"op": "softmax", "params": {"m": 2, "n": 2}}
    with suppress(BadInput):
        spec = parse_job({"workloads": [base | workload], **fields})
        assert JobSpec.model_validate_json(spec.model_dump_json()) == spec


def test_only_a_model_takes_several_samples_and_external_data(tmp_path):
    first, second = paths = tmp_path / "a.npz", tmp_path / "b.npz"
    for path in paths:
        path.write_text(path.name)
    ids = [hashlib.sha256(path.name.encode()).hexdigest() for path in paths]
    (job := tmp_path / "job.yaml").write_text(
        "workloads: [{onnx: id, inputs: [a.npz, b.npz], external_data: {' ../w': weights}}]"
    )

    spec = assemble([str(job)], {}).spec
    assert spec.workloads[0].input_ids == ids
    assert spec.workloads[0].external_data == {" ../w": "weights"}
    assert spec.upload_ids == {"id", "weights", *ids}
    (workload,) = assemble(["matmul:m=8,n=8,k=8"], {}, inputs=[first, first]).spec.workloads
    assert workload.model_dump()["inputs"] == ids[0]
    with pytest.raises(BadInput, match="only a model takes several 'inputs'"):
        assemble(["matmul:m=8,n=8,k=8"], {}, inputs=[first, second])
    job.write_text("workloads: [{tvmscript: code, external_data: {w: weights}}]")
    with pytest.raises(BadInput, match="'external_data' goes only with 'onnx'"):
        assemble([str(job)], {})
