"""`make test-fleet`: real jobs on several hosts, through a network that fails."""

import json
import pickle
import time
from contextlib import contextmanager

import numpy as np
import psutil

from benchmarks.releases import install
from benchmarks.scale import simulated
from benchmarks.scale.examples import proposals_for
from tests.fleet import backends
from tests.fleet.rig import DEVICES, RESUMES_WITHIN_S, WORKERS, running
from tests.releases import RELEASES
from tests.support import onnx_models
from tests.support.freezing import frozen
from tests.support.program import matmul
from tests.support.waiting import wait_for
from tunefleet_db.engine import Database

DELAY_S = 0.05
"""Each way."""
TRIAL_S, WINDOW_S = 0.1, 25


def tune_a_model(fleet, size):
    source = onnx_models.two_convolutions(size)
    upload = fleet.cluster.http.post("/v1/uploads", content=source.SerializeToString()).json()
    job_id = fleet.cluster.submit({"onnx": upload["id"]}, trials=12)

    def check():
        job = fleet.cluster.wait(job_id)
        assert (job["state"], job["trials"]) == ("succeeded", 12), job
        inputs = {"x": np.random.default_rng(0).random((1, 16, size, size), "f")}
        onnx_models.assert_matches_onnxruntime(fleet.cluster.export(job_id), source, inputs)

    return check


def claims_of(fleet, process):
    return fleet.query(
        "SELECT b.id, b.attempt FROM batches b JOIN workers w ON w.id = worker_id WHERE pid = %s",
        process.pid,
    )


@contextmanager
def lost_in_a_batch(fleet, process, losing):
    """The link goes while the worker has a batch, and returns once that has been taken back."""
    held = "SELECT id FROM batches WHERE id = %s AND attempt = %s AND state = 'claimed'"
    while True:
        wait_for(lambda: fleet.keep_busy() and claims_of(fleet, process), "a claim")
        with losing():
            if claims := claims_of(fleet, process):
                wait_for(lambda c=claims[0]: not fleet.query(held, *c), "its end", RESUMES_WITHIN_S)
                yield
                return


def test_work_goes_on_around_a_lost_link_and_through_it_once_it_heals(tmp_path):
    with running(tmp_path) as fleet:
        fleet.start_head()
        processes = {host: fleet.start_worker(host) for host in WORKERS}
        fleet.wait_for_workers()
        fleet.run("first", "doctor")
        fleet.wait_for_work_on(*DEVICES, event="the start")
        check_the_model = tune_a_model(fleet, 12)

        with lost_in_a_batch(fleet, processes["first"], fleet.hosts["first"].cut_off):
            fleet.wait_for_work_on("second", event="a device was cut off")
        fleet.wait_for_work_on(*DEVICES, event="its link healed")

        with lost_in_a_batch(fleet, processes["second"], fleet.hosts["second"].silenced):
            fleet.wait_for_work_on("first", event="a device fell silent")
        fleet.wait_for_work_on(*DEVICES, event="its packets came through again")

        # It then waits for answers on connections that no server remembers.
        with (
            lost_in_a_batch(fleet, processes["builder"], fleet.hosts["builder"].silenced),
            fleet.redis.crashed(),
        ):
            pass
        fleet.wait_for_work_on(*DEVICES, event="the only builder was silent through a restart")

        check_the_model()
        fleet.check_all_jobs_end_well()


def test_over_tls_work_outlives_a_failover_and_an_empty_redis(tmp_path):
    with running(tmp_path, hardened=True) as fleet:
        fleet.start_all()
        fleet.run("first", "doctor")
        fleet.wait_for_work_on(*DEVICES, event="the start")
        check_the_model = tune_a_model(fleet, 14)
        wait_for(lambda: fleet.query("SELECT id FROM batches WHERE state = 'claimed'"), "a claim")
        fleet.check_nothing_is_lost()

        with fleet.hosts["primary"].silenced(), frozen(psutil.Process(fleet.primary.pid)):
            backends.execute(fleet.standby, "SELECT pg_promote()")
            fleet.database_url = fleet.standby.own_url.removesuffix("postgres") + "tunefleet"
            fleet.wait_for_work_on(*DEVICES, event="the primary vanished")

            with fleet.redis.crashed():
                pass
            fleet.wait_for_work_on(*DEVICES, event="Redis restarted empty")

            check_the_model()
            fleet.check_all_jobs_end_well()


