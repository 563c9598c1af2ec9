"""An exported library, or a `JSONDatabase`'s winner as stock builds it: ... DEVICE ARRAYS PATH"""

import sys
from typing import Any

import tvm
from tvm.s_tir.meta_schedule.database import JSONDatabase

from benchmarks.gpu import serving


def _winner_of(folder: str) -> Any:
    import tvm.s_tir.tensor_intrin as _  # noqa: F401

    database = JSONDatabase(work_dir=folder, allow_missing=False)
    record = database.get_all_tuning_records()[0]
    schedule = database.query_schedule(record.workload.mod, record.target, "main")
    return tvm.tirx.build(schedule.mod, target=record.target)


def main(kind: str, arrays_file: str, path: str) -> None:
    library = tvm.runtime.load_module(path) if path.endswith(".so") else _winner_of(path)
    device, arrays, entry = tvm.device(kind), serving.read_arrays(arrays_file), library["main"]
    tensors = [tvm.runtime.tensor(array, device) for array in arrays]
    serving.serve(lambda: entry(*tensors), device.sync, tensors[-1].numpy, arrays[-1])


if __name__ == "__main__":
    main(*sys.argv[1:])
