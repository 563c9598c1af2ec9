"""A cluster put together by hand, one service at a time."""

import os
from contextlib import ExitStack

import httpx
import psutil
import pytest

from tests.support.program import Cluster, Site, matmul, still_running
from tests.support.servers import free_port
from tests.support.waiting import wait_for


@pytest.mark.long
def test_a_job_waits_for_the_services_that_it_needs(tmp_path, postgres, redis_url):
    port, core = free_port(), max(os.sched_getaffinity(0))
    urls = {"database_url": postgres.create_database("single"), "broker_url": f"{redis_url}/1"}
    site = Site(tmp_path, admin_token="letmein", port=port, **urls)
    cluster = Cluster(f"http://127.0.0.1:{port}", "letmein", site)
    measure = ("worker", "measure", "--device", "cpu", "--cores", core, "--class", "bench-1")

    def device_states():
        try:
            return [device["state"] for device in cluster.get("/v1/devices")["items"]]
        except httpx.ConnectError:
            return None

    assert "schema 0" in site.run("migrate", "--declare", "cpu:Bench-1").stdout
    with ExitStack() as services:
        services.enter_context(site.start("api"))
        services.enter_context(site.start("scheduler"))
        wait_for(lambda: device_states() == [], "the API")
        job_id = cluster.submit(matmul(32, 32, 32), trials=8)
        assert "measure worker of class bench-1" in cluster.job(job_id)["waiting_for"]
        assert cluster.metrics()["tunefleet_backlog_trials", "bench-1"] == 8
        with site.start(*measure) as worker:
            wait_for(lambda: device_states() == ["idle"], "the device")
            assert "no build worker links" in site.run("doctor", status=1).stdout
            worker.terminate()
            worker.wait(60)
        assert device_states() == ["offline"]

        worker = services.enter_context(site.start(*measure))
        cluster.wait(job_id, until=lambda job: "build worker" in job["waiting_for"])
        builder = services.enter_context(site.start("worker", "build", "--children", 3))
        job = cluster.wait(job_id)

        descendants = psutil.Process(builder.pid).children(recursive=True)
        forked = [
            p for p in descendants if "tunefleet.service.children.zygote" in p.parent().cmdline()
        ]
        assert len(forked) == 3

        assert (
            "stop its worker" in site.run("--server", cluster.url, "withdraw", 1, status=1).stderr
        )
        worker.terminate()
        worker.wait(60)
        assert site.json("--server", cluster.url, "withdraw", 1)["jobs"] == [job_id]
        assert cluster.http.get(f"/v1/jobs/{job_id}/export").status_code == 409
        services.enter_context(site.start(*measure))
        again = cluster.tune(matmul(32, 32, 32), trials=8)
    assert (again["stop_reason"], again["trials"], again["trials_reused"]) == ("trials", 8, 0)
    assert (job["state"], job["tasks"][0]["target"]["num-cores"]) == ("succeeded", 1)
    wait_for(lambda: not still_running(descendants), "the builder's processes to end")
