"""One kernel in a process of its own, timed on request: python -m benchmarks.contender ...

It prints `ready` once its result is checked, then a time in seconds for each line that it reads.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tvm
from tvm.s_tir.meta_schedule.database import JSONDatabase

from benchmarks import suite, vendors
from benchmarks.cases import Case
from tunefleet.compiler import traces
from tunefleet.compiler.packing import split_off_packing
from tunefleet.core.libraries import PACK_ENTRY, PACKED_ENTRY

_WARM_UP_S = 0.01
_SAMPLE_S = 0.02


def from_export(case: Case, folder: str, arrays: list[Any]) -> vendors.Kernel:
    (kernel,) = json.loads(Path(folder, "result.json").read_text())["kernels"]
    packed = [(tensor["shape"], tensor["dtype"]) for tensor in kernel["packed"]]
    library = tvm.runtime.load_module(str(Path(folder, kernel["file"])))
    return _bound(case, library, packed, arrays)


def from_database(case: Case, folder: str, arrays: list[Any]) -> vendors.Kernel:
    database = JSONDatabase(work_dir=folder, allow_missing=False)
    record = database.get_all_tuning_records()[0]
    schedule = database.query_schedule(record.workload.mod, record.target, "main")
    return _compiled(case, schedule.mod, record.target, arrays)


def from_trace(case: Case, path: str, arrays: list[Any]) -> vendors.Kernel:
    saved = json.loads(Path(path).read_text())
    module = traces.scheduled(tvm.ir.load_json(saved["module"]), saved["trace"])
    return _compiled(case, module, saved["target"], arrays)


def _compiled(case: Case, module: Any, target: Any, arrays: list[Any]) -> vendors.Kernel:
    module, packed = split_off_packing(module, case.constants)
    library = tvm.tirx.build(module, target=target)
    return _bound(case, library, [(tensor.shape, tensor.dtype) for tensor in packed], arrays)


def _bound(case: Case, library: Any, forms: list[Any], arrays: list[Any]) -> vendors.Kernel:
    tensors = [tvm.runtime.tensor(array) for array in arrays]
    if packed := [tvm.runtime.empty(*form) for form in forms]:
        library[PACK_ENTRY](*(tensors[n] for n in case.constants), *packed)
    entry = library[PACKED_ENTRY if packed else "main"]
    return vendors.Kernel(lambda: entry(*tensors, *packed), tensors[-1].numpy)


def _mean_time(run: Callable[[], object], at_least_s: float) -> float:
    started, count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - started) < at_least_s:
        run()
        count += 1
    return elapsed / count


def _pin_threads(run: Callable[[], object]) -> None:
    """One busy thread to each core, for every library alike."""

    def cpu_times() -> dict[int, int]:
        tasks = Path("/proc/self/task").iterdir()
        return {int(t.name): int((t / "schedstat").read_text().split()[0]) for t in tasks}

    cores = sorted(os.sched_getaffinity(0))
    _mean_time(run, 0.3)
    before = cpu_times()
    _mean_time(run, 0.2)
    spent = {thread: total - before.get(thread, 0) for thread, total in cpu_times().items()}
    busiest = sorted(spent, key=lambda thread: (thread != os.getpid(), -spent[thread]))
    for thread, core in zip(busiest, cores, strict=False):
        os.sched_setaffinity(thread, {core})


def _checked(case: Case, kind: str, source: str) -> tuple[Callable[[], object], list[Any]]:
    """The kernel, and a checksum of its result with that sum's scale."""
    rng = np.random.default_rng(0)
    tensors = case.function.params
    arrays = [rng.uniform(-1, 1, [*map(int, x.shape)]).astype(str(x.dtype)) for x in tensors]
    if kind in vendors.LIBRARIES:
        kernel = vendors.LIBRARIES[kind](case, arrays)
    else:
        load = {"export": from_export, "database": from_database, "trace": from_trace}[kind]
        kernel = load(case, source, arrays)
    kernel.run()
    result = kernel.result().astype("float64")
    # A weighted sum, so that the right values in the wrong places do not pass.
    return kernel.run, [np.sum(result * np.abs(arrays[-1]) * np.abs(result)), np.sum(result**2)]


def main(name: str, kind: str, source: str = "") -> None:
    serve(*_checked(suite.case_of(name), kind, source))


def serve(run: Callable[[], object], checksum: list[Any], pinned: bool = True) -> None:
    """Answers each line from `interleave` with a time."""
    if pinned:
        _pin_threads(run)
    print("ready", *checksum, flush=True)
    for _ in sys.stdin:
        _mean_time(run, _WARM_UP_S)
        print(_mean_time(run, _SAMPLE_S), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
