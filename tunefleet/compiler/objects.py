"""Compiles a model's kernels one at a time, so that builds can share the work and the results."""

import tempfile
from pathlib import Path
from typing import Any

import tvm
from tvm import tirx

from tunefleet.compiler import packing, traces
from tunefleet.compiler.libraries import link
from tunefleet.core.keys import content_key
from tunefleet.core.libraries import PACK_ENTRY, PACKED_ENTRY
from tunefleet.core.model_plan import CompiledKernel
from tunefleet.protocol.steps import BuildRequest


def compile_kernel(request: BuildRequest) -> CompiledKernel:
    scheduled = traces.scheduled(tvm.ir.load_json(request.module_json), request.trace)
    symbol = "kernel_" + content_key([request.module_json, request.trace, request.constants])[:24]
    split, packed = packing.split_off_packing(scheduled, request.constants)
    if not packed:
        function = scheduled["main"]
        code = _object_for(function, symbol, request.target)
        return CompiledKernel(symbol=symbol, code=code, kept=tuple(range(len(function.params) - 1)))
    entry = split[PACKED_ENTRY]
    *inputs, output = entry.params[: -len(packed)]
    read = packing.read_by(entry.body)
    kept = tuple(n for n, parameter in enumerate(inputs) if parameter in read)
    parameters = [*(inputs[n] for n in kept), *entry.params[-len(packed) :], output]
    function = tirx.PrimFunc(parameters, entry.body, entry.ret_type, entry.attrs)
    return CompiledKernel(
        symbol=symbol,
        code=_object_for(function, symbol, request.target),
        kept=kept,
        constants=request.constants,
        packed=packed,
        # For this host, which may not be able to run the device's code.
        packer=link(tirx.build(split[PACK_ENTRY], target="llvm"), None, hooked=False),
    )


def write_object(module: tvm.IRModule, target: dict[str, Any], path: Path) -> Path:
    tirx.build(module, target=target).write_to_file(str(path))
    return path


def _object_for(function: Any, symbol: str, target: dict[str, Any]) -> bytes:
    named = function.with_attr("global_symbol", symbol).without_attr("tirx.is_entry_func")
    with tempfile.TemporaryDirectory() as folder:
        return write_object(
            tvm.IRModule({symbol: named}), target, Path(folder, "code.o")
        ).read_bytes()
