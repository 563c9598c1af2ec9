"""Uses a tuned matmul with stock TVM alone: python examples/use_export.py DIR"""

import sys

import numpy as np
import tvm
from tvm.s_tir.meta_schedule.database import JSONDatabase


def main(folder: str) -> None:
    database = JSONDatabase(work_dir=folder, allow_missing=False)
    record = database.get_all_tuning_records()[0]
    schedule = database.query_schedule(record.workload.mod, record.target, "main")
    rebuilt = tvm.tirx.build(schedule.mod, target=record.target)
    shipped = tvm.runtime.load_module(f"{folder}/matmul.so")

    rng = np.random.default_rng(0)
    shapes = [tuple(argument.shape) for argument in record.args_info]
    a, b, _ = arrays = [rng.random(shape, dtype="float32") for shape in shapes]
    for name, kernel in (("rebuilt from the best record", rebuilt), ("matmul.so", shipped)):
        tensors = [tvm.runtime.tensor(array) for array in arrays]
        kernel["main"](*tensors)
        np.testing.assert_allclose(tensors[-1].numpy(), a @ b, rtol=1e-4)
        print(f"{name}: matches NumPy")


if __name__ == "__main__":
    main(sys.argv[1])
