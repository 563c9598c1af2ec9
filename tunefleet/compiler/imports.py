"""Reads a stock database as workloads with traces of their own."""

import math

import tvm
from tvm import tirx

from tunefleet.compiler import traces
from tunefleet.compiler.patches import custom_types
from tunefleet.core.keys import content_key
from tunefleet.core.traces import TraceJson
from tunefleet.errors import BadInput
from tunefleet.formats import stock_files
from tunefleet.formats.stock_files import StockRecord, StockWorkload
from tunefleet.protocol.steps import Imported, ImportRequest

_DEVICE_KINDS = {"llvm": "cpu", "cuda": "cuda"}


def read_database(request: ImportRequest) -> Imported:
    workloads = stock_files.read(request.workloads, request.records)
    records = [record for workload in workloads for record in workload.records]
    kind = request.device_kind or _only_kind(records)
    found = Imported(kind)
    for workload in workloads:
        ours = [record for record in workload.records if _is_for(record, kind)]
        ours.sort(key=lambda record: record.latency_s or math.inf)
        usable = [record for record in ours if not record.has_failed]
        module = _module_of(workload)
        replayed = [_replayed(module, record) for record in usable]
        distinct = {content_key(trace): trace for trace in replayed if trace[0]}
        if kept := list(distinct.values())[: request.best]:
            fields = {"ir_json": custom_types.save_json(module), "traces": kept}
            found.workloads.append({"name": f"workload_{workload.line}", **fields})
    others = sum(not _is_for(record, kind) for record in records)
    failed = sum(record.has_failed and _is_for(record, kind) for record in records)
    causes = {f"are not for a {kind} device": others, "had failed in stock TVM": failed}
    found.warnings[:] = [
        f"{count} of the {len(records)} records {cause}, and were left out"
        for cause, count in causes.items()
        if count
    ]
    if not found.workloads:
        raise BadInput("; ".join(["the database has no trace to import", *found.warnings]))
    return found


def _is_for(record: StockRecord, kind: str) -> bool:
    return record.target_kind is None or _DEVICE_KINDS.get(record.target_kind) == kind


def _only_kind(records: list[StockRecord]) -> str:
    kinds = {_DEVICE_KINDS.get(record.target_kind or "") for record in records} - {None}
    if len(kinds) > 1:
        raise BadInput("the database has records for CPUs and for GPUs; choose with --device")
    return next(iter(kinds), None) or "cpu"


def _module_of(workload: StockWorkload) -> tvm.IRModule:
    custom_types.require_known(
        workload.module_json, f"{stock_files.WORKLOADS}, line {workload.line}"
    )
    try:
        (function,) = tvm.ir.load_json(
            custom_types.with_widths(workload.module_json)
        ).functions.values()
        if isinstance(function, tirx.PrimFunc):
            return tvm.IRModule({"main": function})
        cause = "it holds no PrimFunc"
    except Exception as error:
        cause = f"it is not one function that TVM {tvm.__version__} loads ({_summary(error)})"
    raise stock_files.damaged(stock_files.WORKLOADS, workload.line, cause)


def _replayed(module: tvm.IRModule, record: StockRecord) -> TraceJson:
    try:
        return traces.encode(traces.replay(module, traces.for_main(record.trace)).trace)
    except Exception as error:
        cause = f"its trace does not replay ({_summary(error)})"
        raise stock_files.damaged(stock_files.RECORDS, record.line, cause) from None


def _summary(error: Exception) -> str:
    return " ".join(str(error).split())[:200]
