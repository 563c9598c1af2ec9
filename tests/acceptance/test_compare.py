"""`tunefleet compare`. Where a verdict depends on time, one side does 500 times the work."""

import json
import shutil

import pytest

from tests.support import kernels, onnx_models
from tests.support.api import upload
from tests.support.program import matmul

_WASTEFUL = """
    for x, y in T.grid(777, 500):
        with T.sblock("update"):
            i, r = T.axis.remap("SR", [x, y])
            with T.init():
                C[i] = A[i]
            C[i] = T.max(C[i], A[i] - T.exp(A[r]))
"""


@pytest.fixture(scope="module")
def jobs(cluster):
    buffer = 'T.Buffer((777,), "float32")'
    scripts = {
        "quick": kernels.elementwise("C[i] = A[i]", 777),
        "slow": kernels.script(f"A: {buffer}, C: {buffer}", _WASTEFUL),
        "other": kernels.elementwise("C[i] = A[i] + 1", 777),
    }
    ids = {name: cluster.submit({"tvmscript": text}, trials=1) for name, text in scripts.items()}
    return {name: cluster.wait(job_id)["id"] for name, job_id in ids.items()}


def test_the_gate_goes_by_a_race_and_not_by_stored_times(cluster, jobs):
    slow = cluster.export(jobs["slow"])
    result = json.loads((slow / "result.json").read_text())
    result["tasks"][0]["best_latency_s"] = 1e-12
    (slow / "result.json").write_text(json.dumps(result))

    failed = cluster.site.json("compare", jobs["quick"], slow, "--fail-slower", "5%", status=1)
    passed = cluster.site.json("compare", slow, jobs["other"], "--fail-slower", "5 %")

    (lost,), (won,) = failed["results"], passed["results"]
    assert (lost["too_slow"], lost["ratio"] > 5, lost["difference"]) == (True, True, 0)
    assert (won["too_slow"], won["ratio"] < 0.2) == (False, True)
    assert any("their results differ" in warning for warning in passed["warnings"])


def test_a_gate_with_nothing_to_race_does_not_pass(cluster, jobs):
    def refusal(*arguments):
        return cluster.site.run("compare", jobs["quick"], *arguments, status=2).stderr

    damaged = shutil.copytree(cluster.export(jobs["quick"]), cluster.site.folder / "damaged")
    next(damaged.glob("*.so")).write_bytes(b"\x7fELF")

    assert "nothing to race" in refusal(cluster.tune(matmul(3, 5, 7), trials=1)["id"])
    assert "write a percentage" in refusal(jobs["quick"], "--fail-slower", "5")
    assert "has no result.json" in refusal(cluster.site.temporary)
    assert "could not be run here" in refusal(damaged)


def test_a_model_with_a_range_races_one_of_a_fixed_size(cluster):
    model = onnx_models.model("(float[n,12] x) => (float[n,12] y)", "y = Sigmoid (x)")
    onnx = upload(cluster, model.SerializeToString())
    ids = [cluster.submit({"onnx": onnx, "dims": {"n": n}}, trials=1) for n in ("1..9", "5")]

    found = cluster.site.json("compare", *(cluster.wait(job_id)["id"] for job_id in ids))

    (raced,) = found["results"]
    assert (raced["kind"], raced["difference"] < 1e-6, raced["rounds"] >= 8) == (
        "model",
        True,
        True,
    )
