"""Runs a tuned model with stock TVM alone: python examples/use_model.py DIR"""

import json
import sys
from pathlib import Path

import numpy as np
import tvm
from tvm import relax


def main(folder: Path) -> None:
    machine = relax.VirtualMachine(tvm.runtime.load_module(str(folder / "model.so")), tvm.cpu())
    inputs = json.loads((folder / "result.json").read_text())["model"]["inputs"]
    tensors = [tvm.runtime.tensor(np.ones(each["shape"], each["dtype"])) for each in inputs]
    result = machine["main"](*tensors)
    for output in [result] if isinstance(result, tvm.runtime.Tensor) else result:
        print(f"an output of shape {output.numpy().shape}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
