"""Jobs on PostgreSQL and Redis, over HTTP."""

import json
import subprocess
import sys

import numpy as np
import psycopg
import pytest
import tvm

from tests.support import kernels
from tests.support.program import EXAMPLES, matmul, warnings_of
from tests.support.waiting import wait_for
from tunefleet.protocol.operator_strings import read_operator
from tunefleet.search.messages import SearchRequest
from tunefleet.search.proposals import propose

RNG = np.random.default_rng(0)


def query(cluster, statement, *values):
    with psycopg.connect(cluster.database_url) as connection:
        return connection.execute(statement, values).fetchall()


def test_a_job_sent_with_curl_succeeds_and_its_trials_are_rows(cluster):
    body = json.dumps({"workloads": [matmul(128, 128, 128)], "trials": 43})
    curl = ["curl", "-sS", "--fail-with-body", "--noproxy", "*", f"{cluster.url}/v1/jobs"]
    answer = subprocess.check_output(
        [*curl, "-H", f"Authorization: Bearer {cluster.token}", "-d", body]
    )

    job = cluster.wait(json.loads(answer)["id"])

    (task,) = job["tasks"]
    assert (job["state"], job["stop_reason"], job["trials"]) == ("succeeded", "trials", 43)
    assert (task["source"], task["file"], task["outcomes"]["ok"]) == ("tuned", "matmul.so", 43)
    assert task["flop_count"] == 2 * 128**3
    assert task["target"]["num-cores"] == 1
    assert task["best_latency_s"] <= task["default_latency_s"]
    ((rows, distinct, guided),) = query(
        cluster,
        "SELECT count(*), count(DISTINCT trace_hash), count(predicted_s) FROM trials"
        " WHERE job_id = %s AND id IN (SELECT trial_id FROM measurements)",
        job["id"],
    )
    assert rows == distinct == 43
    assert guided > 0
    assert query(cluster, "SELECT count(*) FROM workers WHERE stage = 'build'") == [(2,)]

    use_export = [sys.executable, EXAMPLES / "use_export.py", cluster.export(job["id"])]
    assert subprocess.check_output(use_export, text=True).count("matches NumPy") == 2


@pytest.mark.long
def test_every_catalog_operator_tunes_in_one_job(cluster):
    job = cluster.tune(*map(read_operator, kernels.SMALL_OPERATORS.values()), trials=18)

    assert (job["state"], warnings_of(job)) == ("succeeded", [])
    assert [task["outcomes"]["ok"] for task in job["tasks"]] == [2] * 9
    folder = cluster.export(job["id"])
    assert {path.stem for path in folder.glob("*.so")} == kernels.SMALL_OPERATORS.keys()
    result = json.loads((folder / "result.json").read_text())
    ids = {"name": "ids", "shape": [16], "dtype": "int32", "role": "input"}
    assert result["kernels"][-1]["arguments"][1] == ids


def test_the_cli_tunes_files_with_dimensions_and_sample_inputs(cluster):
    site = cluster.site
    np.savez(site.folder / "inputs.npz", ids=np.arange(6))
    function = kernels.parse_operator("embedding:n=6,vocab=9,dim=16")
    (site.folder / "lookup.json").write_text(function.module_json)

    job = site.json(
        *("tune", EXAMPLES / "attention_scores.py", "lookup.json", "--dim", "seq=1,16"),
        *("--inputs", "inputs.npz", "--trials", 6, "--out", "files", "--name", "[bold]x; $(y) é"),
    )

    names = ["attention_scores_seq1", "attention_scores_seq16", "lookup"]
    assert [task["name"] for task in job["tasks"]] == names
    assert "[bold]x; $(y) ?" in site.run("jobs", PYTHONIOENCODING="ascii").stdout
    q, k = RNG.random((2, 12, 16, 64), "float32")
    kernel = kernels.load(site.folder / "files" / f"{names[1]}.so")
    scores = kernels.run(kernel, q, k, np.zeros((12, 16, 16), "float32"))
    np.testing.assert_allclose(scores, q @ k.transpose(0, 2, 1) / 8, rtol=1e-5)


