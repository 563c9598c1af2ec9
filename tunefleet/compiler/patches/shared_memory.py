"""Has TVM ask for more shared memory whenever a kernel needs it.

Upstream, the runtime asks for more than a block's usual 48 KiB only if the dynamic part alone is
that large, so a kernel whose static part makes up the rest fails to launch. Such a kernel's
dynamic part is raised to 48 KiB, which holds for stock TVM's runtime too.
"""

import math
from functools import cache
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from tunefleet.compiler.ir import find_all

DYNAMIC_TAG = "tirx.use_dyn_shared_memory"
PASS_NAME = "tunefleet.SharedMemory"
"""The last pass that sees each launch."""
_WITHOUT_ASKING = 48 << 10
_LARGEST_ALIGNMENT = 64


@cache
def ask_when_needed() -> None:
    lowering, *others = tirx.get_tir_pipeline("s_tir")
    raising = tvm.transform.module_pass(_raised, opt_level=0, name=PASS_NAME)
    pipeline = tvm.transform.Sequential([lowering, raising]), *others
    tirx.register_tir_pipeline("s_tir", lambda: pipeline)


def is_launch(call: Any) -> bool:
    return bool(getattr(call.op, "name", "").endswith(".call_ffi_kernel"))


def _raised(module: tvm.IRModule, _: object) -> tvm.IRModule:
    def raised(call: Any) -> Any:
        if not is_launch(call) or str(call.attrs.launch_params[-1]) != DYNAMIC_TAG:
            return call
        *others, size = call.args
        static = _static_bytes(module[str(call.args[0].value)])
        if not isinstance(size, tirx.IntImm) or not 0 < _WITHOUT_ASKING - size.value < static:
            return call
        arguments = [*others, tirx.const(_WITHOUT_ASKING, str(size.ty.dtype))]
        return tvm.ir.Call(call.op, arguments, call.attrs, ret_ty=call.ty)

    for name, function in list(module.functions.items()):
        if any(map(is_launch, find_all(function.body, tvm.ir.Call))):
            body = tvm_ffi.structural_map(function.body, (tvm.ir.Call, raised))
            module[name] = function.with_body(body)
    return module


def _static_bytes(kernel: Any) -> int:
    """At most."""
    buffers = (each.buffer for each in find_all(kernel.body, tirx.AllocBuffer))
    return sum(
        math.prod(map(int, buffer.shape)) * buffer.dtype.itemsize + _LARGEST_ALIGNMENT
        for buffer in buffers
        if buffer.scope() == "shared"
    )
