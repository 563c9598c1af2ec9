"""Compiles traces into shared libraries."""

import tempfile
from pathlib import Path

import tvm

from tunefleet.compiler import reference, traces
from tunefleet.compiler.ir import load_module
from tunefleet.compiler.packing import split_off_packing
from tunefleet.kernel import Argument, Library
from tunefleet.steps import BuildRequest


def build_candidate(request: BuildRequest) -> Library:
    module = load_module(request.module_json)
    if request.trace[0]:
        scheduled = traces.replay(module, request.trace).mod
        if (changed := _parameters(scheduled)) != _parameters(module):
            raise ValueError(
                f"the trace changes the function's parameters from {_parameters(module)} "
                f"to {changed}; copy a parameter with cache_read before changing its layout"
            )
        module = scheduled
    packed: tuple[Argument, ...] = ()
    if request.constants:
        module, packed = split_off_packing(module, request.constants)
    return Library(_compile(module, request), packed)


def build_reference(request: BuildRequest) -> Library:
    module = reference.widen(request.module_json)
    return Library(_compile(reference.schedule_simply(module), request))


def _parameters(module: tvm.IRModule) -> list[str]:
    return [f"{p.dtype}[{', '.join(map(str, p.shape))}]" for p in module["main"].params]


def _compile(module: tvm.IRModule, request: BuildRequest) -> bytes:
    compiled = tvm.tirx.build(module, target=request.target)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.so")
        compiled.export_library(path, workspace_dir=folder, cc=request.linker)
        return path.read_bytes()