def test_only_children_and_their_parent_load_tvm(cluster):
    cluster.tune(matmul(64, 48, 40), trials=14)

    loaders = [
        process.cmdline()
        for process in cluster.processes()
        if any("libtvm" in region.path for region in process.memory_maps())
    ]

    assert loaders
    assert all("tunefleet.service.children.zygote" in command for command in loaders)


def test_a_new_shape_starts_from_its_neighbours_winner(cluster):
    def dense(m):
        return {"op": "dense", "params": {"m": m, "n": 64, "k": 48}, "dtype": "float64"}

    tuned = cluster.tune(dense(32), trials=8)
    new = cluster.tune(dense(64), trials=1)

    columns = "features->>'width', features->>'rows', features->>'vector_pack', features->>'width0'"
    raced = f"SELECT {columns} FROM trials JOIN finalists ON trial_id = id WHERE job_id = %s"
    leaders = query(cluster, f"{raced} ORDER BY finalists.latency_s LIMIT 2", tuned["id"])
    ((*first, predicted_s),) = query(
        cluster, f"SELECT {columns}, predicted_s FROM trials WHERE job_id = %s", new["id"]
    )
    assert predicted_s is not None
    assert (first[0], *first[2:]) in [(leader[0], *leader[2:]) for leader in leaders]


def test_constants_are_packed_ahead_of_time_and_main_still_takes_them_plain(cluster):
    dense = {"op": "dense", "params": {"m": 48, "n": 70, "k": 96}, "constants": ["W"]}
    (function,) = kernels.parse(**dense)
    request = SearchRequest(function.module_json, kernels.HARDWARE, 8, 0, constants=(1,))
    packing = next(p for p in propose(request) if p.point.features.get("vector_is_constant"))

    job = cluster.tune(dense | {"traces": [packing.trace]}, trials=1)

    assert job["tasks"][0]["source"] == "tuned"
    folder = cluster.export(job["id"])
    (kernel,) = json.loads((folder / "result.json").read_text())["kernels"]
    library = kernels.load(folder / kernel["file"])
    x, w = RNG.random((48, 96), "float32"), RNG.random((70, 96), "float32")
    y = np.zeros((48, 70), "float32")
    np.testing.assert_allclose(kernels.run(library, x, w, y), x @ w.T, rtol=1e-5)
    packed = [tvm.runtime.empty(tensor["shape"], tensor["dtype"]) for tensor in kernel["packed"]]
    library["pack"](tvm.runtime.tensor(w), *packed)
    # The plain weights are no longer read.
    tensors = [tvm.runtime.tensor(array) for array in (x, w * np.nan, y)]
    library["main_packed"](*tensors, *packed)
    np.testing.assert_allclose(tensors[-1].numpy(), x @ w.T, rtol=1e-5)


def test_a_repeated_job_is_answered_from_the_database(cluster):
    first = cluster.tune(matmul(32, 48, 16), trials=5)

    again = cluster.tune(matmul(32, 48, 16, name="other"), trials=4)
    forced = cluster.tune(matmul(32, 48, 16), trials=3, reuse=False)

    assert (again["stop_reason"], again["trials"], again["trials_reused"]) == ("reused", 0, 5)
    assert again["tasks"][0]["best_latency_s"] == first["tasks"][0]["best_latency_s"]
    assert (cluster.export(again["id"]) / "other.so").exists()
    assert (forced["stop_reason"], forced["trials"], forced["trials_reused"]) == ("trials", 3, 5)


def test_cancel_keeps_the_best_so_far(cluster):
    site = cluster.site
    job_id = site.run("submit", "matmul:m=96,n=96,k=96", "--trials", 100000).stdout.strip()
    cluster.wait(job_id, until=lambda job: job["trials"])

    job = site.json("cancel", job_id)

    assert (job["state"], job["stop_reason"]) == ("cancelled", "cancelled")
    assert "matmul.so" in site.json("export", job_id, "--out", "cancelled")["files"]
    assert site.json("status", job_id)["trials"] == job["trials"] == len(cluster.trials(job_id))
    site.run("export", job_id, "--out", "cancelled", status=2)


