"""Writes records as a stock `JSONDatabase`."""

import tempfile
from pathlib import Path

import tvm
from tvm.s_tir import meta_schedule

from tunefleet.compiler import traces
from tunefleet.compiler.cuda.defaults import default_schedule
from tunefleet.compiler.ir import block_names
from tunefleet.steps import Records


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
        return {path.name: path.read_bytes() for path in Path(folder).iterdir()}
