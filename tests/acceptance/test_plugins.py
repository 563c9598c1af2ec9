"""Plugins on real workers: the examples, what keeps jobs apart, and how a bad one fails."""

import json
import re
import textwrap

import numpy as np
import pytest
import tvm
from tvm import te

import tunefleet
from tests.support import kernels
from tests.support.program import EXAMPLES, holder_of, matmul, warnings_of
from tunefleet.errors import BadInput, JobFailed
from tunefleet.protocol.plugin_files import PICKLE_MARK

CMPL = EXAMPLES / "cmpl"


def upload(cluster, source):
    content = source if isinstance(source, bytes) else textwrap.dedent(source).encode()
    return cluster.http.post("/v1/uploads", content=content).json()["id"]


def scaled_by(factor):
    def build(size: int):
        x = te.placeholder((size,), name="X")
        return [x, te.compute((size,), lambda i: x[i] * factor, "Y")]

    return build


def test_a_matmul_over_a_complex_type_matches_numpy(cluster):
    assert "matches NumPy's complex64" in cluster.example("custom_datatype.py")


def test_a_custom_type_is_refused_by_name_without_its_plugin_and_exported_whole_with_it(cluster):
    site, script = cluster.site, CMPL / "matmul.py"

    refused = site.run("tune", script, status=2).stderr
    job = site.json("tune", script, "--plugin", CMPL / "plugin.py", "--trials", 2, "--out", "cmpl")

    assert "custom type 'cmpl', which no plugin of the job declares" in refused
    result = json.loads((site.folder / "cmpl" / "result.json").read_text())
    assert [plugin["name"] for plugin in result["plugins"]] == ["plugin.py"]
    assert {a["dtype"] for a in result["kernels"][0]["arguments"]} == {"custom[cmpl]64"}
    assert job["tasks"][0]["best_latency_s"]
    stock = f"""
import runpy, tvm
(plugin := runpy.run_path({str(CMPL / "plugin.py")!r})["plugin"]).register()
from tvm.s_tir.meta_schedule.database import JSONDatabase
print(JSONDatabase(work_dir="cmpl").get_all_tuning_records()[0].workload.mod["main"].params[0].dtype.bits)
plugin.register()
"""
    assert site.python("-c", stock).split() == ["64"]


FIXED_POINT = """
import tunefleet
C = '''
#include <stdint.h>
uint16_t from_float(float x) { return (int16_t)(x * 4096); }
float to_float(uint16_t x) { return (int16_t)x / 4096.0f; }
uint16_t larger(uint16_t a, uint16_t b) { return (int16_t)a %s (int16_t)b ? a : b; }
'''
casts = {("float32", "q12"): "from_float", ("q12", "float32"): "to_float"}
plugin = tunefleet.Plugin(
    datatypes=[tunefleet.Datatype("q12", 16, {"Max": "larger"}, casts)],
    c_sources=[C],
    references={"main": lambda a: a.clip(min=0)},
)
"""


def test_a_type_known_only_by_its_casts_is_checked_against_the_plugins_reference(cluster):
    relu = 'C[i] = T.Max(A[i], T.Cast("custom[q12]16", T.float32(0)))'
    workload = {"tvmscript": kernels.elementwise(relu, 300, "custom[q12]16")}
    adding = {"tvmscript": kernels.elementwise("C[i] = A[i] + A[i]", 300, "custom[q12]16")}
    right, wrong = (upload(cluster, FIXED_POINT % sign) for sign in "><")

    jobs = [cluster.submit(workload, plugins=[plugin], trials=2) for plugin in (right, wrong)]
    refused = cluster.http.post("/v1/jobs", json={"workloads": [adding], "plugins": [right]})

    passed, failed = map(cluster.wait, jobs)
    assert passed["tasks"][0]["outcomes"]["ok"] == 2
    assert "relative error" in failed["error"]["message"]
    assert "it needs 'Add' for the type q12" in refused.json()["detail"]


def test_build_hooks_and_a_custom_operation(cluster):
    assert "matches NumPy" in cluster.example("build_hooks.py")


def test_stocks_build_functions_go_by_name_and_a_hook_that_miscompiles_is_caught(cluster):
    stock = "s_tir.meta_schedule.builder.default_"
    by_name = tunefleet.Plugin(f_build=f"{stock}build", f_export=f"{stock}export")
    source = kernels.elementwise("C[i] = A[i] * T.float32(3)", 77)
    other = kernels.parse(tvmscript=source.replace("(3)", "(4)"))[0].module_json
    miscompiling = tunefleet.Plugin(
        f_build=lambda _, target, __: tvm.tirx.build(tvm.ir.load_json(other), target=target)
    )

    with cluster.client() as client:
        good, bad = (
            client.submit({"tvmscript": source}, plugins=[plugin], trials=2)
            for plugin in (by_name, miscompiling)
        )
        assert good.wait().status().tasks[0].outcomes["ok"] == 2
        with pytest.raises(JobFailed, match="relative error"):
            bad.wait()


def test_the_tuner_chooses_among_an_operators_implementations(cluster):
    assert re.search("chosen: covariance_(centred|moments)", cluster.example("custom_operator.py"))


