"""Reads a stock database as tasks with traces of their own."""

import math
from collections.abc import Sequence
from dataclasses import replace

import tvm
from tvm import tirx

from tunefleet.compiler import traces
from tunefleet.compiler.imports.origins import Origin, is_for, origins_of, records_of, usable_here
from tunefleet.compiler.patches import custom_types
from tunefleet.compiler.workloads import parse_workload
from tunefleet.core.keys import content_key
from tunefleet.core.traces import TraceJson
from tunefleet.errors import BadInput
from tunefleet.formats import result_files, stock_files
from tunefleet.formats.result_files import RESULT, Result
from tunefleet.formats.stock_files import StockRecord, StockWorkload
from tunefleet.protocol.spec import WorkloadSpec
from tunefleet.protocol.steps import Imported, ImportedTask, ImportRequest, ParseRequest

_DEVICE_KINDS = {"llvm": "cpu", "cuda": "cuda"}
_WITHOUT_CONDITIONS = "imported without names, constants or other conditions"


def read_database(request: ImportRequest) -> Imported:
    workloads = stock_files.read(request.workloads, request.records)
    records = [record for workload in workloads for record in workload.records]
    found = Imported(request.device_kind or _only_kind(records))
    found.warnings.extend(_left_out(records, found.device_kind))
    origins: list[list[Origin]] = []
    if result := _read_result(request, found.warnings):
        found.job_fields.update(result.spec.model_dump(exclude={"workloads", "precision"}))
        origins = origins_of(result, request.samples, found.warnings)
    leaders: dict[int, int] = {}
    for position, workload in enumerate(workloads):
        own = origins[position] if position < len(origins) else []
        for task, origin in _tasks_of(workload, own, request, found):
            _add(found, task, origin, leaders)
    if not found.tasks:
        raise BadInput("; ".join(["the database has no trace to import", *found.warnings]))
    if unused := request.samples.keys() - {task.conditions.inputs_blob for task in found.tasks}:
        found.warnings.append(
            f"no kernel was tuned on {len(unused)} of the --inputs files; "
            "each must be the very file that its job had"
        )
    return found


def _left_out(records: Sequence[StockRecord], kind: str) -> list[str]:
    others = sum(not _is_for(record, kind) for record in records)
    failed = sum(record.has_failed and _is_for(record, kind) for record in records)
    causes = {f"are not for a {kind} device": others, "had failed in stock TVM": failed}
    return [
        f"{count} of the {len(records)} records {cause}, and were left out"
        for cause, count in causes.items()
        if count
    ]


def _read_result(request: ImportRequest, warnings: list[str]) -> Result | None:
    if request.result is None:
        return None
    try:
        result = result_files.read(request.result)
    except ValueError as error:
        warnings.append(
            f"{RESULT} is not that of an export ({error}), so the records are {_WITHOUT_CONDITIONS}"
        )
        return None
    if tuple(plugin.id for plugin in result.plugins) != request.plugin_ids:
        names = ", ".join(plugin.name for plugin in result.plugins) or "none"
        warnings.append(
            f"the export's job had other plugins ({names}) than this import, and records are "
            "reused only with the same plugins; give the same --plugin files in the same order"
        )
    return result


def _tasks_of(
    workload: StockWorkload, origins: Sequence[Origin], request: ImportRequest, found: Imported
) -> list[tuple[ImportedTask, Origin | None]]:
    module, name = _module_of(workload), f"workload_{workload.line}"
    replayed = {
        record.line: _replayed(module, record)
        for record in workload.records
        if _is_for(record, found.device_kind) and not record.has_failed
    }

    def best_of(records: Sequence[StockRecord]) -> list[TraceJson]:
        ranked = sorted(records, key=lambda record: record.latency_s or math.inf)
        usable = (replayed[record.line] for record in ranked if record.line in replayed)
        return list({content_key(t): t for t in usable if t[0]}.values())[: request.best]

    if not (kept := best_of(workload.records)):
        return []
    spec = WorkloadSpec(ir_json=custom_types.save_json(module), name=name)
    (function,) = parse_workload(ParseRequest(spec, name, None)).functions
    names = [argument.name for argument in function.signature.arguments]
    bare = ImportedTask(name, function, function.conditions(None, False), names, kept)
    if not origins or not all(is_for(origin, function.signature) for origin in origins):
        if found.job_fields:
            found.warnings.append(
                f"{RESULT} does not describe line {workload.line} of {stock_files.WORKLOADS}, "
                f"so its records are {_WITHOUT_CONDITIONS}"
            )
        return [(bare, None)]
    by_task, tasks = (
        records_of(origins, workload.records),
        list[tuple[ImportedTask, Origin | None]](),
    )
    for stated in origins:
        origin = usable_here(stated, function.signature, request.samples, found.warnings)
        names = [argument.name for argument in origin.kernel.arguments]
        if own := best_of(by_task[origin.task.id]):
            tasks.append(
                (ImportedTask(origin.name, function, origin.conditions, names, own), origin)
            )
    return tasks


def _add(
    found: Imported, task: ImportedTask, origin: Origin | None, leaders: dict[int, int]
) -> None:
    """`leaders` holds the position of a task for each workload id of the export's own cluster."""
    if (rival_of := task.conditions.rival_of) is not None:
        conditions = task.conditions.model_copy(update={"rival_of": None})
        task = replace(task, conditions=conditions, leader=leaders.get(rival_of))
        if task.leader is None:
            found.warnings.append(
                f"{task.name} was checked against another implementation, which has no records "
                "here, so it is imported as an operator of its own"
            )
    elif origin is not None:
        leaders[origin.task.workload] = len(found.tasks)
    found.tasks.append(task)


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