def test_seconds_ends_the_search(cluster):
    job = cluster.tune(matmul(160, 160, 160), seconds=1)

    assert (job["state"], job["stop_reason"]) == ("succeeded", "seconds")
    assert query(cluster, "SELECT id FROM trials WHERE outcome IS NULL") == []


def test_a_function_with_no_blocks_is_kept_as_submitted(cluster):
    source = kernels.script("A: T.Buffer((8,))", "for i in range(8):\n    A[i] = T.float32(3)")

    job = cluster.tune({"tvmscript": source})

    assert (job["stop_reason"], job["tasks"][0]["source"]) == ("exhausted", "default")
    assert "T.sblock" in warnings_of(job)[0]
    kernel = kernels.load(cluster.export(job["id"]) / "main.so")
    assert kernels.run(kernel, np.zeros(8, "float32")).tolist() == [3] * 8


def test_a_small_job_is_served_beside_a_huge_one_and_shares_its_trials(cluster):
    workload = matmul(32, 64, 56)
    huge = cluster.submit(workload, trials=100_000)
    cluster.wait(huge, until=lambda job: job["trials"])

    small = cluster.tune(workload, trials=4)

    assert (small["state"], small["trials"], small["trials_reused"] > 0) == ("succeeded", 4, True)
    assert cluster.job(huge)["state"] == "running"
    cluster.http.post(f"/v1/jobs/{huge}/cancel")
    traces = [json.dumps(t["trace"]) for job in (huge, small["id"]) for t in cluster.trials(job)]
    assert len(set(traces)) == len(traces)


@pytest.mark.long
def test_ten_shapes_in_turn_then_together_leave_nothing_behind(cluster):
    def footprint():
        processes = cluster.processes()
        folders = cluster.site.temporary, cluster.site.home / "tmp"
        return {
            "processes": len(processes),
            "temporary files": sum(1 for folder in folders for _ in folder.rglob("*")),
            "open files": sum(process.num_fds() for process in processes),
        }

    def is_back_to_where_it_was():
        # Connection pools may hold a few more. One leak for each job or batch would exceed this.
        spare = {"open files": 8}
        return all(size <= before[name] + spare.get(name, 0) for name, size in footprint().items())

    shapes = [matmul(16 + 8 * n, 32, 24 + n) for n in range(10)]
    cluster.tune(*(matmul(16, 16, 17 + n) for n in range(4)), trials=16)
    before = footprint()

    jobs = [cluster.tune(shape, trials=2) for shape in shapes]
    jobs.append(cluster.tune(*shapes, trials=20))

    tasks = [task for job in jobs for task in job["tasks"]]
    assert [(task["trials"], task["outcomes"]["ok"]) for task in tasks] == [(2, 2)] * 20
    wait_for(is_back_to_where_it_was, f"the footprint to return to {before}", 10)
    orphans = (
        "SELECT key FROM blobs WHERE NOT uploaded EXCEPT SELECT binary_blob FROM trials"
        " EXCEPT SELECT reference_blob FROM tasks"
        " EXCEPT SELECT unnest(ARRAY[inputs_blob, module_blob, library_blob]) FROM models"
        " EXCEPT SELECT blob FROM model_files"
    )
    assert query(cluster, orphans) == []


def test_a_reused_job_gets_the_best_of_what_other_jobs_stored(cluster):
    first, other = matmul(40, 41, 42), matmul(8, 9, 10)
    cluster.tune(first, trials=1)
    # A race that other work has spoilt does not change the stored ranking, so run another.
    runs = (cluster.tune(first, other, trials=8, reuse=False) for _ in range(5))
    ranked = "SELECT 1 FROM race_results WHERE trial_id::text = %s AND latency_s IS NOT NULL"
    between = next(job for job in runs if query(cluster, ranked, job["tasks"][0]["best_trial"]))
    again = cluster.tune(first, trials=1)

    (record,) = cluster.get("/v1/records", search="40x42")["items"]
    assert (again["stop_reason"], again["trials"]) == ("reused", 0)
    assert record["id"] == again["tasks"][0]["best_trial"]
    raced = "SELECT trial_id::text FROM finalists JOIN job_tasks ON id = link_id WHERE job_id = %s"
    assert (between["tasks"][0]["best_trial"],) in query(cluster, raced, again["id"])
