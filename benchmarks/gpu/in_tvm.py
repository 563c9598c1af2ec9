"""The winner of a `JSONDatabase`, as stock TVM builds it: ... DEVICE ARRAYS DATABASE"""

import sys

import tvm
from tvm.s_tir.meta_schedule.database import JSONDatabase

from benchmarks.gpu import serving


def main(kind: str, arrays_file: str, folder: str) -> None:
    import tvm.s_tir.tensor_intrin as _  # noqa: F401

    database = JSONDatabase(work_dir=folder, allow_missing=False)
    record = database.get_all_tuning_records()[0]
    schedule = database.query_schedule(record.workload.mod, record.target, "main")
    library = tvm.tirx.build(schedule.mod, target=record.target)
    device, arrays, entry = tvm.device(kind), serving.read_arrays(arrays_file), library["main"]
    tensors = [tvm.runtime.tensor(array, device) for array in arrays]
    serving.serve(lambda: entry(*tensors), device.sync, tensors[-1].numpy, arrays[-1])


if __name__ == "__main__":
    main(*sys.argv[1:])
