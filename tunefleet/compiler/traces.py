"""Schedule traces as plain JSON, and back."""

import importlib
import sys
import types
from pathlib import Path
from typing import Any

import tvm
from tvm import s_tir, tirx

from tunefleet.compiler.ir import block_names
from tunefleet.kernel import TraceJson

_INTRINSICS_PACKAGE = "tvm.s_tir.tensor_intrin"
_CPU_INTRINSICS = ("x86", "arm_cpu")


def encode(trace: s_tir.Trace) -> TraceJson:
    """`Trace.as_json` leaves IntImm and FloatImm objects, which `json.dumps` refuses."""
    return list(_plain(trace.as_json()))


def replay(module: tvm.IRModule, trace: TraceJson) -> s_tir.Schedule:
    for instruction in trace[0]:
        if instruction[0] == "Tensorize":
            load_intrinsic(str(instruction[2][0]))
    schedule = s_tir.Schedule(module, seed=1, error_render_level="fast")
    s_tir.Trace.apply_json_to_schedule(trace, schedule)
    return schedule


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


def load_intrinsic(name: str) -> None:
    skip_intrinsics_import()
    for family in _CPU_INTRINSICS:
        if s_tir.TensorIntrin.get(name, allow_missing=True) is None:
            importlib.import_module(f"{_INTRINSICS_PACKAGE}.{family}")


def _plain(value: Any) -> Any:
    if isinstance(value, tirx.IntImm):
        return bool(value.value) if str(value.ty.dtype) == "bool" else int(value.value)
    if isinstance(value, tirx.FloatImm):
        return float(value.value)
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    return str(value) if isinstance(value, str) else value
