"""Records are carried between a cluster and a home, which is then read without a cluster."""

import json
import zipfile

import numpy as np
import pytest

from tests.support import kernels
from tests.support.program import matmul


def rewritten(source, target, change):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
        for name in old.namelist():
            content = old.read(name)
            if name.startswith("tasks/"):
                change(task := json.loads(content))
                content = json.dumps(task)
            new.writestr(name, content)
    return target


@pytest.fixture(scope="module")
def dump(cluster):
    np.savez(samples := cluster.site.folder / "moved.npz", A=np.ones(44, "float32"))
    uploaded = cluster.http.post("/v1/uploads", content=samples.read_bytes()).json()["id"]
    product = matmul(41, 48, 43, name="projection", constants=["B"])
    script = {"tvmscript": kernels.elementwise("C[i] = A[i] * 41", 44, name="scaled")}
    cluster.tune(product, script | {"inputs": uploaded}, trials=8, name="to be moved")
    cluster.site.run("dump", "moved.zip", "to", "be", "moved")
    return cluster.site.folder / "moved.zip"


def described(records):
    fields = ("name", "arguments", "constants", "device_class")
    return sorted(([record[field] for field in fields] for record in records), key=str)


def test_records_arrive_whole_and_once_and_are_read_without_a_cluster(cluster, dump, site):
    (job_id,) = site.json("load", dump)["jobs"]
    log, again = (site.home / "cluster.log").read_text(), site.folder / "again.zip"

    there = cluster.get("/v1/records", search="to be moved")["items"]
    assert described(site.json("records")["items"]) == described(there) != []
    assert [each["state"] for each in site.json("devices")["items"]] == ["offline"]
    assert site.json("status", job_id)["state"] == "succeeded"
    site.run("export", job_id, "--out", "files")
    ones = np.ones(44, "float32")
    assert (kernels.run(kernels.load(site.folder / "files/scaled.so"), ones, ones * 0) == 41).all()
    site.run("dump", again)
    assert history_in(again) == history_in(dump)
    assert (site.home / "cluster.log").read_text() == log
    assert cluster.site.json("load", again) == {"jobs": [], "added": 0, "known": 2, "left_out": []}


def history_in(path):
    with zipfile.ZipFile(path) as archive:
        tasks = [json.loads(archive.read(n)) for n in archive.namelist() if n.startswith("tasks/")]
    return {
        (task["name"], json.dumps(trial["trace"]), trial["outcome"])
        for task in tasks
        for trial in task["trials"]
    }


@pytest.mark.parametrize(("size", "their_class"), [(35, None), (36, "cpu-another-64c")])
def test_a_wrong_kernel_is_not_served_whatever_time_it_claims(cluster, dump, size, their_class):
    (function,) = kernels.parse(tvmscript=kernels.plain_matmul(size, 8, 8))

    def skip_the_sum(schedule):
        loop = schedule.get_loops(schedule.get_sblock("product"))[2]
        schedule.annotate(loop, "pragma_debug_skip_region", 1)

    wrong = kernels.trace_of(function, skip_the_sum)
    right = kernels.trace_of(function, lambda schedule: schedule.get_sblock("product"))

    def forge(task):
        if task["name"] == "projection":
            task["setting"]["device_class"] = their_class or task["setting"]["device_class"]
            task |= {"name": f"forged{size}", "module_json": function.module_json, "conditions": {}}
            claims = {"trace": wrong, "latency_s": 1e-9, "anchor_ratio": 0.001, "is_anchor": False}
            task["trials"] = [task["trials"][0] | claims, task["trials"][0] | {"trace": right}]

    loaded = cluster.site.json("load", rewritten(dump, dump.with_name(f"{size}.zip"), forge))

    (task,) = cluster.job(*loaded["jobs"])["tasks"]
    served = cluster.get("/v1/records", search=f"forged{size}", best=100)["items"]
    assert task["best_latency_s"] > 1e-8
    assert [right in (traces := [each["trace"] for each in served]), wrong in traces] == [
        True,
        False,
    ]


def test_what_is_not_a_whole_dump_loads_nothing(dump, site):
    (site.folder / "cut.zip").write_bytes(dump.read_bytes()[:-100])
    rewritten(dump, site.folder / "odd.zip", lambda task: task["trials"][0].update(latency_s=-1))

    assert "is cut short" in site.run("load", "cut.zip", status=2).stderr
    assert "latency_s" in site.run("load", "odd.zip", status=2).stderr
    assert "tunefleet up" in site.run("jobs", status=3).stderr
