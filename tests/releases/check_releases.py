"""`make test-releases`: each release is taken from git, installed and run against today's code."""

import sys

import pytest

from benchmarks.releases import install
from tests.releases import RECORDED, RELEASES, stored
from tests.releases.record import surface_of
from tests.support import kernels
from tests.support.program import Site
from tests.support.stock_runs import stock_schedules, write_database

pytestmark = pytest.mark.parametrize("commit", RELEASES)

EXPECTED_OF_EXAMPLES = {
    "build_hooks.py": "matches NumPy",
    "cluster_database.py": "matches NumPy",
    "custom_datatype.py": "matches NumPy",
    "custom_operator.py": "chosen: covariance_",
    "drop_ins.py": "tune_relax: matches NumPy",
    "python_client.py": "matches NumPy",
    "rules_and_intrinsics.py": "",
}


def test_what_it_stored_opens_and_its_running_job_finishes(commit, backend, tmp_path, request):
    release, settings = install(commit), {}
    if backend == "postgresql":
        settings["database_url"] = request.getfixturevalue("postgres").create_database(f"r{commit}")
        settings["broker_url"] = f"{request.getfixturevalue('redis_url')}/{RELEASES.index(commit)}"
    old, new = (Site(tmp_path, python, **settings) for python in (release.python, sys.executable))
    seen = stored.fill(old, release.examples)
    admin_token = old.run("token", "show").stdout.strip()

    stored.assert_migrates_whole(new, settings.get("database_url", new.sqlite_url))
    with new.up("--devices", "cpu") as cluster:
        resumed = cluster.wait(seen["running"]["id"])
        folders = stored.assert_still_served(cluster, seen)
        # The release's own command line and client, on today's cluster.
        again = [
            old.json("tune", workload, "--trials", 2, TUNEFLEET_TOKEN=seen["token"])
            for workload in (stored.OPERATOR, "model.onnx")
        ]
        again += [cluster.job(site.python("-c", stored.PICKLING).strip()) for site in (old, new)]

    assert cluster.token == admin_token
    assert resumed["state"] == "succeeded"
    assert resumed["tasks"][0]["outcomes"]["ok"] == stored.RUNNING_TRIALS
    assert {(job["state"], job["stop_reason"]) for job in again} == {("succeeded", "reused")}
    stored.assert_exports_compute(folders)
    assert "matches NumPy" in new.python(release.examples / "use_export.py", folders["operator"])
    assert "(2, 6)" in new.python(release.examples / "use_model.py", folders["model"])


@pytest.mark.parametrize("client", ["its own", "today's"])
def test_its_examples_run_on_todays_cluster(commit, client, site):
    release = install(commit)
    user = Site(site.folder, release.python) if client == "its own" else site
    function = kernels.parse_operator("matmul:m=24,n=32,k=40")
    stock = [(schedule, 1) for schedule in stock_schedules(function, 2)]
    work_dir = write_database(site.folder / "stock", function, stock)

    with site.up("--devices", "cpu"):
        for name, expected in EXPECTED_OF_EXAMPLES.items():
            assert expected in user.python(release.examples / name), name
        imported = user.python(release.examples / "import_database.py", work_dir)
        files = (
            release.examples / name for name in ("attention_scores.py", "transformer_layer.yaml")
        )
        job = user.json("tune", *files, "--dim", "seq=16", "--trials", 8)

    assert "2 of 2 traces are right" in imported
    assert (job["state"], job["trials"]) == ("succeeded", 8)


def test_the_recorded_surface_is_the_releases_own(commit, tmp_path):
    with Site(tmp_path, install(commit).python).api() as cluster:
        assert surface_of(cluster) == (RECORDED / commit / "surface.txt").read_text().splitlines()
