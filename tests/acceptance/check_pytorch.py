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


_DIRECTLY = """
import numpy as np, torch, tunefleet

net = torch.nn.TransformerEncoderLayer(32, 2, 48, batch_first=True).eval()
x, tokens = torch.rand(1, 9, 32), torch.export.Dim("tokens", max=40)
program = torch.export.export(net, (x,), dynamic_shapes=({1: tokens},))
with tunefleet.Client() as client:
    fixed = client.tune(net, example_inputs=x, trials=2).session()
    ranged = client.tune(program, trials=2).session()
for session, count in ((fixed, 9), (ranged, 1), (ranged, 23), (ranged, 40)):
    x = torch.rand(1, count, 32)
    (result,) = session.run(None, {"src": x.numpy()})
    np.testing.assert_allclose(result, net(x).detach().numpy(), atol=1e-4)
"""


def test_the_client_takes_a_module_and_an_exported_program(site):
    (torch_packages,) = TORCH_PYTHON.parents[1].glob("lib/python3*/site-packages")

    site.python("-c", f"import sys; sys.path.append({str(torch_packages)!r})\n{_DIRECTLY}")
