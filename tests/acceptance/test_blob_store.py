"""A cluster whose large files are in SeaweedFS, as its operator meets it."""

import sqlite3
from contextlib import closing

import numpy as np
import pytest

from tests.support import onnx_models
from tests.support.api import upload
from tests.support.program import Site, matmul
from tests.support.seaweed import KEYS
from tests.support.servers import PASSWORD
from tests.support.waiting import wait_for


def store_findings(site, **options):
    found = site.json("doctor", **options)["items"]
    return [(each["status"], each["detail"]) for each in found if each["check"] == "store"]


@pytest.mark.long
def test_a_model_is_tuned_exported_and_deleted(tmp_path, seaweed):
    site = Site(tmp_path, blob_url=seaweed.url("model"), **KEYS)
    # Another program's, which obstore would add to each request.
    site.environment["AWS_SESSION_TOKEN"] = "foreign"
    source = onnx_models.model(
        "(float[4,256] x) => (float[4,512] y)", "y = MatMul (x, w)", w=(256, 512)
    )
    (tmp_path / "model.onnx").write_bytes(source.SerializeToString())
    tune, wrong = ("tune", "model.onnx", "--trials", 2), {"TUNEFLEET_BLOB_SECRET_KEY": "wrong"}

    assert "the secret key is wrong" in site.run(*tune, status=3, **wrong).stderr
    with site.up() as cluster:
        job = site.json(*tune, "--out", "out")

        x = np.random.default_rng(0).random((4, 256), "f")
        onnx_models.assert_matches_onnxruntime(tmp_path / "out", source, {"x": x})
        assert seaweed.objects("model").list().collect()
        with closing(sqlite3.connect(site.home / "tunefleet.db")) as database:
            assert database.execute("SELECT count(object) FROM pieces").fetchone()[0]
        ((status, detail),) = store_findings(site, status=1, **wrong)
        assert (status, "the secret key is wrong" in detail) == ("failed", True)
        moved = store_findings(site, TUNEFLEET_BLOB_URL=str(tmp_path / "new"))
        assert [status for status, _ in moved] == ["ok", "ok"]
        assert seaweed.url("model") in moved[1][1]
        site.run("delete", job["id"])
        site.run("prune", "--days", 0)
        assert seaweed.objects("model").list().collect() == []
    assert PASSWORD not in cluster.process.log.read_text()


@pytest.mark.long
def test_a_job_says_that_its_worker_cannot_use_the_store_and_waits(tmp_path, seaweed):
    site, samples = Site(tmp_path), tmp_path / "samples.npz"
    settings = {"blob_url": seaweed.url("samples"), **KEYS}
    given = {f"TUNEFLEET_{name.upper()}": value for name, value in settings.items()}
    np.savez(samples, B=np.random.default_rng(0).random((256, 512), "f"))
    worker = "worker", "measure", "--device", "cpu"

    with site.start("up", "--port", 0, "--devices", "none", **given) as process:
        cluster = site.cluster_of(process)
        with site.start(*worker, **given | {"TUNEFLEET_BLOB_ACCESS_KEY": "wrong"}):
            wait_for(lambda: cluster.get("/v1/devices")["items"], "the worker")
            inputs = upload(cluster, samples.read_bytes())
            job = cluster.submit(matmul(4, 512, 256, inputs=inputs), trials=2)
            cluster.wait(job, lambda job: "know the access key" in (job["waiting_for"] or ""))
        # With no settings of its own, it takes those of the cluster in its home.
        with site.start(*worker):
            done = cluster.wait(job)

    assert (done["state"], done["tasks"][0]["outcomes"]["ok"]) == ("succeeded", 2)
