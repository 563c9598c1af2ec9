"""Reads a model as the first release stored it: a Relax module with its weights inside."""

from collections.abc import Sequence
from typing import Any

import tvm
from tvm import relax
from tvm_ffi.serialization import from_json_graph_str

from tunefleet.compiler import bindings
from tunefleet.compiler.host_tensors import as_array
from tunefleet.core.model_plan import WEIGHTS, Implementation, Layout, Plan, Site
from tunefleet.models.primitives import winograd
from tunefleet.protocol.steps import ModelChoice

_SITE = "site"


def module_for(choice: ModelChoice) -> tvm.IRModule:
    """Each call site has its implementation, with the layouts that it reads."""
    # Not `tvm.ir.load_json`, which first spends as long again on formats older than ours.
    module = from_json_graph_str(choice.module_json.decode())
    return bindings.rewrite_bindings(module, _Sites(module, choice.plan, choice.choices).replace)


class _Sites:
    def __init__(self, module: tvm.IRModule, plan: Plan, choices: Sequence[int]) -> None:
        self._module, self._plan, self._choices = module, plan, choices
        self._held: dict[int, dict[Layout, Any]] = {}

    def replace(self, builder: relax.BlockBuilder, binding: Any) -> Any:
        call = binding.value
        if bindings.operator_of(call) != "call_dps_packed":
            return None
        if not (name := str(call.args[0].global_symbol)).startswith(_SITE):
            return None
        number = int(name.removeprefix(_SITE))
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
            weights = winograd.transform_weights(as_array(given[WEIGHTS].value), tile)
            arguments[WEIGHTS] = relax.const(weights)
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
