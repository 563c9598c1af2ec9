"""Compiles traces into shared libraries."""

from contextlib import suppress
from functools import partial

import tvm

from tunefleet.compiler import reference, traces
from tunefleet.compiler.cuda import defaults, libraries
from tunefleet.compiler.ir import load_module
from tunefleet.compiler.libraries import link
from tunefleet.compiler.packing import split_off_packing
from tunefleet.kernel import SUBMITTED_ENTRY, WIDENED_ENTRY, Argument, Library
from tunefleet.steps import BuildRequest


def build_candidate(request: BuildRequest) -> Library:
    module, is_default = load_module(request.module_json), not request.trace[0]
    if not is_default:
        scheduled = traces.replay(module, request.trace).mod
        if (changed := _parameters(scheduled)) != _parameters(module):
            raise ValueError(
                f"the trace changes the function's parameters from {_parameters(module)} "
                f"to {changed}; copy a parameter with cache_read before changing its layout"
            )
        module = scheduled
    if request.cuda is not None:
        module = defaults.default_schedule(module, request.target).mod if is_default else module
        lower = partial(tvm.tirx.build, module, target=request.target)
        return Library(
            libraries.build_library(lower, request.target, request.cuda, request.linker, is_default)
        )
    packed: tuple[Argument, ...] = ()
    if request.constants:
        module, packed = split_off_packing(module, request.constants)
    return Library(link(tvm.tirx.build(module, target=request.target), request.linker), packed)


def build_reference(request: BuildRequest) -> Library:
    if request.cuda is not None:
        return _reference_for_gpu(request)
    module = reference.schedule_simply(reference.widen(request.module_json))
    return Library(link(tvm.tirx.build(module, target=request.target), request.linker))


def _reference_for_gpu(request: BuildRequest) -> Library:
    """For the GPU's host. The default runs on the GPU, so it cannot stand in for the reference."""

    def build(**modules: tvm.IRModule) -> Library:
        entries = {
            name: reference.schedule_simply(reference.unbind(module))["main"].with_attr(
                "global_symbol", name
            )
            for name, module in modules.items()
        }
        built = tvm.tirx.build(tvm.IRModule(entries), target=request.target["host"])
        return Library(link(built, request.linker))

    submitted = {SUBMITTED_ENTRY: tvm.ir.load_json(request.module_json)}
    with suppress(Exception):
        return build(**submitted, **{WIDENED_ENTRY: reference.widen(request.module_json)})
    return build(**submitted)


def _parameters(module: tvm.IRModule) -> list[str]:
    return [f"{p.dtype}[{', '.join(map(str, p.shape))}]" for p in module["main"].params]
