"""Builds a model's files from its lowered module, its weights and its compiled kernels."""

import os
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import tvm
from pydantic import TypeAdapter
from tvm import relax, tirx

from tunefleet.compiler import bindings, traces
from tunefleet.compiler.cuda import defaults, libraries
from tunefleet.compiler.host_tensors import as_array
from tunefleet.compiler.objects import write_object
from tunefleet.core import model_files
from tunefleet.core.libraries import PACK_ENTRY
from tunefleet.core.model_interface import Interface, Port
from tunefleet.core.model_plan import CompiledKernel, KernelCall
from tunefleet.models import guards, landmarks, sites, stock_forms
from tunefleet.models.weights import WeightsFile, detach
from tunefleet.protocol.steps import Extents, ModelBuild
from tunefleet.session_library.linking import link_session


def build_model(request: ModelBuild) -> dict[str, Extents]:
    """By name, the files that it wrote beside the model's weights."""
    # Packing runs here, and TVM's threads would take cores that this worker was not given.
    os.environ.update(TVM_NUM_THREADS="1", TVM_BIND_THREADS="0")
    module, folder = sites.resolve(request.choice), request.choice.weights.parent
    if request.cuda is not None:
        scheduled = _schedule_for_gpu(guards.unguarded(module), request)
        # A GPU's default pipeline would fuse and schedule the kernels again.
        lower = partial(
            relax.build, scheduled, tvm.target.Target(request.target), None, _pipeline()
        )
        library = libraries.build_library(lower, request.target, request.cuda, request.linker)
        (folder / model_files.STOCK_LIBRARY).write_bytes(library)
        return {model_files.STOCK_LIBRARY: []}

    calls = _calls_in(module, request.choice.plan.values)
    objects = {k.symbol: folder / f"{k.symbol}.o" for k in request.compiled.values()}
    for kernel in request.compiled.values():
        objects[kernel.symbol].write_bytes(kernel.code)
    files: dict[str, Extents] = {}
    with WeightsFile(folder / model_files.SESSION_WEIGHTS) as weights:
        module = _call_compiled(module, request.compiled, weights, folder)
        detached, placed = detach(module, weights)
    outputs = request.choice.plan.outputs
    with ThreadPoolExecutor(1) as beside:
        stock = None
        if request.for_stock or not outputs:
            stock = stock_forms.link_library(module, [*objects.values()], request, beside)
        if outputs:
            interface = Interface(
                inputs=tuple(
                    Port(name=a.name, shape=a.shape, dtype=a.dtype) for a in request.arguments
                ),
                outputs=outputs,
                weights=tuple(placed),
                weights_bytes=weights.size,
                stamp=weights.stamp,
                metadata=request.choice.plan.metadata,
            )
            made = _link_session(detached, interface, [*objects.values()], request)
            listed = TypeAdapter(list[KernelCall]).dump_json(
                _as_linked(calls, made, request.compiled)
            )
            (folder / model_files.CALLS).write_bytes(listed)
            files = {model_files.SESSION_LIBRARY: [], model_files.CALLS: []}
            files[model_files.SESSION_WEIGHTS] = weights.extents
    return files | ({model_files.STOCK_LIBRARY: stock.result()} if stock else {})


def _pipeline() -> Any:
    return relax.get_pipeline("default_build")


def _link_session(
    module: tvm.IRModule, interface: Interface, objects: list[Path], request: ModelBuild
) -> list[str]:
    with tvm.target.Target(request.target):
        lowered = _pipeline()(module)
    path = request.choice.weights.with_name(model_files.SESSION_LIBRARY)
    if rest := {r: f for r, f in lowered.functions.items() if isinstance(f, tirx.PrimFunc)}:
        objects.append(write_object(tvm.IRModule(rest), request.target, path.with_name("rest.o")))
    return link_session(lowered, interface, objects, request.target, request.linker, path)


def _calls_in(module: tvm.IRModule, values: Sequence[str]) -> list[KernelCall]:
    calls = []
    for binding in bindings.bindings_of(module["main"]):
        if kernel := bindings.kernel_called(binding.value):
            number, layout = landmarks.read(str(binding.var.name)) or (None, "plain")
            is_one = number is not None and isinstance(binding.var.ty, relax.TensorType)
            value = values[number or 0] if is_one else None
            calls.append(KernelCall(kernel=kernel, value=value, layout=layout))
    return calls


def _as_linked(
    calls: list[KernelCall], symbols: list[str], compiled: Mapping[str, CompiledKernel]
) -> list[KernelCall]:
    """TVM's last passes keep the calls in order, but add some kernels and drop others."""
    by_symbol: dict[str, list[KernelCall]] = defaultdict(list)
    for call in reversed(calls):
        symbol = compiled[call.kernel].symbol if call.kernel in compiled else call.kernel
        by_symbol[symbol].append(call)
    intact = {name for name, count in Counter(symbols).items() if len(by_symbol[name]) == count}
    return [by_symbol[n].pop() if n in intact else KernelCall(kernel=n) for n in symbols]


def _call_compiled(
    module: tvm.IRModule, compiled: Mapping[str, CompiledKernel], weights: WeightsFile, folder: Path
) -> tvm.IRModule:
    """Each call's weights are packed now, so that the files hold only what the kernels read."""
    packers = {}
    for kernel in {k.symbol: k for k in compiled.values() if k.packed}.values():
        (path := folder / f"pack_{kernel.symbol}.so").write_bytes(kernel.packer)
        packers[kernel.symbol] = tvm.runtime.load_module(str(path))[PACK_ENTRY]

    def call_by_symbol(_: relax.BlockBuilder, binding: Any) -> Any:
        call = binding.value
        if (kernel := compiled.get(bindings.kernel_called(call) or "")) is None:
            return None
        given = list(call.args[1].fields)
        packed = [tvm.runtime.empty(tensor.shape, tensor.dtype) for tensor in kernel.packed]
        if packed:
            packers[kernel.symbol](*(given[n].value for n in kernel.constants), *packed)
        arguments = [
            *(given[n] for n in kernel.kept),
            *(weights.store(as_array(t)) for t in packed),
        ]
        return relax.call_dps_packed(kernel.symbol, arguments, call.ty)

    return bindings.rewrite_bindings(module, call_by_symbol)


def _schedule_for_gpu(module: tvm.IRModule, request: ModelBuild) -> tvm.IRModule:
    for name in set(bindings.kernel_calls(module)):
        if (kernel := request.scheduled.get(name)) and kernel.trace[0]:
            schedule = traces.replay(tvm.ir.load_json(kernel.module_json), kernel.trace)
        else:
            try:
                alone = tvm.IRModule({"main": module[name].with_attr("global_symbol", "main")})
                schedule = defaults.default_schedule(alone, request.target)
            except ValueError:
                raise ValueError(f"dlight has no GPU schedule for its kernel {name}") from None
        module[name] = schedule.mod["main"].without_attr("global_symbol")
    return module
