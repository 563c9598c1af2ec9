"""Workers that must take no work: one with another TVM, and one whose device is faulty."""

from contextlib import ExitStack

import psutil
import pytest

from tests.support.program import matmul
from tests.support.waiting import wait_for


@pytest.mark.long
def test_they_take_nothing_blame_no_trial_and_say_why(site):
    other_tvm, scratch = site.folder / "other", site.folder / "scratch"
    package = other_tvm / "apache_tvm-0.1.dist-info"
    package.mkdir(parents=True)
    (package / "METADATA").write_text("Name: apache-tvm\nVersion: 0.1\n")
    scratch.mkdir()

    def waits_for(cause):
        return cluster.wait(job_id, until=lambda job: cause in (job["waiting_for"] or ""))

    with ExitStack() as stack:
        cluster = stack.enter_context(site.up("--devices", "none", "--build-workers", 0))
        stranger = stack.enter_context(site.start("worker", "build", PYTHONPATH=str(other_tvm)))
        device = stack.enter_context(site.start("worker", "measure", TMPDIR=str(scratch)))
        wait_for(lambda: cluster.get("/v1/devices")["items"], "the device")
        job_id = cluster.submit(matmul(32, 32, 40), trials=12)
        waits_for("takes no work: it has TVM 0.1 and the cluster has")
        wait_for(lambda: "it has TVM 0.1" in stranger.log.read_text(), "its own log to say so")

        away = scratch.rename(site.folder / "away")
        stack.enter_context(site.start("worker", "build"))
        assert waits_for("its health check fails")["trials"] == 0
        (shown,) = cluster.get("/v1/devices")["items"]
        assert (shown["state"], str(scratch) in shown["fault"]) == ("faulty", True)
        assert "taken out" in device.log.read_text()
        for process in psutil.Process(device.pid).children():
            if "tunefleet.service.children.zygote" not in process.cmdline():
                process.kill()
        wait_for(lambda: device.log.read_text().count("taken out") == 2, "a new check")

        away.rename(scratch)
        job = cluster.wait(job_id)
        stranger.terminate()
        assert stranger.wait(60) == 0
    assert (job["state"], job["tasks"][0]["outcomes"]["ok"]) == ("succeeded", 12)
    assert "built" not in stranger.log.read_text()
