"""Uses a tuned matmul with stock TVM alone: python examples/use_export.py DIR"""

import json
import sys
from pathlib import Path

import numpy as np
import tvm
from tvm.s_tir.meta_schedule.database import JSONDatabase


def main(folder: str) -> None:
    database = JSONDatabase(work_dir=folder, allow_missing=False)
    kernels = json.loads(Path(folder, "result.json").read_text())["kernels"]
    (matmul,) = (kernel for kernel in kernels if kernel["name"] == "matmul")
    shapes = [argument["shape"] for argument in matmul["arguments"]]
    records = database.get_all_tuning_records()
    record = next(r for r in records if [list(a.shape) for a in r.args_info] == shapes)
    schedule = database.query_schedule(record.workload.mod, record.target, "main")
    rebuilt = tvm.tirx.build(schedule.mod, target=record.target)
    shipped = tvm.runtime.load_module(f"{folder}/matmul.so")

    rng = np.random.default_rng(0)
    a, b, _ = arrays = [rng.random(shape, dtype="float32") for shape in shapes]
    for name, kernel in (("rebuilt from the best record", rebuilt), ("matmul.so", shipped)):
        tensors = [tvm.runtime.tensor(array) for array in arrays]
        kernel["main"](*tensors)
        np.testing.assert_allclose(tensors[-1].numpy(), a @ b, rtol=1e-4)
        print(f"{name}: matches NumPy")


if __name__ == "__main__":
    main(sys.argv[1])
