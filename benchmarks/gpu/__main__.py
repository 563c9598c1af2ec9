"""`make bench-gpu`: tunefleet against stock MetaSchedule, cuBLAS and cuDNN, on one GPU."""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

import numpy as np

from benchmarks import cases, interleave, runs
from tunefleet.compiler.targets import describe_cpu
from tunefleet.errors import TunefleetError
from tunefleet.host.gpus import HostGpu
from tunefleet.local import devices

OPERATORS = (
    "matmul:m=4096,n=4096,k=4096",
    "matmul:m=4096,n=4096,k=4096,dtype=float16",
    "conv2d:n=32,h=56,w=56,ci=64,co=64,kh=3,kw=3,padding=1",
    "softmax:m=16384,n=2048",
    "layer_norm:m=16384,n=2048",
    "rms_norm:m=8192,n=4096,dtype=float16",
)
_SHARE_OF_STOCKS_TIME = 1 / 5
_CHECKSUM_TOLERANCE = 1e-3
_HEADER = (
    "| Operator | Stock's wall time | Ours | Our kernel | Speed against stock's "
    "| Against PyTorch's |\n|---|---|---|---|---|---|"
)


def _row(
    operator: str, folder: Path, target: dict[str, object], options: argparse.Namespace
) -> str:
    folder.mkdir(parents=True, exist_ok=True)
    kind, call = "cuda" if target["kind"] == "cuda" else "cpu", cases.call_of(operator)
    case = cases.from_catalog(operator)
    stock = runs.run_stock(case, target, folder / "stock", "stock", options.stock_trials)
    seconds = runs.search_seconds(_SHARE_OF_STOCKS_TIME * stock.wall_s)
    ours = runs.run_ours(case, folder / "ours", "--device", kind, "--seconds", seconds)

    rng, arrays = np.random.default_rng(0), folder / "arrays.npz"
    shapes = [[int(size) for size in parameter.shape] for parameter in case.function.params]
    np.savez(arrays, *(rng.uniform(-1, 1, shape).astype(call.dtype) for shape in shapes))
    in_tvm = [sys.executable, "-m", "benchmarks.gpu.in_tvm", kind, str(arrays)]
    in_pytorch = [options.pytorch, "-m", "benchmarks.gpu.in_pytorch", kind, str(arrays)]
    commands = {
        "pytorch": [*in_pytorch, call.name, json.dumps(call.params)],
        "stock": [*in_tvm, str(stock.folder)],
        "ours": [*in_tvm, str(next(ours.folder.glob("*.so")))],
    }
    samples = interleave.interleave_commands(commands, _CHECKSUM_TOLERANCE)
    (folder / "samples.json").write_text(json.dumps(samples))
    speeds = (interleave.speed(samples["ours"], samples[name]) for name in ("stock", "pytorch"))
    cells = [operator, f"{stock.wall_s:.0f} s", f"{ours.wall_s:.0f} s"]
    cells += [f"{statistics.median(samples['ours']) * 1e6:,.0f} µs", *(f"{s:.2f}×" for s in speeds)]
    return f"| {' | '.join(cells)} |"


def _has_toolkit() -> bool:
    """In a process of its own, where nothing has loaded the runtime of NVIDIA's wheel."""
    loading = [sys.executable, "-c", "import ctypes; ctypes.CDLL('libcudart.so.13')"]
    return (
        bool(shutil.which("nvcc")) and not subprocess.run(loading, capture_output=True).returncode
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("operators", nargs="*", default=OPERATORS)
    parser.add_argument("--device", default="cuda:0", help="or `cpu`, to rehearse")
    parser.add_argument("--stock-trials", type=int, default=runs.STOCK_TRIALS)
    parser.add_argument("--pytorch", default=".venv-torch/bin/python", help="a Python that has it")
    parser.add_argument("--out", type=Path, default=Path("bench-out/gpu"))
    options = parser.parse_args()
    if options.device.startswith("cuda") and not _has_toolkit():
        parser.error(
            "stock TVM's side needs CUDA 13's toolkit: nvcc, and libcudart where ld.so looks"
        )
    try:
        device = devices.only(options.device, None)
    except TunefleetError as error:
        parser.error(str(error))
    if isinstance(device, HostGpu):
        # Stock always takes the first GPU that it sees.
        os.environ["CUDA_VISIBLE_DEVICES"] = device.uuid
    hardware = device.hardware if isinstance(device, HostGpu) else describe_cpu(device)
    print(f"On {hardware.class_name}, with {options.stock_trials} trials for stock:\n\n{_HEADER}")
    for number, operator in enumerate(options.operators):
        folder = options.out.absolute() / str(number)
        print(_row(operator, folder, hardware.target, options), flush=True)


if __name__ == "__main__":
    main()
