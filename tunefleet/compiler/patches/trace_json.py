"""Writes a trace in plain JSON values.

Upstream, `Trace.as_json` leaves `IntImm` objects, which `json.dumps` refuses. It is also slower
than the global function behind it, which is called here directly.
"""

from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from tunefleet.core.traces import TraceJson

_ARRAY_ITEM = tvm.get_global_func("ffi.ArrayGetItem")


def as_json(trace: s_tir.Trace) -> TraceJson:
    return list(_plain(tvm.get_global_func("s_tir.schedule.TraceAsJSON")(trace, False)))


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
