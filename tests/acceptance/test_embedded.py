"""`tune` and `up` with nothing else installed: SQLite and the file-system broker."""

import signal
import socket

import pytest

from tests.support.program import matmul, still_running
from tests.support.servers import free_port
from tests.support.waiting import wait_for

FOREIGN = {
    "CELERY_BROKER_URL": "memory://",
    "CELERY_CONFIG_MODULE": "another_project.settings",
    "CELERY_RESULT_BACKEND": "another_project.Backend",
}


def test_ctrl_c_stops_every_process_and_keeps_what_was_measured(site):
    with site.start("tune", "matmul:m=64,n=64,k=64", "--trials", 9999, "--out", "so-far") as tune:
        cluster = site.cluster_of(tune)
        (job,) = wait_for(lambda: cluster.get("/v1/jobs")["items"], "the job")
        measured = cluster.wait(job["id"], until=lambda job: job["trials"])["trials"]
        processes = cluster.processes()

        tune.send_signal(signal.SIGINT)

        assert tune.wait(60) == 130
    assert still_running(processes) == []
    assert "Traceback" not in tune.log.read_text()
    assert (site.folder / "so-far" / "matmul.so").exists()
    assert site.json("tune", "matmul:m=64,n=64,k=64", "--trials", 1)["trials_reused"] >= measured


@pytest.mark.long
def test_a_second_tune_takes_over_and_when_hung_up_on_leaves_nothing_running(site):
    def tune(operator, out):
        return site.start("tune", operator, "--trials", 9999, "--out", out, **FOREIGN)

    with tune("matmul:m=32,n=64,k=64", "first") as first:
        cluster = site.cluster_of(first)
        with tune("matmul:m=64,n=32,k=64", "second") as second:
            jobs = wait_for(
                lambda: (found := cluster.get("/v1/jobs")["items"])[1:] and found, "both"
            )
            (job_id,) = (j["id"] for j in jobs if j["spec"]["workloads"][0]["params"]["m"] == 64)
            first.send_signal(signal.SIGINT)
            assert first.wait(60) == 130
            successor = site.cluster_of(second)
            before = successor.job(job_id)["trials"]
            successor.wait(job_id, until=lambda job: job["trials"] > before)
            processes = successor.processes()

            second.send_signal(signal.SIGHUP)

            assert second.wait(60) == 130
    assert still_running(processes) == []
    assert "Carrying on with a new cluster" in second.log.read_text()
    site.run("export", job_id, "--out", "again")
    for folder in (site.folder / "second", site.folder / "again"):
        assert '"state": "cancelled"' in (folder / "result.json").read_text()
        assert (folder / "matmul.so").exists()
    assert not (site.home / "cluster.json").exists()


@pytest.mark.long
def test_up_resumes_a_killed_clusters_job_and_tune_leaves_it_alone(site):
    with site.up() as cluster:
        assert "already running" in site.run("up", "--port", 0, status=2).stderr
        job_id = cluster.submit(matmul(48, 64, 80), trials=24)
        cluster.wait(job_id, until=lambda job: job["trials"])
        before, processes = cluster.trials(job_id), cluster.processes()
        cluster.process.kill()
    wait_for(lambda: not still_running(processes), "the services to die with their supervisor")

    with site.start("tune", "matmul:m=64,n=64,k=64", "--trials", 9999) as tune:
        own = site.cluster_of(tune)
        wait_for(lambda: (js := own.get("/v1/jobs")["items"])[1:] and js[0]["trials"] > 1, "trials")
        assert "`tunefleet up`" in own.job(job_id)["waiting_for"]

    with site.up() as cluster:
        job = cluster.wait(job_id)
        other = cluster.get("/v1/jobs")["items"][0]
        trials, processes = cluster.trials(job_id), cluster.processes()
        wait_for(lambda: len(cluster.flower("/api/workers").json()) == 2, "Flower's workers")
        wait_for(lambda: job_id in cluster.flower("/api/tasks").text, "Flower's tasks")
    assert (job["state"], job["tasks"][0]["outcomes"]["ok"]) == ("succeeded", 24)
    assert all(trial in trials for trial in before)
    assert job["finished_at"] > other["finished_at"]
    assert not any(other["created_at"] < t["finished_at"] < other["finished_at"] for t in trials)
    assert (cluster.process.returncode, still_running(processes)) == (130, [])


def test_bad_input_is_refused_before_any_cluster_starts(site):
    (site.folder / "full").mkdir()
    (site.folder / "full" / "file").touch()

    assert "did you mean" in site.run("tune", "matmu:m=1", status=2).stderr
    assert "--overwrite" in site.run("tune", "softmax:m=1,n=1", "--out", "full", status=2).stderr
    assert "TUNEFLEET_PORT" in site.run("up", status=2, TUNEFLEET_PORT="eighty").stderr
    assert not site.home.exists()


def test_up_says_why_it_cannot_start(site):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "--port" in site.run("up", "--port", taken.getsockname()[1], status=2).stderr
        flower = ("--port", 0, "--flower-port", taken.getsockname()[1])
        assert "--flower-port" in site.run("up", *flower, status=2).stderr
    nowhere = f"user:hunter2@127.0.0.1:{free_port()}"
    for flag, url in (
        ("--database", f"postgresql://{nowhere}/x"),
        ("--broker", f"redis://{nowhere}"),
    ):
        message = site.run("up", "--port", 0, flag, url, status=3).stderr
        assert flag in message
        assert "hunter2" not in message
