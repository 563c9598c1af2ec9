"""Tuning on this host for older CPUs."""

import platform

import numpy as np
import pytest
import tvm

import tunefleet
from tests.support import instructions, kernels, onnx_models, shipping
from tests.support.program import matmul

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="these sets are x86's")


@pytest.mark.long
def test_the_embedded_cluster_exports_nothing_beyond_the_isa(site):
    source = onnx_models.model(
        "(float[16,32] x) => (float[16,64] y)",
        "p = MatMul (x, w) e = Erf (p) y = Softmax (e)",
        w=(32, 64),
    )
    (site.folder / "model.onnx").write_bytes(source.SerializeToString())
    (site.folder / "job.yaml").write_text(
        "isa: x86-64-v3\nworkloads: [model.onnx, 'matmul:m=16,n=64,k=64,dtype=uint8']"
    )

    job = site.json("tune", "job.yaml", "--trials", 12, "--out", "out")

    assert {task["target"]["mcpu"] for task in job["tasks"]} == {"x86-64-v3"}
    assert all(task["device_class"].endswith("c@x86-64-v3") for task in job["tasks"])
    libraries = {path.name: path for path in (site.folder / "out").glob("*.so")}
    assert libraries.keys() >= {"model.so", "model_session.so", "matmul.so"}
    for library in libraries.values():
        assert instructions.beyond("x86-64-v3", library) == [], library
    assert instructions.beyond("x86-64-v2", libraries["model_session.so"])
    x = np.random.default_rng(0).random((16, 32), "f")
    onnx_models.assert_matches_onnxruntime(site.folder / "out", source, {"x": x})
    older = ["qemu-x86_64", "-cpu", "Haswell", shipping.compile_example(site.folder, "gcc")]
    ran = shipping.run_example(older, site.folder / "out", {"x": x}, site.folder)
    shipping.assert_printed(ran, source, {"x": x})


def test_a_running_worker_serves_an_isa_as_a_class_of_its_own(cluster):
    def run(*arguments, **options):
        given = {"TUNEFLEET_SERVER": cluster.url, "TUNEFLEET_TOKEN": cluster.token}
        return cluster.site.run(*arguments, **given, **options)

    text, workload = "matmul:m=24,n=96,k=44", matmul(24, 96, 44)
    old = cluster.wait(run("submit", text, "--isa", "x86-64-v2", "--trials", 4).stdout.strip())
    own = cluster.tune(workload, trials=4)
    with cluster.client() as client:
        again = client.tune(text, isa="x86-64-v2", trials=4, progress=False).status()
        module = kernels.module_of(kernels.parse_operator(text))
        database = tunefleet.Database(client)
        served = [
            str(database.query_tuning_record(module, target, "main").target.attrs["mcpu"])
            for target in map(tvm.target.Target, ["llvm", {"kind": "llvm", "mcpu": "x86-64-v2"}])
        ]

    (restricted,), (native,) = old["tasks"], own["tasks"]
    assert restricted["device_class"] == f"{native['device_class']}@x86-64-v2"
    assert (old["trials"], own["trials"], own["trials_reused"]) == (4, 4, 0)
    assert (again.stop_reason, again.tasks[0].id) == ("reused", restricted["id"])
    assert served == [native["target"]["mcpu"], "x86-64-v2"]
    folder = cluster.export(old["id"])
    assert instructions.beyond("x86-64-v2", folder / "matmul.so") == []
    assert instructions.beyond("x86-64-v2", cluster.export(own["id"]) / "matmul.so")
    with cluster.client() as client:
        imported = client.import_database(folder).wait(progress=False).status()
    assert imported.tasks[0].id == restricted["id"]
    assert "cannot run armv8-a" in run("submit", text, "--isa", "armv8-a", status=2).stderr