def test_an_implementation_is_checked_against_the_first_and_the_slow_one_loses(cluster):
    def slow(size):
        x, r = te.placeholder((size,), name="X"), te.reduce_axis((0, 512), "r")
        return [x, te.compute((size,), lambda i: te.max(x[i] * 2 - r * r * 1.0, r), "Y")]

    ways = {"slow": slow, "quick": scaled_by(2), "off": scaled_by(2.05)}
    plugin = tunefleet.Plugin(operators=[tunefleet.Operator("double", ways)])

    with cluster.client() as client:
        job = client.tune("double:size=2048", plugins=[plugin], trials=6)
        doubled = kernels.run(job.module(), np.ones(2048, "float32"), np.zeros(2048, "float32"))
        with pytest.raises(BadInput, match=r"unknown parameter 'sise' \(did you mean 'size'"):
            client.submit("double:sise=8", plugins=[plugin])

    tasks = {task.name: task for task in job.status().tasks}
    assert [name for name, task in tasks.items() if task.chosen] == ["double_quick"]
    assert (tasks["double_off"].file, tasks["double_off"].outcomes["ok"]) == (None, 0)
    assert tasks["double_slow"].best_latency_s and (doubled == 2).all()


def test_the_search_uses_a_plugins_rule_and_intrinsic(cluster):
    job_id = cluster.example("rules_and_intrinsics.py").split()[-1]

    trials = cluster.trials(job_id)

    kinds = [{instruction[0] for instruction in trial["trace"][0]} for trial in trials]
    assert {trial["outcome"] for trial in trials} == {"ok"}
    assert any("Tensorize" in each for each in kinds)
    assert any("SamplePerfectTile" in each and "Tensorize" not in each for each in kinds)


def test_a_rule_that_raises_is_quoted(cluster):
    with cluster.client() as client:
        plugin = tunefleet.Plugin(rules=[lambda schedule, block: {}["no rule"]])
        (warning,) = warnings_of(
            client.tune(matmul(6, 7, 8), plugins=[plugin]).status().model_dump()
        )

    assert re.search(r"last\):\n  File [^\n]*<lambda>\n[^F]*KeyError: 'no rule'$", warning)


def test_two_jobs_that_register_one_name_never_see_each_others(cluster):
    source = kernels.elementwise('C[i] = T.call_pure_extern("float32", "shift", A[i])', 500)

    def shifting(amount):
        def register():
            # Without `override`, this raises in a process that has run either plugin before.
            tvm.register_global_func("test.amount", lambda: amount)

        c_source = f"float shift(float x) {{ return x + {amount}; }}"
        return tunefleet.Plugin(initializer=register, c_sources=[c_source])

    with cluster.client() as client:
        jobs = {
            n: client.submit({"tvmscript": source}, plugins=[shifting(n)], trials=3) for n in (1, 2)
        }
        for amount, job in jobs.items():
            zeros = np.zeros(500, "float32")
            assert (kernels.run(job.wait().module(), zeros, zeros) == amount).all()
            assert (job.status().trials_reused, job.status().tasks[0].outcomes["ok"]) == (0, 3)

    assert jobs[1].status().tasks[0].id != jobs[2].status().tasks[0].id


def test_a_replaced_child_runs_the_plugins_again(cluster):
    def crashing_once_for_each_trace(module, target, _):
        if "unroll" in module.script():
            __import__("os").abort()
        return tvm.tirx.build(module, target=target)

    function = kernels.parse_operator("matmul:m=9,n=10,k=11")
    traces = [
        kernels.trace_of(
            function, lambda s, n=n, step=step: getattr(s, step)(s.get_loops(s.get_sblock("C"))[n])
        )
        for step in ("unroll", "parallel")
        for n in (0, 1)
    ]
    plugin = tunefleet.Plugin(f_build=crashing_once_for_each_trace)

    with cluster.client() as client:
        job = client.tune(
            matmul(9, 10, 11, traces=traces), plugins=[plugin], search=False, batch_size=1
        )

    assert [t["outcome"] for t in cluster.trials(job.id)] == ["build_error"] * 2 + ["ok"] * 2


_ONLY_WHERE_IT_BUILDS = """
import tunefleet
plugin = tunefleet.Plugin(c_sources=["int broken( {"])
"""
_ONLY_ON_A_DEVICE = """
import pathlib, sys
frame = sys._getframe()
while "options" not in frame.f_locals:
    frame = frame.f_back
if frame.f_locals["options"].turn == "exclusive":
    import only_on_the_laptop
"""


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("def f():\n    raise KeyError('oops')\nf()", r'"mine.py", line 2, in f\n +raise KeyError'),
        ("import not_installed", "No module named 'not_installed'"),
        ("import tunefleet\np = tunefleet.Plugin(f_build='no.such')", "f_build names 'no.such'"),
        (PICKLE_MARK + b"3.2\n...", "pickled by Python 3.2, and the cluster has 3"),
        ("import os\nos.abort()", "SIGABRT"),
        (_ONLY_WHERE_IT_BUILDS, "(?s)on the build worker of .*c_source_1.c:1.*error"),
        (_ONLY_ON_A_DEVICE, "(?s)on the measure worker of .*line 7.*only_on_the_laptop"),
    ],
    ids=["raises", "import", "name", "python", "crash", "builder", "device"],
)
def test_a_bad_plugin_fails_its_job_before_any_trial(cluster, source, expected):
    key = upload(cluster, source)

    job = cluster.tune(matmul(5, 6, 7), plugins=[key], plugin_names={key: "mine.py"})

    assert (job["state"], job["error"]["code"], job["trials"]) == ("failed", "plugin_failed", 0)
    assert re.search(expected, job["error"]["message"]), job["error"]["message"]
    assert "tunefleet/" not in job["error"]["message"]
    assert cluster.http.delete(f"/v1/jobs/{job['id']}").status_code == 204


def test_plugins_need_the_code_scope(cluster):
    holder = holder_of(cluster, "submit")
    job = {"workloads": [matmul(5, 6, 7)], "plugins": [upload(holder, "print()")]}

    assert holder.http.post("/v1/jobs", json=job).status_code == 403
    assert holder.http.post("/v1/imports", json={}).status_code == 403
