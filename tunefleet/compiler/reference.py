"""The function whose results every trial is compared with.

The function as submitted is a poor reference: it is 2% off on a long float32 sum, and 7% off on a
float16 matmul. So the reference computes in float64.
"""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from tunefleet.compiler import rounding
from tunefleet.compiler.ir import block_names, called_operations
from tunefleet.core import dtypes

# These depend on a value's width or bits.
_UNWIDENABLE = ("extern", "reinterpret", "llvm", "packed", "address_of", "access_ptr", "function")
_TILE = 8, 4
"""Its columns and its rows."""
_ROUNDING = "tunefleet_rounding"


def widen(module_json: str) -> tvm.IRModule:
    """The same function with every float, parameters included, as float64.

    Where it rounds to bfloat16 on purpose, it still does.
    """
    if dtypes.CUSTOM.search(module_json):
        raise ValueError("a custom type cannot be widened")
    if may_round := "bfloat16" in module_json:
        module_json = tvm.ir.save_json(_with_calls(tvm.ir.load_json(module_json), _hide_rounding))
    graph = json.loads(module_json)
    for node in graph["nodes"]:
        if node["type"] == "ir.PrimType":
            scalar, times, lanes = node["data"]["dtype"].partition("x")
            if scalar in dtypes.FLOATS:
                node["data"]["dtype"] = f"float64{times}{lanes}"
    module = tvm.ir.load_json(json.dumps(graph))
    body = module["main"].body
    for operation in called_operations(tvm_ffi.structural_map(body, (tvm.ir.Call, _skip_rounding))):
        if any(word in operation for word in _UNWIDENABLE):
            raise ValueError(f"{operation} cannot be widened")
    return _with_calls(module, _restore_rounding) if may_round else module


def _with_calls(module: tvm.IRModule, replace: Callable[[Any], Any]) -> tvm.IRModule:
    function = module["main"]
    module["main"] = function.with_body(
        tvm_ffi.structural_map(function.body, (tvm.ir.Call, replace))
    )
    return module


def _hide_rounding(call: Any) -> Any:
    operand = rounding.operand_of(call)
    return call if operand is None else tirx.call_pure_extern("bfloat16", _ROUNDING, operand)


def _skip_rounding(call: Any) -> Any:
    is_hidden = len(call.args) == 2 and getattr(call.args[0], "value", None) == _ROUNDING
    return call.args[1] if is_hidden else call


def _restore_rounding(call: Any) -> Any:
    if (operand := _skip_rounding(call)) is call:
        return call
    return rounding.to_bfloat16(operand.astype("float32")).astype("float64")


def unbind(module: tvm.IRModule) -> tvm.IRModule:
    """With serial loops in place of a GPU's threads."""

    def serial(loop: Any) -> Any:
        if loop.thread_binding is None:
            return loop
        return tirx.For(loop.loop_var, loop.min, loop.extent, tirx.ForKind.SERIAL, loop.body)

    function = module["main"]
    body = tvm_ffi.structural_map(function.body, (tirx.For, serial))
    return tvm.IRModule({"main": function.with_body(body)})


def schedule_simply(module: tvm.IRModule) -> tvm.IRModule:
    """Make large reductions quick, while each element is still summed in the order written."""
    names = block_names(module)
    if not names:
        return module
    schedule = s_tir.Schedule(module, seed=1, error_render_level="none")
    for name in names:
        with suppress(Exception):
            _spread(schedule, schedule.get_sblock(name))
    return schedule.mod


def _spread(schedule: s_tir.Schedule, block: s_tir.schedule.SBlockRV) -> None:
    loops = list(schedule.get_loops(block))
    kinds = [iterator.iter_type for iterator in schedule.get(block).iter_vars]
    spatial = [
        loop
        for loop, kind in zip(loops, kinds, strict=True)
        if kind == tirx.IterVar.DataPar and int(schedule.get(loop).extent) > 1
    ]
    reduced = [
        loop for loop, kind in zip(loops, kinds, strict=True) if kind != tirx.IterVar.DataPar
    ]
    if {*kinds} != {tirx.IterVar.DataPar, tirx.IterVar.CommReduce} or not spatial:
        return
    long_loops = [*spatial]
    # A small tile of sums reuses what it loads, in whichever order the operands lie.
    tile: list[Any] = []
    for position, most in zip(reversed(range(len(spatial))), _TILE, strict=False):
        extent = int(schedule.get(spatial[position]).extent)
        size = next((n for n in range(most, most // 3, -1) if extent % n == 0), most)
        spatial[position], inner = schedule.split(spatial[position], [None, size])
        tile.insert(0, inner)
    units = [loop for loop in loops if not any(loop is x for x in (*long_loops, *reduced))]
    schedule.reorder(*units, *spatial, *reduced, *tile)
    schedule.parallel(schedule.fuse(*spatial))
    schedule.decompose_reduction(block, reduced[0])
