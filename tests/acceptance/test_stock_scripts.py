"""Stock MetaSchedule's scripts and databases, on the cluster."""

import pytest
import tvm
from sqlalchemy import select
from tvm.s_tir import meta_schedule

import tunefleet
from tests.support import kernels
from tests.support.program import holder_of, matmul, warnings_of
from tests.support.stock_runs import stock_schedules, write_database, wrong_schedule
from tunefleet.compiler import traces
from tunefleet.errors import BadInput
from tunefleet.formats import stock_files
from tunefleet_db.engine import Database
from tunefleet_db.tables import Trial

TARGET = tvm.target.Target(kernels.HARDWARE.target | {"num-cores": 1})


def test_tune_tir_and_tune_relax_take_a_stock_script(cluster):
    printed = cluster.example("drop_ins.py")

    assert "tune_relax: matches NumPy" in printed
    relax_job, tir_job = cluster.get("/v1/jobs", limit=2)["items"]
    assert [task["trials"] for task in relax_job["tasks"]] == [3, 3]
    assert (relax_job["stop_reason"], tir_job["trials"]) == ("trials", 6)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"strategy": "replay-trace"}, "'strategy' cannot be honoured"),
        ({"runner": "rpc"}, "'runner' cannot be honoured"),
        ({"module_equality": "anchor-block"}, "'module_equality' cannot be honoured"),
        ({"sede": 1}, "no argument 'sede' .did you mean 'seed'"),
        ({"target": {"kind": "llvm", "mtriple": "riscv64-linux-gnu"}}, "'target' is .*riscv64"),
    ],
)
def test_an_argument_that_cannot_be_honoured_is_refused_by_name(
    cluster, tmp_path, arguments, named
):
    module = kernels.module_of(kernels.parse_operator("matmul:m=4,n=4,k=4"))
    given = {"target": TARGET, "work_dir": tmp_path, "max_trials_global": 4} | arguments

    with cluster.client() as client, pytest.raises(BadInput, match=named):
        tunefleet.tune_tir(module, client=client, cost_model="xgb", **given)


def test_a_local_builders_and_runners_functions_run_on_the_workers(cluster, tmp_path):
    module = kernels.module_of(kernels.parse_operator("matmul:m=12,n=20,k=28"))

    def note(name):
        (tmp_path / name).touch()

    def build(scheduled, target, _):
        note("built")
        return tvm.tirx.build(scheduled, target=target)

    builder = meta_schedule.builder.LocalBuilder(timeout_sec=45, f_build=build)
    runner = meta_schedule.runner.LocalRunner(70, initializer=lambda: note("initialized"))
    # Stock has tried it in a process of its own.
    (tmp_path / "initialized").unlink()

    with cluster.client() as client:
        database = tunefleet.tune_tir(
            module, TARGET, tmp_path, 2, builder=builder, runner=runner, client=client
        )

    spec = cluster.get("/v1/jobs", limit=1)["items"][0]["spec"]
    assert (spec["build_timeout_s"], spec["run_timeout_s"]) == (45, 70)
    assert {"built", "initialized", stock_files.RECORDS} <= {f.name for f in tmp_path.iterdir()}
    assert isinstance(database, meta_schedule.database.JSONDatabase)
    assert database.query_schedule(module, TARGET, "main") is not None


def test_apply_database_compiles_from_the_clusters_records(cluster):
    printed = cluster.example("cluster_database.py")

    assert "scheduled from the cluster: fused_matmul_relu\nmatches NumPy" in printed


def test_the_database_serves_only_what_was_verified_and_only_for_its_target(cluster):
    function = kernels.parse_operator("matmul:m=56,n=64,k=72")
    module, (right,) = kernels.module_of(function), stock_schedules(function, 1)

    def commit(schedule, seconds):
        workload = database.commit_workload(module)
        record = meta_schedule.database.TuningRecord(schedule.trace, workload, [seconds], TARGET)
        database.commit_tuning_record(record)

    with cluster.client() as client:
        database = tunefleet.Database(client)
        commit(wrong_schedule(function), 1e-12)
        assert database.query_schedule(module, TARGET, "main") is None

        commit(right, 1e-12)
        database.wait()
        job = client.tune(module, trials=2)
        served = database.query_tuning_record(module, TARGET, "main")
        everything = database.get_top_k(database.commit_workload(module), 100)
        elsewhere = [{"kind": "cuda", "arch": "sm_90"}, {"kind": "llvm", "mcpu": "nehalem"}]
        misses = [database.query_schedule(module, tvm.target.Target(t), "main") for t in elsewhere]

    assert job.status().trials_reused == 2
    assert float(served.run_secs[0]) == job.status().tasks[0].best_latency_s
    assert not any("unsafe_set_dtype" in str(record.trace) for record in everything)
    assert misses == [None, None]


def test_an_import_is_verified_timed_and_built_on(cluster, tmp_path):
    function = kernels.parse_operator("matmul:m=48,n=64,k=40")
    *good, failed = stock_schedules(function, 5)
    timed = [(wrong_schedule(function), 1e-9), *((each, 1e-8) for each in good), (failed, 1e10)]
    write_database(tmp_path, function, timed)
    write_database(tmp_path, function, [(good[0], 1e-9)], {"kind": "cuda", "arch": "sm_90"})

    assert "--device" in cluster.site.run("import", tmp_path, status=2).stderr
    imported = cluster.site.json("import", tmp_path, "--device", "cpu")
    served = holder_of(cluster, "read").get("/v1/records", shapes="48x40,40x64,48x64", best=100)
    later = cluster.tune(matmul(48, 64, 40), trials=4)

    (task,) = imported["tasks"]
    assert (imported["trials"], task["outcomes"]["wrong_result"]) == (5, 1)
    assert [warning[:10] for warning in warnings_of(imported)] == ["1 of the 7"] * 2
    ours = [record for record in served["items"] if record["trace"][0]]
    assert sorted(map(str, (r["trace"] for r in ours))) == sorted(
        str(traces.encode(traces.replay(kernels.module_of(function), t["trace"]).trace))
        for t in cluster.trials(imported["id"])
        if t["outcome"] == "ok"
    )
    assert min(record["latency_s"] for record in ours) > 1e-7
    assert later["trials_reused"] == 5
    with Database(cluster.database_url, pooled=False).read() as session:
        rows = session.execute(
            select(Trial.origin, Trial.space).filter_by(task_id=int(task["id"]))
        ).all()
    assert rows.count(("user", "stock/1")) == 4
    assert rows.count(("search", "stock/1")) == 2


def test_the_import_example(cluster, tmp_path):
    function = kernels.parse_operator("matmul:m=24,n=32,k=40")
    write_database(tmp_path, function, [(each, 1) for each in stock_schedules(function, 2)])

    printed = cluster.example("import_database.py", tmp_path)

    assert "2 of 2 traces are right on this device\na new job starts from 2 trials" in printed


def test_a_trace_that_does_not_replay_is_reported_and_nothing_is_imported(cluster, tmp_path):
    function = kernels.parse_operator("matmul:m=17,n=32,k=40")
    write_database(tmp_path, function, [(each, 1) for each in stock_schedules(function, 2)])
    first, second = (records := tmp_path / stock_files.RECORDS).read_text().splitlines()
    records.write_text("\n".join([first, second.replace('"C"', '"D"')]))
    before = cluster.get("/v1/jobs", limit=1)["items"]

    refused = cluster.site.run("import", tmp_path, status=2).stderr

    assert f"{stock_files.RECORDS}, line 2: its trace does not replay" in refused
    assert cluster.get("/v1/jobs", limit=1)["items"] == before
