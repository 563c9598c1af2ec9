"""Real traces that go wrong in every way. Each must cost one trial, and no more."""

import os
import re

import numpy as np

from tests.support import kernels
from tests.support.bad_traces import calling_on_load, importing
from tests.support.program import matmul


def padding_to(*sizes):
    return lambda schedule: schedule.pad_einsum(schedule.get_sblock("C"), list(sizes))


def truncating_an_input(schedule):
    schedule.unsafe_set_dtype(schedule.cache_read(schedule.get_sblock("C"), 0, "global"), 0, "int8")


def transposing_a_parameter(schedule):
    schedule.transform_layout(schedule.get_sblock("C"), ("read", 0), lambda i, k: (k, i))


def test_each_kind_of_fault_costs_one_trial_and_keeps_its_text(cluster, tmp_path):
    os.mkfifo(tmp_path / "never.ll")
    function = kernels.parse_operator("matmul:m=40,n=48,k=56")
    faults = [
        ([[["GetSBlock", [], ["nowhere", "main"], ["b0"]]], []], "build_error", "Cannot find a"),
        (importing("@deep = global " + "{" * 1_000_000), "build_error", "SIGSEGV"),
        (importing(tmp_path / "never.ll"), "build_timeout", "after 5 s; raise build_timeout_s"),
        (transposing_a_parameter, "build_error", "changes the function's parameters"),
        (calling_on_load("missing", "declare void @missing()"), "run_error", "undefined symbol"),
        (calling_on_load("data", "@data = global i64 0"), "run_error", "SIGSEGV"),
        (calling_on_load("pause", "declare i32 @pause()"), "run_timeout", "raise run_timeout_s"),
        (padding_to(1, 1, 1_500_000), "run_error", "memory"),
        (truncating_an_input, "wrong_result", "relative error"),
    ]
    traces = [kernels.trace_of(function, t) if callable(t) else t for t, _, _ in faults]
    limits = {"build_timeout_s": 5, "run_timeout_s": 5}

    job = cluster.tune(matmul(40, 48, 56, traces=traces), trials=len(faults) + 4, **limits)

    trials = cluster.trials(job["id"])
    assert job["state"] == "succeeded"
    assert [trial["outcome"] for trial in trials] == [fault[1] for fault in faults] + ["ok"] * 4
    for trial, trace, (_, _, text) in zip(trials, traces, faults, strict=False):
        assert (trial["trace"], trial["latency_s"]) == (trace, None)
        assert re.search(text, trial["error"]), trial["error"]


def test_a_build_that_fills_the_memory_costs_one_trial(cluster, tmp_path):
    """With time enough that the memory always runs out first."""
    (tmp_path / "endless.ll").symlink_to("/dev/zero")
    function = kernels.parse_operator("matmul:m=40,n=48,k=72")
    trace = kernels.trace_of(function, importing(tmp_path / "endless.ll"))

    job = cluster.tune(matmul(40, 48, 72, traces=[trace]), trials=2, build_timeout_s=120)

    first, second = cluster.trials(job["id"])
    assert (job["state"], first["outcome"], second["outcome"]) == ("succeeded", "build_error", "ok")
    assert (first["trace"], first["latency_s"], "memory" in first["error"]) == (trace, None, True)


def test_a_fast_kernel_that_skips_work_is_never_exported(cluster):
    source = kernels.plain_matmul(64, 64, 256)
    (function,) = kernels.parse(tvmscript=source)

    def computing_part(schedule):
        # Hiding what the store reads lets TVM believe that next to nothing needs computing.
        block = schedule.get_sblock("product")
        store = schedule.cache_write(block, 0, "global")
        schedule.annotate_buffer_access(store, 0, "read", lambda i, j: (i, j % 1))
        schedule.compute_at(block, schedule.get_loops(store)[0])

    def storing_part(schedule):
        block = schedule.get_sblock("product")
        store = schedule.cache_write(block, 0, "global")
        schedule.annotate_buffer_access(store, 0, "read", lambda i, j: (i + 32, j))
        schedule.reverse_compute_at(store, schedule.get_loops(block)[0])

    def honest_but_slow(schedule):
        i, j, k = schedule.get_loops(schedule.get_sblock("product"))
        schedule.reorder(j, i, k)

    traces = [
        kernels.trace_of(function, t) for t in (computing_part, storing_part, honest_but_slow)
    ]
    job = cluster.tune({"tvmscript": source, "traces": traces}, trials=3)

    trials = cluster.trials(job["id"])
    assert [trial["outcome"] for trial in trials] == ["wrong_result", "wrong_result", "ok"]
    assert "elements of C are unwritten" in trials[1]["error"]
    folder = cluster.export(job["id"])
    assert "AnnotateBufferAccess" not in (folder / "database_tuning_record.json").read_text()
    a, b = np.ones((64, 256), "float32"), np.ones((256, 64), "float32")
    assert (kernels.run(kernels.load(folder / "main.so"), a, b, a @ b * 0) == 256).all()


def test_a_job_whose_function_crashes_fails_early_and_says_why(cluster):
    crashing = kernels.elementwise('C[i] = A[i] + T.call_extern("float32", "abort")')
    (cluster.site.folder / "crash.py").write_text(crashing)

    done = cluster.site.run("tune", "crash.py", "--trials", 5000, status=1)

    job = cluster.get("/v1/jobs")["items"][0]
    assert (job["state"], job["error"]["code"]) == ("failed", "task_failed")
    assert "SIGABRT" in job["error"]["message"]
    assert job["error"]["message"] in done.stderr
    assert cluster.http.get(f"/v1/jobs/{job['id']}/export").status_code == 409


def test_a_job_whose_trials_all_fail_ends_early_and_says_why(cluster):
    job = cluster.tune(matmul(24, 32, 200), trials=5000, tolerance={"rtol": 0})

    assert (job["state"], job["error"]["code"]) == ("failed", "all_trials_failed")
    assert "over the tolerance of 0" in job["error"]["message"]
    assert job["trials"] == job["tasks"][0]["outcomes"]["wrong_result"] < 100
