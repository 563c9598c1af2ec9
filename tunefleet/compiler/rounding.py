"""Rounds float32 to bfloat16 in TIR, as `tensors.to_bfloat16` does in NumPy.

A cast would not do: on a CPU, TVM drops it or keeps it depending on the schedule.
"""

from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from tunefleet.compiler.ir import find_all

_INFINITY, _SMALLEST_NORMAL, _QUIET_NAN = 0x7F80_0000, 0x0080_0000, 0x7FC0_0000


def to_bfloat16(value: Any) -> Any:
    bits = tirx.reinterpret("uint32", value)
    size = bits & _word(0x7FFF_FFFF)
    nearest = bits + ((bits >> _word(16)) & _word(1)) + _word(0x7FFF)
    normal = tirx.Select(size < _word(_SMALLEST_NORMAL), _word(0), nearest)
    result = tirx.Select(_word(_INFINITY) < size, _word(_QUIET_NAN), normal)
    return tirx.reinterpret("bfloat16", (result >> _word(16)).astype("uint16"))


def operand_of(call: Any) -> Any | None:
    """What the call rounds, if `to_bfloat16` wrote it."""
    if not _reinterprets_as(call, "bfloat16"):
        return None
    inner = [each for each in find_all(call, tvm.ir.Call) if _reinterprets_as(each, "uint32")]
    if inner and tvm_ffi.structural_equal(call, to_bfloat16(inner[0].args[0])):
        return inner[0].args[0]
    return None


def _reinterprets_as(call: Any, dtype: str) -> bool:
    return getattr(call.op, "name", "").endswith(".reinterpret") and str(call.ty.dtype) == dtype


def _word(value: int) -> Any:
    return tirx.const(value, "uint32")
