"""`make test-pytorch`: the example, with torch in an environment of its own."""

import subprocess

import numpy as np
import tvm

from tests.support import kernels
from tests.support.program import EXAMPLES

TORCH_PYTHON = EXAMPLES.with_name(".venv-torch") / "bin" / "python"


def test_the_tuned_export_gives_pytorchs_result(site):
    subprocess.run([TORCH_PYTHON, EXAMPLES / "from_pytorch.py"], cwd=site.folder, check=True)

    job = site.json("tune", "net.onnx", "--inputs", "net.npz", "--trials", 24, "--out", "tuned")

    assert (job["state"], job["trials"]) == ("succeeded", 24)
    machine = tvm.relax.VirtualMachine(kernels.load(site.folder / "tuned" / "model.so"), tvm.cpu())
    with np.load(site.folder / "net.npz") as sample:
        result = machine["main"](tvm.runtime.tensor(sample["image"])).numpy()
    np.testing.assert_allclose(result, np.load(site.folder / "expected.npy"), atol=1e-5)
