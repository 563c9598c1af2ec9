"""What an operator sees of a running cluster: Flower, metrics, logs, doctor and clean-up."""

import io
import json
import re

import httpx
import numpy as np
import pytest

from tests.support import kernels
from tests.support.program import matmul
from tests.support.servers import PASSWORD, free_port
from tests.support.waiting import wait_for

BROKEN_TRACE = [[["GetSBlock", [], ["no such block", "main"], ["b0"]]], []]


@pytest.fixture(scope="module")
def watched(cluster):
    """A job with one bad trial among eight, and the metrics from before it."""
    wait_for(lambda: all(job["finished_at"] for job in cluster.get("/v1/jobs")["items"]), "quiet")
    before = cluster.metrics()
    return cluster.tune(matmul(24, 48, 56, name="watched", traces=[BROKEN_TRACE]), trials=8), before


def test_metrics_count_the_jobs_trials_and_time(cluster, watched):
    job, before = watched
    device_class = job["tasks"][0]["device_class"]

    gained = {key: value - before.get(key, 0) for key, value in cluster.metrics().items()}

    for outcome, count in job["tasks"][0]["outcomes"].items():
        assert gained["tunefleet_trials_total", device_class, outcome] == count
    for stage in ("search", "build", "measure"):
        assert gained["tunefleet_stage_seconds_sum", device_class, stage] > 0
    (busy_s,) = (s for key, s in gained.items() if key[0] == "tunefleet_device_busy_seconds_total")
    assert busy_s == pytest.approx(gained["tunefleet_stage_seconds_sum", device_class, "measure"])
    assert gained["tunefleet_lease_expiries_total", device_class, "measure"] == 0
    assert cluster.metrics()["tunefleet_backlog_trials", device_class] == 0


def test_flower_shows_workers_by_role_and_tasks_in_words(cluster, watched):
    job, _ = watched

    def tasks():
        found = [t for t in cluster.flower("/api/tasks").json().values() if job["id"] in t["args"]]
        return any("raced" in (task["result"] or "") for task in found) and found

    lines = [f"{t['name']} {t['args']} {t['result']}" for t in wait_for(tasks, "Flower's tasks")]
    live = cluster.flower("/api/workers?status=true").json()
    wait_for(lambda: cluster.flower("/api/workers").json().keys() >= live.keys(), "their details")

    start = f"job {job['id']}, task watched, trials × "
    assert f"tunefleet.build {start}1 'built 0 of 1'" in lines
    assert any(re.match(rf"tunefleet.measure {start}\d '\d ok; fastest", line) for line in lines)
    assert "GetSBlock" not in cluster.flower("/api/tasks").text
    roles = [f"measure.{job['tasks'][0]['device_class']}.cores-", "build."]
    assert all(any(name.startswith(role) for name in live) for role in roles)
    assert all(name.startswith(tuple(roles)) for name in live)


def test_flower_needs_the_login_and_changes_nothing(cluster):
    with httpx.Client(base_url=cluster.flower_url, trust_env=False) as http:
        for path in ("/", "/tasks", "/broker", "/api/workers", "/api/tasks", "/metrics"):
            assert http.get(path).status_code == 401
            assert http.get(path, auth=("admin", "wrong")).status_code == 401
            page = cluster.flower(path).text
            assert (cluster.token in page, PASSWORD in page) == (False, False)
        assert http.get("/healthcheck").status_code == 200
        sending = http.post("/api/task/send-task/tunefleet.build", auth=("admin", cluster.token))
        assert sending.status_code == 403


def test_logs_are_json_and_name_the_job_and_the_trial(cluster, watched):
    job, _ = watched
    log = cluster.process.log.read_text()

    records = [json.loads(line) for line in log.splitlines() if job["id"] in line]

    assert {record["service"] for record in records} == {"api", "scheduler", "build", "measure"}
    trials = {int(trial["id"]): trial["outcome"] for trial in cluster.trials(job["id"])}
    failures = {record["trial"]: record["outcome"] for record in records if "trial" in record}
    assert (
        failures == {trial: outcome for trial, outcome in trials.items() if outcome != "ok"} != {}
    )
    assert {trial for record in records for trial in record.get("trials", ())} >= trials.keys()
    assert cluster.token not in log


def test_deleting_a_job_frees_its_upload_and_the_next_job_builds_on_its_trials(cluster):
    site, samples = cluster.site, io.BytesIO()
    np.savez(samples, A=np.linspace(0, 1, 2048, dtype="float32"))
    (site.folder / "deleted.npz").write_bytes(samples.getvalue())
    (site.folder / "deleted.py").write_text(kernels.elementwise("C[i] = A[i] * 7", 2048))
    tune = ("tune", "deleted.py", "--inputs", "deleted.npz", "--trials", 2)
    job = site.json(*tune)

    site.run("delete", job["id"])

    assert "no job" in site.run("status", job["id"], status=2).stderr
    refused = cluster.http.post("/v1/jobs", json=job["spec"])
    assert "names no upload" in refused.json()["detail"]
    again = site.json(*tune)
    assert (again["state"], again["trials_reused"]) == ("succeeded", 2)


def test_prune_keeps_jobs_and_new_uploads_unless_told_otherwise(cluster, watched):
    cluster.http.post("/v1/uploads", content=b"never used")
    job_count = len(cluster.get("/v1/jobs", limit=1000)["items"])

    assert cluster.site.json("prune") == {"jobs": 0, "uploads": 0, "bytes": 0}
    assert cluster.site.json("prune", "--days", 0, "--jobs", "--dry-run")["jobs"] == job_count
    assert cluster.site.json("prune", "--days", 0)["bytes"] >= len(b"never used")
    assert cluster.export(watched[0]["id"]).joinpath("watched.so").exists()
    assert cluster.site.json("prune", "--days", 0, "--jobs")["bytes"] > 0
    assert cluster.get("/v1/jobs")["items"] == []


def test_doctor_finds_a_running_cluster_healthy(cluster):
    findings = cluster.site.json("doctor", "--server", cluster.url, TUNEFLEET_TOKEN=cluster.token)

    assert {f["check"]: f["status"] for f in findings["items"] if f["check"] != "cores"} == (
        dict.fromkeys(["tvm", "compiler", "database", "broker", "devices", "server"], "ok")
    )


def test_doctor_names_each_fault_with_its_remedy_and_writes_nothing(site):
    nowhere = f"user:hunter2@127.0.0.1:{free_port()}"
    flags = ("--database", f"postgresql://{nowhere}/x", "--broker", f"redis://{nowhere}")
    broken = {"PATH": str(site.temporary), "CXX": "", "CC": "", "TUNEFLEET_CORES": "9999"}

    findings = site.json("doctor", *flags, status=1, **broken)["items"]

    remedies = {
        f["check"]: f["detail"].split("; ")[-1] for f in findings if f["status"] == "failed"
    }
    assert remedies.keys() == {"compiler", "cores", "database", "broker"}
    assert "install g++" in remedies["compiler"]
    assert "TUNEFLEET_DATABASE_URL" in remedies["database"]
    assert "TUNEFLEET_BROKER_URL" in remedies["broker"]
    assert "hunter2" not in json.dumps(findings)
    assert not site.home.exists()
