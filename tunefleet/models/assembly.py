"""Gives each call site its implementation, each kernel its schedule, and builds the library."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import tvm
from tvm import relax, tirx

from tunefleet.compiler import bindings, packing, traces
from tunefleet.compiler.cuda import defaults, libraries
from tunefleet.compiler.libraries import link
from tunefleet.core.libraries import PACK_ENTRY, PACKED_ENTRY
from tunefleet.core.model_plan import Implementation, Layout, Plan, Site
from tunefleet.models import winograd
from tunefleet.models.kernels import WEIGHTS
from tunefleet.models.lowering import SITE
from tunefleet.protocol.steps import BuildRequest, ModelBuild, ModelChoice


def write_lowered(choice: ModelChoice) -> bytes:
    """The module that the exported records match."""
    return str(tvm.ir.save_json(_resolve(choice))).encode()


def build_model(request: ModelBuild) -> bytes:
    # Packing runs here, and TVM's threads would take cores that this worker was not given.
    os.environ.update(TVM_NUM_THREADS="1", TVM_BIND_THREADS="0")
    module, target = _resolve(request.choice), tvm.target.Target(request.target)
    if request.cuda is None:
        return link(tvm.compile(_schedule(module, request.kernels), target=target), request.linker)
    # A GPU's default pipeline would fuse and schedule the kernels again.
    pipeline = relax.get_pipeline("default_build")
    lower = partial(relax.build, _schedule_for_gpu(module, request), target, None, pipeline)
    return libraries.build_library(lower, request.target, request.cuda, request.linker)


def _resolve(choice: ModelChoice) -> tvm.IRModule:
    module = tvm.ir.load_json(choice.module_json.decode())
    return bindings.rewrite_bindings(module, _Sites(module, choice.plan, choice.choices).replace)


class _Sites:
    def __init__(self, module: tvm.IRModule, plan: Plan, choices: Sequence[int]) -> None:
        self._module, self._plan, self._choices = module, plan, choices
        self._held: dict[int, dict[Layout, Any]] = {}

    def replace(self, builder: relax.BlockBuilder, binding: Any) -> Any:
        call = binding.value
        if bindings.operator_of(call) != "call_dps_packed":
            return None
        if not (name := str(call.args[0].global_symbol)).startswith(SITE):
            return None
        number = int(name.removeprefix(SITE))
        site = self._plan.sites[number]
        chosen = site.implementations[self._choices[number]]
        arguments = self._arguments(builder, site, chosen, list(call.args[1].fields))
        result = self._call(builder, chosen.kernel, arguments)
        self._held[site.output] = {chosen.writes: result}
        # Unless it is needed, only sites read the tensor, and they go by what is held.
        plain = self._in_layout(builder, site.output, "plain") if site.needed_plain else result
        return _reshaped(plain, _shape_of(binding.var))

    def _arguments(
        self, builder: relax.BlockBuilder, site: Site, chosen: Implementation, given: list[Any]
    ) -> list[Any]:
        for tensor, value in zip(site.inputs, given, strict=True):
            self._held.setdefault(tensor, {"plain": value})
        arguments = [
            value if isinstance(value, tvm.ir.GenericConst) else self._in_layout(builder, *wanted)
            for value, wanted in zip(
                given, zip(site.inputs, chosen.reads, strict=True), strict=True
            )
        ]
        if tile := chosen.winograd_tile:
            weights = given[WEIGHTS].value.numpy()
            arguments[WEIGHTS] = relax.const(winograd.transform_weights(weights, tile))
        return arguments

    def _in_layout(self, builder: relax.BlockBuilder, tensor: int, layout: Layout) -> Any:
        held = self._held[tensor]
        if layout not in held:
            (other,) = held.values()
            change = self._plan.layout_changes.get(tensor, {}).get(layout)
            held[layout] = self._call(builder, change, [other]) if change else other
        return held[layout]

    def _call(self, builder: relax.BlockBuilder, kernel: str, arguments: list[Any]) -> Any:
        *inputs, output = self._module[kernel].params
        shaped = [
            builder.normalize(_reshaped(argument, tuple(map(int, parameter.shape))))
            for argument, parameter in zip(arguments, inputs, strict=True)
        ]
        kind = relax.TensorType(tuple(map(int, output.shape)), str(output.dtype))
        return builder.emit(relax.call_tir(self._module.get_global_var(kernel), shaped, kind))


def _shape_of(value: Any) -> tuple[int, ...]:
    return tuple(map(int, value.ty.shape.values))


def _reshaped(value: Any, shape: tuple[int, ...]) -> Any:
    return value if _shape_of(value) == shape else relax.op.reshape(value, shape)


def _schedule_for_gpu(module: tvm.IRModule, request: ModelBuild) -> tvm.IRModule:
    for name in set(bindings.kernel_calls(module)):
        if (kernel := request.kernels.get(name)) and kernel.trace[0]:
            schedule = traces.replay(tvm.ir.load_json(kernel.module_json), kernel.trace)
        else:
            try:
                alone = tvm.IRModule({"main": module[name].with_attr("global_symbol", "main")})
                schedule = defaults.default_schedule(alone, request.target)
            except ValueError:
                raise ValueError(f"dlight has no GPU schedule for its kernel {name}") from None
        module[name] = schedule.mod["main"].without_attr("global_symbol")
    return module


def _schedule(module: tvm.IRModule, kernels: Mapping[str, BuildRequest]) -> tvm.IRModule:
    packers: dict[str, _Packer] = {}
    for name in set(bindings.kernel_calls(module)) & kernels.keys():
        request = kernels[name]
        scheduled = traces.replay(tvm.ir.load_json(request.module_json), request.trace).mod
        split, packed = packing.split_off_packing(scheduled, request.constants)
        if packed:
            packers[name] = _Packer(split, request.constants, len(packed))
            bindings.add_kernel(module, f"{name}_packed", packers[name].function)
        else:
            module[name] = scheduled["main"].without_attr("global_symbol")

    def pass_packed(_: relax.BlockBuilder, binding: Any) -> Any:
        call = binding.value
        if (name := bindings.kernel_called(call)) not in packers:
            return None
        arguments = packers[name].arguments(list(call.args[1].fields))
        return relax.call_tir(module.get_global_var(f"{name}_packed"), arguments, call.ty)

    return bindings.rewrite_bindings(module, pass_packed)


class _Packer:
    """Packs each call's weights now, so that the library holds only what its kernel reads."""

    def __init__(self, split: tvm.IRModule, constants: Sequence[int], count: int) -> None:
        entry = split[PACKED_ENTRY]
        *inputs, output = entry.params[:-count]
        read = packing.read_by(entry.body)
        self._constants, self._packed = constants, entry.params[-count:]
        self._kept = [n for n, parameter in enumerate(inputs) if parameter in read]
        parameters = [*(inputs[n] for n in self._kept), *self._packed, output]
        self.function = tirx.PrimFunc(parameters, entry.body, entry.ret_type, entry.attrs)
        # For this host, which may not be able to run the device's code.
        self._pack = tvm.tirx.build(split[PACK_ENTRY], target="llvm")

    def arguments(self, given: list[Any]) -> list[Any]:
        packed = [tvm.runtime.empty(tuple(map(int, b.shape)), str(b.dtype)) for b in self._packed]
        self._pack(*(given[n].value for n in self._constants), *packed)
        return [*(given[n] for n in self._kept), *map(relax.const, packed)]
