"""Schedule traces as plain JSON, and back."""

import importlib
import inspect
import sys
import types
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from tunefleet.compiler.cuda import intrinsics
from tunefleet.compiler.ir import block_names
from tunefleet.kernel import TraceJson

_INTRINSICS_PACKAGE = "tvm.s_tir.tensor_intrin"
_CPU_INTRINSICS = ("x86", "arm_cpu")
_ARRAY_ITEM = tvm.get_global_func("ffi.ArrayGetItem")


def encode(trace: s_tir.Trace) -> TraceJson:
    """`Trace.as_json` is slower, and leaves IntImm objects, which `json.dumps` refuses."""
    return list(_plain(tvm.get_global_func("s_tir.schedule.TraceAsJSON")(trace, False)))


def replay(module: tvm.IRModule, trace: TraceJson) -> s_tir.Schedule:
    for instruction in trace[0]:
        if instruction[0] == "Tensorize":
            load_intrinsic(str(instruction[2][0]))
    schedule = s_tir.Schedule(module, seed=1, error_render_level="fast")
    s_tir.Trace.apply_json_to_schedule(trace, schedule)
    return schedule


def for_main(trace: TraceJson) -> TraceJson:
    """A stored function is called `main`, whatever it was called when it was scheduled."""
    instructions = [
        [kind, inputs, [*attributes[:1], "main"] if kind == "GetSBlock" else attributes, outputs]
        for kind, inputs, attributes, outputs in trace[0]
    ]
    return [instructions, trace[1]]


def rename_blocks(trace: TraceJson, written_for: tvm.IRModule, stored: tvm.IRModule) -> TraceJson:
    """Move a trace to a structurally equal module whose blocks and buffers have other names.

    From the first instruction that does not replay, the trace is left as it is: it will fail
    as a trial of its own.
    """
    instructions, decisions = trace
    renamed = [list(instruction) for instruction in instructions]
    for position, (kind, _, attributes, _) in enumerate(instructions):
        if kind != "GetSBlock":
            continue
        earlier = [decision for decision in decisions if decision[0] < position]
        try:
            theirs = block_names(replay(written_for, [instructions[:position], earlier]).mod)
            ours = block_names(replay(stored, [renamed[:position], earlier]).mod)
            renamed[position][2] = [ours[theirs.index(attributes[0])], "main"]
        except Exception:
            break
    return [renamed, decisions]


def skip_intrinsics_import() -> None:
    """Let the intrinsics package import at once, and its modules one by one.

    `TuneContext` imports the package, whose CUDA part takes some 20 s.
    """
    if _INTRINSICS_PACKAGE not in sys.modules:
        package = types.ModuleType(_INTRINSICS_PACKAGE)
        package.__path__ = [str(Path(s_tir.__file__).with_name("tensor_intrin"))]
        sys.modules[_INTRINSICS_PACKAGE] = s_tir.tensor_intrin = package


def skip_type_checks() -> None:
    """Python's checks take a quarter of a schedule's time, and TVM's C++ checks again."""
    for name, method in list(vars(s_tir.Schedule).items()):
        if inspect.isfunction(method) and hasattr(method, "__wrapped__"):
            setattr(s_tir.Schedule, name, method.__wrapped__)


def load_intrinsic(name: str) -> None:
    if s_tir.TensorIntrin.get(name, allow_missing=True) is not None:
        return
    skip_intrinsics_import()
    if "mma" in name:
        intrinsics.load(name)
    for family in _CPU_INTRINSICS:
        if s_tir.TensorIntrin.get(name, allow_missing=True) is None:
            importlib.import_module(f"{_INTRINSICS_PACKAGE}.{family}")


def _plain(value: Any) -> Any:
    if isinstance(value, str):
        return str(value)
    if type(value) is tvm_ffi.Array:
        # Iterating asks for the length and checks the index again at each item.
        return [_plain(_ARRAY_ITEM(value, index)) for index in range(len(value))]
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value, tirx.IntImm):
        return bool(value.value) if str(value.ty.dtype) == "bool" else int(value.value)
    if isinstance(value, tirx.FloatImm):
        return float(value.value)
    if isinstance(value, tvm_ffi.Map):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, tirx.IndexMap):
        return str(tvm.ir.save_json(value))
    raise TypeError(f"a trace cannot hold a {type(value).__name__}")
