"""ONNX in, a checked library out."""

import json
import re
import subprocess
import sys

import numpy as np
import onnx
import psycopg
import pytest
import tvm

from tests.support import onnx_models
from tests.support.program import EXAMPLES, holder_of, warnings_of


def upload(cluster, source):
    return {
        "onnx": cluster.http.post("/v1/uploads", content=source.SerializeToString()).json()["id"]
    }


def assert_right(folder, source, **inputs):
    onnx_models.assert_matches_onnxruntime(folder, source, inputs)


@pytest.mark.long
def test_a_budget_smaller_than_the_model_gives_a_library_and_is_spent_only_once(cluster):
    # So large that an unscheduled convolution is no contender, however busy the cores are.
    user, image = (
        holder_of(cluster, "submit"),
        np.random.default_rng(0).random((1, 16, 96, 96), "f"),
    )
    source, retrained = (onnx_models.two_convolutions(96, seed, window=5) for seed in (0, 1))

    job = user.tune(upload(user, source), trials=2)
    again = user.tune(upload(user, retrained), trials=2)

    assert (job["state"], job["stop_reason"], job["trials"]) == ("succeeded", "trials", 2)
    assert (again["state"], again["stop_reason"], again["trials"]) == ("succeeded", "reused", 0)
    for done, model, origin in ((job, source, "tuned"), (again, retrained, "reused")):
        assert 0 < done["model"]["relative_error"] < 1e-4
        ours_s, theirs_s = done["model"]["latency_s"], done["model"]["onnxruntime_latency_s"]
        assert done["model"]["speed_up"] == theirs_s / ours_s > 0
        called = {task["name"]: task["source"] for task in done["tasks"] if task["calls"]}
        assert [how for name, how in called.items() if "conv" in name] == [origin] * 2
        (warning,) = warnings_of(done)
        assert warning.startswith("the budget did not reach")
        assert "to_plain_1x24x96x96" in warning
        assert called["to_plain_1x24x96x96"] == "default"
        folder = user.export(done["id"])
        assert_right(folder, model, x=image)
        lowered = tvm.ir.load_json((folder / "lowered.json").read_text())
        assert {name.name_hint for name in lowered.functions} == {"main", *called}

    with psycopg.connect(cluster.database_url) as connection:
        query = """SELECT onnx_blob FROM models WHERE job_id = %(id)s UNION
            SELECT blob FROM model_files WHERE job_id = %(id)s"""
        files = [key for (key,) in connection.execute(query, again)]
        assert len(files) == 6
        assert user.http.delete(f"/v1/jobs/{again['id']}").status_code == 204
        assert not connection.execute("SELECT 1 FROM blobs WHERE key = ANY(%s)", [files]).rowcount


def test_a_kernel_that_cannot_be_tuned_does_not_fail_the_model(cluster):
    # On a kernel's own seeded inputs, the root is NaN everywhere.
    source = onnx_models.model(
        "(float[rows,24] x) => (float[rows,40] y)",
        "d = Sub (x, five) r = Sqrt (d) y = MatMul (r, w)",
        five=np.float32(5),
        w=(24, 40),
    )
    site, x = cluster.site, np.random.default_rng(0).uniform(6, 9, (6, 24)).astype("float32")
    np.savez(site.folder / "large.npz", x=x)
    path = site.folder / "root.onnx"
    onnx.save(
        onnx.ModelProto.FromString(source.SerializeToString()), path, save_as_external_data=True
    )

    refused = site.run("tune", path, status=2)
    done = site.run(
        *("tune", path, "--shape", "x=6x24", "--inputs", "large.npz", "--trials", 6),
        *("--out", "root"),
    )

    assert "--shape x=1x24" in refused.stderr
    lead = r"Model: .* end to end, against onnxruntime's .* \([\d.]+x as fast\)"
    assert re.match(lead, done.stdout.splitlines()[1])
    assert "x vs default" not in done.stderr
    result = json.loads((site.folder / "root" / "result.json").read_text())
    (warning,) = warnings_of(result)
    assert warning.startswith("subtract_sqrt_6x24: ")
    assert warning.endswith("the model has its default schedule")
    assert {task["name"]: task["calls"] for task in result["tasks"]} == {
        "subtract_sqrt_6x24": 1,
        "matmul_6x40": 1,
    }
    assert_right(site.folder / "root", source, x=x)
    use = [sys.executable, EXAMPLES / "use_model.py", site.folder / "root"]
    assert "(6, 40)" in subprocess.check_output(use, text=True)


