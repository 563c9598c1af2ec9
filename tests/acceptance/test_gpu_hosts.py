"""Finding, owning and tuning on a host's GPUs. Only the tests marked `gpu` time anything."""

import subprocess
import sys

import pytest

from tests.support import emulated_gpu, gpus
from tests.support.emulated_gpu import EmulatedGpus
from tests.support.program import Site

H100, A100 = gpus.H100.class_name, gpus.A100.class_name


@pytest.fixture
def host(tmp_path):
    """Two GPUs of one model, and one of another. No job is sent to them."""
    site = Site(tmp_path, lock_dir=tmp_path, cuda_compiler="auto")
    models = [emulated_gpu.H100, emulated_gpu.A100, emulated_gpu.H100]
    site.environment |= EmulatedGpus(tmp_path, models).environment
    return site


def test_up_starts_a_worker_for_each_gpu_and_a_second_is_refused(host):
    with host.up() as cluster:
        devices = [d for d in cluster.get("/v1/devices")["items"] if d["name"].startswith("cuda")]
        second = host.run("worker", "measure", "--device", "cuda:1", status=2).stderr

    assert {d["name"]: (d["device_class"], d["multiprocessors"]) for d in devices} == {
        f"cuda:{emulated_gpu.uuid_of(0)}": (H100, 132),
        f"cuda:{emulated_gpu.uuid_of(1)}": (A100, 108),
        f"cuda:{emulated_gpu.uuid_of(2)}": (H100, 132),
    }
    assert f"cuda:1 ({emulated_gpu.uuid_of(1)}) already has a measure worker" in second


def test_an_unclear_or_missing_gpu_is_refused_with_the_choices(host):
    def refusal(*arguments):
        return host.run(*arguments, status=2).stderr

    assert f"{A100}, {H100}" in refusal("tune", "softmax:m=8,n=8", "--device", "cuda")
    assert "cuda:1 (a100-sxm4-40gb)" in refusal("worker", "measure", "--device", "cuda")
    assert "no device 'cuda:3'" in refusal("worker", "measure", "--device", "cuda:3")


def test_an_old_driver_is_named(site):
    site.environment |= EmulatedGpus(site.folder, driver_version=12080).environment

    refused = site.run("tune", "softmax:m=8,n=8", "--device", "cuda", status=2).stderr

    assert "driver is for CUDA 12, and TVM needs 13" in refused


_IN_STOCK_TVM = """
import sys, numpy as np, tvm
a, b = (np.random.uniform(-1, 1, (512, 512)).astype(sys.argv[2]) for _ in range(2))
tensors = [tvm.runtime.tensor(x, tvm.cuda()) for x in (a, b, np.empty_like(a))]
tvm.runtime.load_module(sys.argv[1])["main"](*tensors)
np.testing.assert_allclose(tensors[2].numpy(), a.astype("f8") @ b.astype("f8"), atol=0.05)
"""


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_kernel_is_tuned_on_a_gpu_and_loads_in_stock_tvm(real_gpu, tmp_path, dtype):
    site, device = Site(tmp_path, cuda_compiler="auto"), f"cuda:{real_gpu.index}"
    operator = f"matmul:m=512,n=512,k=512,dtype={dtype}"

    job = site.json("tune", operator, "--device", device, "--trials", 32, "--out", "out")

    (task,) = job["tasks"]
    assert task["device_class"] == real_gpu.hardware.class_name
    assert task["outcomes"]["ok"] > 16
    assert task["outcomes"]["wrong_result"] == task["outcomes"]["run_error"] == 0
    library = tmp_path / "out" / task["file"]
    subprocess.run([sys.executable, "-c", _IN_STOCK_TVM, library, dtype], check=True)
