"""The cluster's records as stock TVM's objects, in the user's own process."""

import importlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import tvm
from tvm import s_tir
from tvm.s_tir import meta_schedule
from tvm.s_tir.meta_schedule.database import Database, JSONDatabase, MemoryDatabase, TuningRecord

from tunefleet.client.connection import Connection
from tunefleet.compiler import traces
from tunefleet.compiler.extensions import supplied
from tunefleet.core import dtypes
from tunefleet.core.traces import TraceJson
from tunefleet.errors import BadInput
from tunefleet.formats import stock_files
from tunefleet.protocol.views import RecordView


def fetch_module(connection: Connection, workload_id: str) -> tvm.IRModule:
    text = connection.workload(workload_id).ir_json
    _require_types(text)
    return tvm.ir.load_json(text)


def load_database(folder: Path) -> Database:
    """A copy of an export's, since a `JSONDatabase` goes on writing to its files."""
    files = (path.read_bytes() for path in stock_files.find_files(folder))
    for workload in stock_files.read(*files):
        _require_types(workload.module_json)
        _require_intrinsics(record.trace for record in workload.records)
    copy_records(JSONDatabase(work_dir=str(folder), allow_missing=False), copy := MemoryDatabase())
    return copy


def copy_records(source: Database, destination: Database) -> None:
    for record in source.get_all_tuning_records():
        # If it knew an equal function already, that one's blocks may have other names.
        workload = destination.commit_workload(record.workload.mod)
        trace = traces.encode(record.trace)
        if workload.mod.script() != record.workload.mod.script():
            trace = traces.rename_blocks(trace, record.workload.mod, workload.mod)
        replayed = traces.replay(workload.mod, trace).trace
        destination.commit_tuning_record(
            TuningRecord(replayed, workload, record.run_secs, record.target, record.args_info)
        )


def best_schedule(database: Database, module: tvm.IRModule, target: Any) -> s_tir.Schedule:
    """A function with no blocks has no record."""
    found = database.query_schedule(module, tvm.target.Target(target), "main")
    return s_tir.Schedule(module) if found is None else found


def as_record(view: RecordView, module: tvm.IRModule) -> TuningRecord:
    _require_intrinsics([view.trace])
    return TuningRecord(
        traces.replay(module, view.trace).trace,
        meta_schedule.database.Workload(module),
        [view.latency_s],
        tvm.target.Target(view.target),
        meta_schedule.arg_info.ArgInfo.from_prim_func(module["main"]),
    )


def _require_types(module_json: str) -> None:
    for match in dtypes.CUSTOM.finditer(module_json):
        if match[1] not in supplied.datatypes:
            raise _unregistered(f"type '{match[1]}'")


def _require_intrinsics(given: Iterable[TraceJson]) -> None:
    """Stock's are imported whole, however slow: the user's program may count on the others."""
    for name in {str(each[2][0]) for trace in given for each in trace[0] if each[0] == "Tensorize"}:
        if s_tir.TensorIntrin.get(name, allow_missing=True) is None:
            importlib.import_module("tvm.s_tir.tensor_intrin")
        if s_tir.TensorIntrin.get(name, allow_missing=True) is None:
            raise _unregistered(f"tensor intrinsic '{name}'")


def _unregistered(what: str) -> BadInput:
    return BadInput(
        f"the records use the {what}, which this process does not know; "
        "import its plugin here, and call its register()"
    )