def test_real_jobs_end_well_with_far_workers_even_if_those_are_drained(tmp_path):
    with running(tmp_path) as fleet:
        far = fleet.start_delay(DELAY_S)
        fleet.start_all(**far)
        check_the_model = tune_a_model(fleet, 16)
        ahead = "SELECT id FROM workers WHERE ahead > 0"
        wait_for(lambda: fleet.keep_busy() and len(fleet.query(ahead)) == 3, "them to overlap")
        fleet.wait_for_work_on(*DEVICES, event="the workers found themselves far away")
        fleet.stop("first")

        check_the_model()
        fleet.check_all_jobs_end_well()
        assert fleet.query("SELECT id FROM batches WHERE losses > 0 OR attempt > 2") == []


def test_a_far_device_keeps_nine_tenths_of_its_rate(tmp_path):
    """The children sleep and the search copies, so that the machine's speed plays no part."""

    def simulate(name, host, role, settings, **options):
        module = "benchmarks.scale.simulated", role, json.dumps(options)
        fleet.start_module(name, host, *module, **settings)

    def counts():
        by_device = "SELECT device_id, count(*) FROM measurements GROUP BY 1"
        return time.monotonic(), dict(fleet.query(by_device))

    def rates(settings, size):
        epoch = time.time()
        simulate(
            "builder", "builder", "build", settings, step_s=0.1, epoch=epoch, slots=1, children=4
        )
        for host, number in zip(DEVICES, devices, strict=True):
            simulate(host, host, "measure", settings, step_s=TRIAL_S, epoch=epoch, device_id=number)
        fleet.wait_for_workers()
        job_id = fleet.cluster.submit(matmul(size, 64, 64), trials=100_000)
        fleet.cluster.wait(job_id, until=lambda job: job["trials"] >= 300)
        started, before = counts()
        time.sleep(WINDOW_S)
        ended, after = counts()
        fleet.cluster.http.post(f"/v1/jobs/{job_id}/cancel").raise_for_status()
        fleet.stop(*WORKERS)
        return np.array([after[n] - before[n] for n in devices]) / (ended - started)

    with running(tmp_path) as fleet:
        fleet.start_api()
        database = Database(fleet.database_url, pooled=False)
        devices = [simulated.register_device(database, number) for number in range(len(DEVICES))]
        example = tmp_path / "proposal.pickle"
        example.write_bytes(pickle.dumps(proposals_for("matmul:m=64,n=64,k=64", 1)[0]))
        simulate("scheduler", "head", "scheduler", {}, example=str(example))
        near, far = rates({}, 64), rates(fleet.start_delay(DELAY_S), 128)

    print(f"\nTrials a second: {near.round(1)} near, {far.round(1)} far", end="")
    assert all(far >= 0.9 * near)


def test_a_job_runs_through_a_rolling_upgrade_from_the_last_release(tmp_path):
    old = install(RELEASES[-1]).python
    with running(tmp_path) as fleet:
        fleet.start_all(old)
        fleet.wait_for_work_on(*DEVICES, event="the start")

        fleet.stop("first")
        fleet.start_worker("first")
        fleet.start("new builder", "builder", "worker", "build")
        fleet.wait_for_work_on("second", event="one device was upgraded")

        fleet.stop("api", "scheduler")
        fleet.start_head()
        upgraded = fleet.latest_measurement()
        fleet.wait_for_work_on("first", event="the head was upgraded")
        since = "SELECT DISTINCT host FROM measurements m JOIN devices d ON d.id = device_id"
        assert fleet.query(f"{since} WHERE m.id > %s", upgraded) == [("first",)]
        (behind,) = (d for d in fleet.cluster.get("/v1/devices")["items"] if d["host"] == "second")
        assert "another release" in behind["fault"]

        fleet.stop("second", "builder")
        fleet.start_worker("second")
        fleet.wait_for_work_on(*DEVICES, event="the last worker was upgraded")
        fleet.check_all_jobs_end_well()
