"""Compiles functions as they were written, though their sizes may vary and may be 0."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import tvm
from tvm import s_tir, tirx

from tunefleet.compiler import datatypes
from tunefleet.compiler.ir import find_all
from tunefleet.compiler.patches import loop_vectors


def build_as_it_is(functions: Mapping[str, Any], target: dict[str, Any] | str) -> Any:
    module = datatypes.lower(named_module(functions))
    # It could lift a division by a size of 0 out of a loop that never runs.
    with tvm.transform.PassContext(config={"tirx.disable_cse_tir": True}):
        return tirx.build(module, target=loop_vectors.target_for(functions.values(), target))


def with_empty_sums(function: Any) -> Any:
    """TVM starts a sum in its first step, which an empty one never takes. So start it before."""
    sums = [block for block in find_all(function.body, s_tir.SBlock) if block.init is not None]
    if not sums:
        return function
    schedule = s_tir.Schedule(tvm.IRModule({"main": function}), error_render_level="fast")
    pending = list(schedule.get_child_blocks(schedule.get_sblock(function.body.block.name_hint)))
    for handle in pending:
        pending += schedule.get_child_blocks(handle)
        reduced = [v for v in schedule.get(handle).iter_vars if v.iter_type == v.CommReduce]
        if all(isinstance(v.dom.extent, tirx.IntImm) and v.dom.extent.value for v in reduced):
            continue
        # One that TVM cannot take apart keeps the meaning that TVM gives it.
        with suppress(s_tir.ScheduleError, IndexError):
            schedule.decompose_reduction(handle, schedule.get_loops(handle)[0])
    return schedule.mod["main"]


def named_module(functions: Mapping[str, Any]) -> tvm.IRModule:
    return tvm.IRModule(
        {
            name: function.with_attr("global_symbol", name).with_attr(
                "tirx.is_entry_func", name == "main"
            )
            for name, function in functions.items()
        }
    )
