"""Writes records as a stock `JSONDatabase`, and for people to read."""

import json
import re
import tempfile
import textwrap
from pathlib import Path

import tvm
from tvm import s_tir
from tvm.s_tir import meta_schedule

from tunefleet.compiler import traces
from tunefleet.compiler.cuda.defaults import default_schedule
from tunefleet.compiler.extensions import supplied
from tunefleet.compiler.ir import block_names
from tunefleet.compiler.patches import custom_types
from tunefleet.core import dtypes
from tunefleet.formats import stock_files
from tunefleet.protocol.steps import BuildRequest, Printed, Records


def write_database(tasks: list[Records]) -> dict[str, bytes]:
    """The database's two files, by name."""
    with tempfile.TemporaryDirectory() as folder:
        database = meta_schedule.database.JSONDatabase(work_dir=folder)
        for task in tasks:
            module = tvm.ir.load_json(task.module_json)
            workload = database.commit_workload(module)
            if not (names := block_names(module)):
                continue
            arguments = meta_schedule.arg_info.ArgInfo.from_prim_func(module["main"])
            for trace, latency_s in task.timed_traces:
                if not trace[0] and task.target["kind"] == "cuda":
                    trace = traces.encode(default_schedule(module, task.target).trace)
                schedule = traces.replay(module, trace)
                if not trace[0]:
                    # Stock ignores a record with an empty trace, even if it is the fastest.
                    schedule.get_sblock(names[-1])
                database.commit_tuning_record(
                    meta_schedule.database.TuningRecord(
                        schedule.trace,
                        workload,
                        [latency_s],
                        tvm.target.Target(task.target),
                        arguments,
                    )
                )
        if supplied.datatypes:
            _restore_widths(Path(folder))
        return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def print_schedule(request: BuildRequest) -> Printed:
    """The trace as Python, the TIR that it gives, and a program that applies it."""
    module = tvm.ir.load_json(request.module_json)
    if not request.trace[0] and request.target["kind"] == "cuda":
        schedule = default_schedule(module, request.target)
    else:
        schedule = traces.replay(module, request.trace)
    tir = custom_types.with_widths(str(schedule.mod["main"].script()))
    return Printed(str(schedule.trace), tir, _script_for(module, schedule.trace))


def _script_for(module: tvm.IRModule, trace: s_tir.Trace) -> str:
    # TVM prints the imports that its text needs as comments.
    source = re.sub(r"(?m)^# (?=(from|import) )", "", custom_types.with_widths(module.script()))
    steps = [*trace.as_python(remove_postproc=False)] or ["pass"]
    needs_intrinsics = any(".tensorize(" in step for step in steps)
    imports = ["import tvm", *["import tvm.s_tir.tensor_intrin"] * needs_intrinsics]
    body = textwrap.indent("\n".join(steps), "    ")
    use = "sch = tvm.s_tir.Schedule(Module)\napply_trace(sch)\nprint(sch.mod.script())"
    return "\n".join([*imports, source, "", "", "def apply_trace(sch):", body, "", "", use, ""])


def _restore_widths(folder: Path) -> None:
    workloads, records = folder / stock_files.WORKLOADS, folder / stock_files.RECORDS
    # Stock reads records in threads, where asking Python about a type would deadlock.
    named = custom_types.with_widths(records.read_text())
    records.write_text(dtypes.CUSTOM.sub(lambda match: dtypes.storage(match[0]), named))
    rows = [
        [
            shash,
            stock_files.encode_module(custom_types.with_widths(stock_files.decode_module(text))),
        ]
        for shash, text in map(json.loads, workloads.read_text().splitlines())
    ]
    workloads.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
