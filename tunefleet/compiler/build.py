"""Compiles traces into shared libraries."""

from contextlib import suppress
from functools import partial

import tvm

from tunefleet.compiler import reference, traces
from tunefleet.compiler.cuda import defaults, libraries
from tunefleet.compiler.extensions import supplied
from tunefleet.compiler.ir import load_module
from tunefleet.compiler.libraries import compile_module, link
from tunefleet.compiler.packing import split_off_packing
from tunefleet.core.libraries import SUBMITTED_ENTRY, WIDENED_ENTRY, Library
from tunefleet.core.signatures import Argument
from tunefleet.protocol.steps import BuildRequest


def build_candidate(request: BuildRequest) -> Library:
    module, is_default = load_module(request.module_json), not request.trace[0]
    if not is_default:
        scheduled = traces.scheduled(module, request.trace)
        if (changed := _parameters(scheduled)) != _parameters(module):
            raise ValueError(
                f"the trace changes the function's parameters from {_parameters(module)} "
                f"to {changed}; copy a parameter with cache_read before changing its layout"
            )
        module = scheduled
    elif request.cuda is not None:
        module = defaults.default_schedule(module, request.target).mod
    packed: tuple[Argument, ...] = ()
    if request.constants:
        module, packed = split_off_packing(module, request.constants, request.cuda is not None)
    lower = partial(compile_module, module, request.target)
    if request.cuda is None:
        return Library(link(lower(), request.linker), packed)
    built = libraries.build_library(lower, request.target, request.cuda, request.linker, is_default)
    return built._replace(packed=packed)


def build_reference(request: BuildRequest) -> Library:
    """Never through a plugin's build functions, whose work it is there to check."""
    if request.cuda is not None or request.is_rivals or request.is_heavy or supplied.hooks:
        return _whole_reference(request)
    return _build_entries(request, main=reference.widen(request.module_json))


def _whole_reference(request: BuildRequest) -> Library:
    """With the function as submitted too, since this task's default is something else, or slow."""
    submitted = {SUBMITTED_ENTRY: tvm.ir.load_json(request.module_json)}
    with suppress(Exception):
        widened = {WIDENED_ENTRY: reference.widen(request.module_json)}
        return _build_entries(request, **submitted, **widened)
    return _build_entries(request, **submitted)


def _build_entries(request: BuildRequest, **modules: tvm.IRModule) -> Library:
    entries = {
        name: reference.schedule_simply(reference.unbind(module))["main"].with_attr(
            "global_symbol", name
        )
        for name, module in modules.items()
    }
    target = request.target["host"] if request.cuda else request.target
    built = compile_module(tvm.IRModule(entries), target, hooked=False)
    return Library(link(built, request.linker, hooked=False))


def _parameters(module: tvm.IRModule) -> list[str]:
    return [f"{p.dtype}[{', '.join(map(str, p.shape))}]" for p in module["main"].params]
