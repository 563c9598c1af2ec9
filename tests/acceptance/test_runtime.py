"""A tuned model, moved to a place that has nothing but the small runtime."""

import importlib.metadata
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import numpy as np

from tests.support import onnx_models, shipping
from tests.support.program import EXAMPLES

SERVICE = """
import importlib.util, os, sys, threading
import numpy as np
from tunefleet_runtime import Session

assert not any(map(importlib.util.find_spec, ["tunefleet", "tvm", "tvm_ffi"]))
session, inputs = Session("shipped", threads=2), dict(np.load("inputs.npz"))

def serve(name):
    answers = [session.run(["pooled"], inputs)[0] for _ in range(300)]
    np.save(name, answers)

threads = [threading.Thread(target=serve, args=[name]) for name in ("first", "second")]
for thread in threads:
    thread.start()
if not os.fork():
    serve("child")
    del session
    os._exit(0)
for thread in threads:
    thread.join()
sys.exit(os.wait()[1])
"""


def install_runtime(folder):
    """With this environment's NumPy, so that nothing is downloaded."""
    venv.create(folder)
    packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--target", packages, EXAMPLES.parent / "runtime"], check=True)
    (installed,) = importlib.metadata.distributions(path=[str(packages)])
    always = [name for name in installed.requires if "extra ==" not in name]
    assert [name.partition(">")[0] for name in always] == ["numpy"]
    assert sum(file.stat().st_size for file in packages.rglob("*")) < 15e6
    for part in Path(np.__file__).parents[1].glob("numpy*"):
        (packages / part.name).symlink_to(part)
    return folder / "bin" / "python"


def test_an_export_runs_alone_from_two_threads_after_a_fork_and_from_c(cluster, tmp_path):
    source, inputs = shipping.text_model(), shipping.text_inputs()
    job = cluster.client().tune(source, trials=2)
    export, shipped = cluster.export(job.id), tmp_path / "shipped"
    shipped.mkdir()
    for name in ("model_session.so", "model_weights.bin"):
        shutil.move(export / name, shipped)
    np.savez(tmp_path / "inputs.npz", **inputs)
    python = [install_runtime(tmp_path / "environment"), "-I"]

    subprocess.run([*python, "-c", SERVICE], cwd=tmp_path, check=True, timeout=120)

    (expected,) = onnx_models.unoptimised(source).run(["pooled"], inputs)
    for name in ("first", "second", "child"):
        np.testing.assert_allclose(np.load(tmp_path / f"{name}.npy"), [expected] * 300, atol=1e-5)
    np.testing.assert_allclose(job.session().run(["pooled"], inputs)[0], expected, atol=1e-5)
    example = [*python, EXAMPLES / "run_model.py", "shipped", "inputs.npz"]
    assert "(1, 96)" in subprocess.check_output(example, cwd=tmp_path, text=True)
    program = shipping.compile_example(tmp_path, "gcc")
    shipping.assert_printed(
        shipping.run_example([program], shipped, inputs, tmp_path), source, inputs
    )
