"""Devices that run only TVM's stock RPC server."""

import json
import platform
from contextlib import ExitStack, suppress

import numpy as np
import pytest

from tests.support import boards, kernels, onnx_models
from tests.support.bad_traces import calling_on_load
from tests.support.program import Site, matmul
from tests.support.waiting import wait_for


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """A cluster whose only devices are two servers behind a tracker."""
    site = Site(tmp_path_factory.mktemp("boards"))
    with ExitStack() as stack:
        up = stack.enter_context(site.start("up", "--port", 0, "--devices", "none"))
        url, servers = stack.enter_context(boards.tracked(site.folder, "lab", 2))
        cluster = site.cluster_of(up)
        worker = stack.enter_context(site.start("worker", "measure", "--device", url))
        wait_for(lambda: worker.poll() or cluster.get("/v1/devices")["items"], "the boards")
        assert worker.poll() is None, worker.log.read_text()
        cluster.boards_url, cluster.servers = url, servers
        yield cluster
        assert "Traceback" not in worker.log.read_text()


def test_a_job_is_verified_and_raced_on_both_servers_and_outlives_its_bad_kernels(fleet):
    def rounding_an_input(schedule):
        copy = schedule.cache_read(schedule.get_sblock("C"), 0, "global")
        schedule.unsafe_set_dtype(copy, 0, "int8")

    function = kernels.parse_operator("matmul:m=40,n=48,k=56")
    faults = [
        (calling_on_load("data", "@data = global i64 0"), "run_error", "SIGSEGV"),
        (calling_on_load("pause", "declare i32 @pause()"), "run_timeout", "run_timeout_s"),
        (rounding_an_input, "wrong_result", "relative error"),
    ]
    traces = [kernels.trace_of(function, write) for write, _, _ in faults]

    job = fleet.tune(matmul(40, 48, 56, traces=traces), trials=11, run_timeout_s=3)

    (task,), trials = job["tasks"], fleet.trials(job["id"])
    assert job["state"] == "succeeded"
    assert [trial["outcome"] for trial in trials] == [fault[1] for fault in faults] + ["ok"] * 8
    assert all(text in trial["error"] for trial, (*_, text) in zip(trials, faults, strict=False))
    assert task["device_class"].startswith("cpu-board-") and task["target"]["num-cores"] == 1
    assert task["best_latency_s"] > 0 and task["spread"] is not None
    assert 0 < task["share_of_limit"] <= 1
    assert all(server.sessions() for server in fleet.servers)
    a, b = (np.random.default_rng(0).random(shape, "f") for shape in ((40, 56), (56, 48)))
    kernel = kernels.load(fleet.export(job["id"]) / task["file"])
    np.testing.assert_allclose(kernels.run(kernel, a, b, np.empty((40, 48), "f")), a @ b, 1e-5)


def test_a_board_that_goes_down_in_a_trial_costs_that_one(fleet):
    def is_being_loaded():
        with suppress(FileNotFoundError):
            return any(b"\0pause\0" in path.read_bytes() for path in folder.glob("tmp?*/*.so"))

    folder = fleet.site.folder
    function = kernels.parse_operator("matmul:m=40,n=48,k=64")
    trace = kernels.trace_of(function, calling_on_load("pause", "declare i32 @pause()"))
    job_id = fleet.submit(matmul(40, 48, 64, traces=[trace]), trials=4, run_timeout_s=100)

    wait_for(is_being_loaded, "the kernel to hang")
    for server in fleet.servers:
        server.kill()
        server.start()

    assert fleet.wait(job_id)["state"] == "succeeded"
    first, *others = fleet.trials(job_id)
    assert (first["outcome"], "stopped answering" in first["error"]) == ("run_error", True)
    assert [trial["outcome"] for trial in others] == ["ok"] * 3


def test_a_model_is_checked_profiled_and_timed_there(fleet):
    source = onnx_models.model(
        "(float[6,24] x) => (float[6,40] y, float[6,40] z)",
        "m = MatMul (x, w) y = Relu (m) z = Softmax (m)",
        w=(24, 40),
    )
    upload = fleet.http.post("/v1/uploads", content=source.SerializeToString()).json()["id"]

    job = fleet.tune({"onnx": upload}, trials=2)

    assert job["state"] == "succeeded", job["error"]
    assert job["model"]["latency_s"] > 0 and job["model"]["onnxruntime_latency_s"] is None
    assert fleet.get(f"/v1/jobs/{job['id']}/profile")["calls"]
    inputs = {"x": np.random.default_rng(0).random((6, 24), "f")}
    onnx_models.assert_matches_onnxruntime(fleet.export(job["id"]), source, inputs)


def test_a_wrong_target_is_refused_before_any_trial(fleet):
    other = ({"aarch64", "x86_64"} - {platform.machine()}).pop()
    target = json.dumps({"mtriple": f"{other}-linux-gnu"})
    command = "worker", "measure", "--device", fleet.boards_url, "--target", target

    assert f"but the board is {platform.machine()}" in fleet.site.run(*command, status=2).stderr
