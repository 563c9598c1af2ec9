"""Fills a cluster as its users would, and checks later that all of it is still there."""

import hashlib
import json
import sys
from contextlib import closing

import numpy as np
from sqlalchemy import column, inspect, select, table

from tests.support import kernels, onnx_models
from tests.support.program import Cluster, matmul, still_running
from tests.support.waiting import wait_for
from tunefleet.formats.stock_files import RECORDS, WORKLOADS
from tunefleet_db import schema
from tunefleet_db.engine import Database

OPERATOR = "matmul:m=24,n=32,k=16"
MODEL = onnx_models.model(
    "(float[2,12] x) => (float[2,6] y)", "h = MatMul (x, w) y = Softmax (h)", w=(12, 6)
)
RUNNING_TRIALS = 24

# Given with -c, so that the pickle names no folder. It names the classes that plugins use.
PICKLING = """
import tunefleet
from tvm import te
from tunefleet.kernel import Argument

def doubled(size: int, dtype: str):
    x = te.placeholder((size,), dtype, "X")
    return [x, te.compute((size,), lambda i: x[i] * 2, "Y")]

def added(size: int, dtype: str):
    x = te.placeholder((size,), dtype, "X")
    return [x, te.compute((size,), lambda i: x[i] + x[i], "Y")]

def inputs(rng, arguments):
    assert isinstance(arguments[0], Argument)
    return [rng.random(arguments[0].shape)]

plugin = tunefleet.Plugin(
    operators=[tunefleet.Operator("twice", {"doubled": doubled, "added": added})],
    datatypes=[tunefleet.Datatype("unused", 16)],
    inputs={"twice": inputs},
)
with tunefleet.Client() as client:
    print(client.tune("twice:size=256", plugins=[plugin], trials=2, progress=False).id)
"""


def fill(site, examples):
    """Ends by killing the cluster in the middle of a job. Returns what its users saw."""
    (site.folder / "model.onnx").write_bytes(MODEL.SerializeToString())
    cmpl = examples / "cmpl"
    with site.up("--devices", "cpu") as cluster:
        token = site.run("token", "create", "nightly", "--scope", "code").stdout.strip()

        def tune(*arguments):
            return site.json("tune", *arguments, "--trials", 2, TUNEFLEET_TOKEN=token)["id"]

        ended = {
            "operator": tune(OPERATOR),
            "plugin file": tune(cmpl / "matmul.py", "--plugin", cmpl / "plugin.py"),
            "pickled plugin": site.python("-c", PICKLING).strip(),
            "model": tune("model.onnx"),
        }
        seen = {
            "token": token,
            "python": list(sys.version_info[:2]),
            "jobs": {name: cluster.job(job_id) for name, job_id in ended.items()},
            "exports": {name: _describe(cluster.export(job_id)) for name, job_id in ended.items()},
            "records": cluster.get("/v1/records", best=100)["items"],
        }
        running = cluster.submit(matmul(16, 32, 24), trials=RUNNING_TRIALS, batch_size=2)
        cluster.wait(running, until=lambda job: job["trials"])
        seen["running"] = {"id": running, "trials": cluster.trials(running)}
        processes = cluster.processes()
        cluster.process.kill()
    wait_for(lambda: not still_running(processes), "the services to die with their supervisor")
    assert {job["state"] for job in seen["jobs"].values()} == {"succeeded"}
    return seen


def rows_in(url):
    """By table, in the database's own values, whatever today's code declares."""
    with closing(Database(url, pooled=False)) as database, database.engine.connect() as connection:
        tables = inspect(connection).get_multi_columns()
        return {
            name: [
                row._asdict()
                for row in connection.execute(
                    select(table(name, *(column(each["name"]) for each in columns)))
                )
            ]
            for (_, name), columns in tables.items()
            if name != "alembic_version"
        }


def assert_migrates_whole(site, url):
    before = rows_in(url)
    site.run("migrate")
    after = rows_in(url)

    assert {job["state"] for job in before["jobs"]} == {"succeeded", "running"}
    # The older release's workers may write no more.
    before["cluster"][0]["tvm_version"] += f" with schema {schema.known_revisions()[-1]}"
    for batch in (batch for batch in before["batches"] if batch["state"] == "claimed"):
        batch.update(state="waiting", worker_id=None, lease_expires_at=None)
    for name, rows in before.items():
        assert len(after[name]) >= len(rows), name
        assert all(any(holds(new, old) for new in after[name]) for old in rows), name


def assert_still_served(cluster, seen):
    """Asks with the stored token. Returns the exports' folders."""
    holder, folders = Cluster(cluster.url, seen["token"], cluster.site), {}
    records = holder.get("/v1/records", best=100)["items"]
    assert all(any(holds(new, old) for new in records) for old in seen["records"])
    for name, job in seen["jobs"].items():
        assert holds(holder.job(job["id"]), job), name
        # A pickle is only for the Python that wrote it.
        if name != "pickled plugin" or seen["python"] == list(sys.version_info[:2]):
            folders[name] = holder.export(job["id"])
            assert holds(_describe(folders[name]), seen["exports"][name]), name
    trials = holder.trials(seen["running"]["id"])
    assert all(any(holds(new, old) for new in trials) for old in seen["running"]["trials"])
    return folders


def assert_exports_compute(folders):
    """Only on the kind of CPU that they were tuned for."""
    rng = np.random.default_rng(0)
    a, b = rng.random((24, 16), "float32"), rng.random((16, 32), "float32")
    product = kernels.run(kernels.load(folders["operator"] / "matmul.so"), a, b, a @ b * 0)
    np.testing.assert_allclose(product, a @ b, rtol=1e-5)
    inputs = {"x": rng.random((2, 12), "float32")}
    onnx_models.assert_matches_onnxruntime(folders["model"], MODEL, inputs)


def holds(new, old):
    """Equal, but for fields that have been added to an object."""
    if isinstance(old, dict) and isinstance(new, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    if isinstance(old, list) and isinstance(new, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


def _describe(export):
    """The libraries are the very ones that were verified. A report says when it was written."""
    files = {
        path.name: hashlib.sha256(path.read_bytes()).hexdigest() if path.suffix == ".so" else True
        for path in export.iterdir()
    }
    lines = {name: len((export / name).read_text().splitlines()) for name in (WORKLOADS, RECORDS)}
    return files | lines | {"result.json": json.loads((export / "result.json").read_text())}
