"""Offline rounds, rehearsed on the CPU: pack, measure elsewhere, import, and pack again."""

import json
import signal
import subprocess

import numpy as np
import pytest
import tvm

from tests.support import emulated_gpu
from tests.support.packs import command_for, run_pack
from tests.support.program import Site
from tunefleet.search.rounds import read_results

pytestmark = pytest.mark.long

_OPERATOR = "matmul:m=48,n=64,k=32"
_CANDIDATES = 6


@pytest.fixture(scope="module")
def up(tmp_path_factory):
    site = Site(tmp_path_factory.mktemp("rounds"))
    with site.up() as cluster:
        yield site, cluster


@pytest.fixture(scope="module")
def first(up):
    """A job, its first pack, and that pack's results."""
    site, _ = up
    job = site.json("tune", _OPERATOR, "--trials", 2, "--out", "tuned")
    return job, *measured(site, job["id"], "first")


def measured(site, job_id, name):
    pack, results = site.folder / f"{name}.sh", site.folder / f"{name}.json"
    site.run("pack", job_id, pack, "--candidates", _CANDIDATES)
    status, lines = run_pack(pack, "--device", "cpu", "--out", results, "--python", "absent")
    assert status == 0, lines
    assert f"matmul: {_CANDIDATES} of {_CANDIDATES} tried, 0 failed; best " in lines[-2]
    assert lines[0].startswith("PyTorch was not timed")
    return pack, results


def trials_of(cluster, job):
    return cluster.get(f"/v1/jobs/{job['id']}/trials")["items"]


def test_each_round_learns_from_the_last_and_its_winner_is_exported(up, first):
    (site, cluster), (job, pack, results) = up, first

    imported = site.json("import", results)
    again = site.json("import", results)
    second = site.json("import", measured(site, imported["id"], "second")[1])
    site.run("export", second["id"], "--out", "offline")

    assert pack.stat().st_size < 64 << 20
    assert (imported["state"], imported["trials"], again["id"]) == ("succeeded", 6, imported["id"])
    assert (imported["trials_reused"], second["trials_reused"]) == (2, 8)
    trials = [trial for each in (job, imported, second) for trial in trials_of(cluster, each)]
    assert len({json.dumps(trial["trace"]) for trial in trials}) == 14
    assert all(trial["outcome"] == "ok" and trial["latency_s"] > 0 for trial in trials)
    predictions = [
        [entrant["predicted_s"] for entrant in json.loads(path.read_text())["tasks"][0]["entrants"]]
        for path in (results, results.with_name("second.json"))
    ]
    assert [sum(map(bool, each)) for each in predictions] == [0, _CANDIDATES]
    a, b = (np.random.default_rng(0).random(shape, "f4") for shape in ((48, 32), (32, 64)))
    tensors = [*map(tvm.runtime.tensor, (a, b, np.empty((48, 64), "f4")))]
    tvm.runtime.load_module(str(site.folder / "offline" / "matmul.so"))["main"](*tensors)
    np.testing.assert_allclose(tensors[2].numpy(), a @ b, rtol=1e-5)


def test_a_pack_that_is_stopped_keeps_what_it_has(up, first):
    (site, _), (_, pack, _) = up, first
    late, stopped = site.folder / "late.json", site.folder / "stopped.json"

    status, lines = run_pack(pack, "--seconds", 0.1, "--out", late)
    with subprocess.Popen(**command_for(pack, "--out", stopped), stdout=subprocess.PIPE) as process:
        next(line for line in process.stdout if line.startswith(b"Measuring"))
        process.send_signal(signal.SIGTERM)
        process.communicate()

    assert status == 1
    assert "time ran out" in lines[-2]
    assert "time ran out" in site.run("import", late, status=1).stderr
    assert json.loads(stopped.read_text())["tasks"][0]["subject"]["name"] == "matmul"


def test_bad_input_is_refused_with_its_cause(up, first):
    (site, _), (job, pack, results) = up, first

    def refusal(change):
        change(document := json.loads(results.read_text()))
        (site.folder / "changed.json").write_text(json.dumps(document, indent=2))
        return site.run("import", "changed.json", status=2).stderr

    def result(document):
        return document["tasks"][0]["entrants"][1]["measured"]

    (site.folder / "cut.json").write_bytes(results.read_bytes()[:5000])
    assert "is damaged" in site.run("import", "cut.json", status=2).stderr
    assert "lacks its error" in refusal(lambda each: result(each).update(relative_error=None))
    assert "not above 0" in refusal(lambda each: result(each).update(samples_s=[-1]))
    assert "its checksum" in refusal(lambda each: result(each).update(samples_s=[1e-9]))
    (foreign := read_results(results.read_bytes(), "")).tasks[0].subject.structural_hash = "other"
    (site.folder / "foreign.json").write_text(foreign.sealed().model_dump_json())
    assert "the cluster that packed them" in site.run("import", "foreign.json", status=2).stderr
    assert "exists" in run_pack(pack, "--out", results)[1][-1]
    assert "exists" in site.run("pack", job["id"], pack, status=2).stderr
    assert "too old" in site.run("pack", job["id"], "old.sh", "--arch", "sm_60", status=2).stderr
    assert "no job" in site.run("pack", "nothing", "none.sh", status=2).stderr


def test_a_pack_for_a_gpu_needs_none_to_build_and_runs_only_on_its_own(up, first, tmp_path):
    (site, _), (job, _, _) = up, first
    pack, out = site.folder / "gpu.sh", ["--out", tmp_path / "results.json"]
    site.run("pack", job["id"], pack, "--arch", "sm_90", "--candidates", 2)
    other = emulated_gpu.EmulatedGpus(tmp_path, [emulated_gpu.A100])

    on_cpu = run_pack(pack, "--device", "cpu", *out)
    on_another = run_pack(pack, *out, **other.environment)

    assert (on_cpu[0], on_another[0]) == (2, 2)
    assert "this pack is for sm_90a" in on_cpu[1][-1]
    assert on_another[1][-1].endswith("pack again with --arch sm_80")