def test_the_check_follows_the_model_as_written_and_says_what_it_could_not_show(cluster):
    # onnxruntime's optimiser would drop the coarser of the two roundings.
    source = onnx_models.model(
        "(float[64] x) => (float[64] y, float[64] dead)",
        """
        a = QuantizeLinear (x, coarse, zero) b = DequantizeLinear (a, coarse, zero)
        c = QuantizeLinear (b, fine, zero) y = DequantizeLinear (c, fine, zero)
        d = Sub (x, far) dead = Relu (d)
        """,
        **{"coarse": np.float32(0.5), "fine": np.float32(1 / 64), "far": np.float32(1000)},
        zero=np.uint8(100),
    )

    job = cluster.tune(upload(cluster, source), trials=1)

    assert (job["state"], job["model"]["relative_error"]) == ("succeeded", 0)
    assert any("output 'dead' is always 0.0" in warning for warning in job["warnings"])


def test_a_model_that_fails_its_check_spends_no_more_of_its_budget(cluster):
    source = onnx_models.two_convolutions(7)

    job = cluster.tune(upload(cluster, source), seconds=3600, tolerance={"rtol": 1e-12})

    assert (job["state"], job["error"]["code"]) == ("failed", "model_failed")
    assert "first differs from onnxruntime in " in job["error"]["message"]
    assert "Conv node that gives 'a'" in job["error"]["message"]
    assert job["stop_reason"] is None
    assert set((job["model"] | {"phases_s": None}).values()) == {None}
    export = cluster.http.get(f"/v1/jobs/{job['id']}/export")
    assert export.status_code == 409 or b"model_session.so" not in export.content


def test_a_job_that_is_cancelled_in_its_search_exports_a_checked_library(cluster):
    source = onnx_models.two_convolutions(10)
    job_id = cluster.submit(upload(cluster, source), seconds=3600)
    running = cluster.wait(job_id, lambda job: job["model"]["latency_s"] or job["finished_at"])

    assert cluster.http.post(f"/v1/jobs/{job_id}/cancel").json()["state"] == "cancelled"

    assert (running["state"], running["stop_reason"]) == ("running", None)
    assert running["model"]["phases_s"].keys() >= {"reading", "linking", "checking"}
    image = np.random.default_rng(0).random((1, 16, 10, 10), "float32")
    assert_right(cluster.export(job_id), source, x=image)


@pytest.mark.long
def test_a_job_and_its_export_give_the_same_profile(cluster):
    body = "[dense] p = MatMul (x, w) [act] r = Relu (p) [shares] y = Softmax (r)"
    source = onnx_models.model("(float[33,70] x) => (float[33,90] y)", body, w=(70, 90))
    job, site = cluster.tune(upload(cluster, source), trials=2), cluster.site
    operator = cluster.tune({"op": "softmax", "params": {"m": 5, "n": 41}}, trials=1)
    folder = cluster.export(job["id"])

    of_job, of_folder = (
        json.loads(site.run("profile", each, "--json").stdout) for each in (job["id"], folder)
    )

    assert of_job == of_folder
    assert [call["nodes"] for call in of_job["calls"]] == [["dense", "act"], ["shares"]]
    assert "dense, act" in site.run("profile", folder).stdout
    assert "has no profile" in site.run("profile", operator["id"], status=1).stderr
    (folder / "profile.json").write_text("{")
    assert "is damaged" in site.run("profile", folder, status=2).stderr
    assert "is not a folder" in site.run("profile", "./nowhere", status=2).stderr


def test_a_written_convolution_gives_way_to_a_direct_one_if_it_rounds_too_much(cluster):
    source, x = onnx_models.two_convolutions(40), np.ones((1, 16, 40, 40), "float32")

    usual = cluster.tune(upload(cluster, source), trials=1)
    strict = cluster.tune(upload(cluster, source), trials=1, tolerance={"rtol": 2.5e-6})

    for job, algorithm in ((usual, "winograd"), (strict, "direct")):
        calls = cluster.http.get(f"/v1/jobs/{job['id']}/profile").json()["calls"]
        assert [c["kernel"].split("_")[1] for c in calls if c["nodes"]] == [algorithm] * 2
        assert_right(cluster.export(job["id"]), source, x=x)
    assert any("does without the schedules of conv3x3_winograd" in w for w in strict["warnings"])
