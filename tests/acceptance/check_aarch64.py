"""`make test-aarch64`: a stock RPC server from the aarch64 wheel, under qemu-user.

The emulated processor is a Cortex-A76, which has NEON and its dot products. Nothing here is a time.
"""

import subprocess
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from tests.support import boards, onnx_models
from tests.support.program import Site
from tests.support.waiting import wait_for
from tunefleet.core import catalog
from tunefleet.protocol.operator_strings import read_operator

PYTHON = Path(__file__).parents[2] / ".venv/aarch64/bin/emulated"
TRIALS = 8
SIZES = {
    "matmul": "m=37,n=48,k=66",
    "dense": "m=12,n=80,k=64,bias=true,relu=true",
    "batch_matmul": "b=3,m=20,n=32,k=40,transpose_b=true",
    "conv2d": "h=9,w=9,ci=16,co=32,kh=3,kw=3,padding=1",
    "depthwise_conv2d": "h=11,w=11,c=24,kh=3,kw=3,stride=2,padding=1",
    "softmax": "m=9,n=77",
    "layer_norm": "m=9,n=96",
    "rms_norm": "m=7,n=130",
    "embedding": "n=11,vocab=50,dim=36",
}
DOTTED = ("matmul", "dense", "batch_matmul", "conv2d")
CASES = [
    (name, dtype)
    for name, operator in catalog.OPERATORS.items()
    for dtype in ("float32", "float16", "int8", "uint8")
    if dtype in operator.dtypes
]


@pytest.fixture(scope="module")
def emulated(tmp_path_factory):
    site = Site(tmp_path_factory.mktemp("aarch64"))
    with ExitStack() as stack:
        cluster = stack.enter_context(site.up("--devices", "none"))
        stack.enter_context(mock.patch.dict("os.environ", QEMU_CPU="cortex-a76"))
        server = boards.Stock(site.folder, "rpc_server", python=PYTHON)
        stack.enter_context(boards.running(server))
        cluster.command = "worker", "measure", "--device", f"rpc://127.0.0.1:{server.port}"
        worker = stack.enter_context(site.start(*cluster.command))
        wait_for(lambda: worker.poll() or cluster.get("/v1/devices")["items"], "the board")
        assert worker.poll() is None, worker.log.read_text()
        yield cluster


def instructions_in(library):
    dump = ["aarch64-linux-gnu-objdump", "--disassemble", library]
    return subprocess.check_output(dump, text=True)


def test_its_times_cannot_pass_for_a_real_boards(emulated):
    (device,) = emulated.get("/v1/devices")["items"]
    refusal = emulated.site.run(*emulated.command, "--class", "pi-5", status=2).stderr

    assert device["device_class"].startswith("cpu-emulated-board-aarch64")
    assert "+dotprod" in device["target"]["mattr"]
    assert "the device is emulated" in refusal


def test_a_target_with_instructions_that_it_lacks_is_refused(emulated):
    wrong = "--target", '{"mcpu": "neoverse-v1"}'

    assert "sve" in emulated.site.run(*emulated.command, *wrong, status=2).stderr


@pytest.mark.parametrize(("name", "dtype"), CASES)
def test_every_trial_of_an_operator_is_right(emulated, name, dtype):
    job = emulated.tune(read_operator(f"{name}:{SIZES[name]},dtype={dtype}"), trials=TRIALS)

    trials = emulated.trials(job["id"])
    assert job["state"] == "succeeded", job["error"]
    assert trials and [trial["error"] for trial in trials] == [None] * len(trials)
    assert any("emulated" in warning for warning in job["warnings"])
    if name in DOTTED and "int8" in dtype:
        assert any("int8_dot" in str(trial["trace"]) for trial in trials)


@pytest.mark.parametrize("precision", ["model", "int8"])
@pytest.mark.parametrize("rows", ["12", "3..40"])
def test_a_model_passes_its_check_against_onnxruntime(emulated, tmp_path, precision, rows):
    folder, rng = tmp_path, np.random.default_rng(0)
    source = onnx_models.model(
        "(float[1,32,rows,12] x) => (float[1,64,rows,12] y)",
        "a = Conv <pads = [1,1,1,1]> (x, w0, b0) r = Relu (a) y = Conv (r, w1)",
        w0=(48, 32, 3, 3),
        b0=(48,),
        w1=(64, 48, 1, 1),
    )
    (folder / "model.onnx").write_bytes(source.SerializeToString())
    np.savez(folder / "inputs.npz", x=rng.random((1, 32, 12, 12), "f"))
    options = "--inputs", folder / "inputs.npz", "--precision", precision, "--out", folder / "out"

    job = emulated.site.json(
        "tune", folder / "model.onnx", "--dim", f"rows={rows}", "--trials", 16, *options
    )

    assert job["state"] == "succeeded"
    assert {n for task in job["tasks"] for n, count in task["outcomes"].items() if count} == {"ok"}
    assert not [warning for warning in job["warnings"] if "does without" in warning]
    wanted = "fmla\tv" if precision == "model" else "sdot\tv"
    assert wanted in instructions_in(folder / "out/model_session.so")
