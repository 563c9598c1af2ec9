"""Lowers a Relax model to kernels, leaving open which implementation each call site gets.

Each site is a call of a function named `site<number>` that does not exist: `assembly` replaces it.
"""

import itertools
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np
import tvm
import tvm_ffi
from tvm import relax, s_tir, tirx

from tunefleet.compiler import bindings
from tunefleet.core import dtypes
from tunefleet.core.model_plan import Implementation, Layout, Plan, Site
from tunefleet.models import fallbacks, kernels
from tunefleet.models.fusion import Group, group_nodes
from tunefleet.models.graph import Graph, Tensor, read_graph
from tunefleet.models.variants import has_two_layouts, plausible_variants
from tunefleet.models.weights import WeightsFile

SITE = "site"

_GUESSED_FLOPS = 5e10
_GUESSED_BYTES_PER_S = 1e10


@dataclass
class Kernel:
    name: str
    function: tirx.PrimFunc
    constants: tuple[int, ...] = ()
    calls: int = 0
    """If it is chosen wherever it can be."""
    rivals: str = ""
    """Equal for the implementations of one operator."""


@dataclass(frozen=True)
class Lowered:
    module: tvm.IRModule
    plan: Plan
    kernels: list[Kernel]


def lower(module: tvm.IRModule, weights: WeightsFile) -> Lowered:
    """`weights` takes those that a kernel wants in another order."""
    module = relax.transform.DeadCodeElimination()(relax.transform.CanonicalizeBindings()(module))
    graph = read_graph(module["main"])
    groups = group_nodes(graph)
    planner = _Planner(groups)
    sites = tuple(planner.site(*pair) for pair in plausible_variants(groups).items())
    changes = planner.layout_changes(sites)

    module = _call_sites(module, graph, groups, weights)
    # A reshape that stays one costs nothing when the model runs.
    module = relax.transform.LegalizeOps(fallbacks.legalizations(), skip_ops=["relax.reshape"])(
        module
    )
    # It fails on some shapes that vary, and then those constants are computed at each run.
    with suppress(Exception):
        module = relax.transform.FoldConstant()(module)
    module = relax.transform.DeadCodeElimination()(module)
    others = Counter(bindings.kernel_calls(module))
    every = [Kernel(name, module[name], (), calls, name) for name, calls in others.items()]
    for kernel in planner.kernels:
        bindings.add_kernel(module, kernel.name, kernel.function)
    every += planner.kernels
    guessed_s = {kernel.name: _guess_s(kernel.function) for kernel in every}
    plan = Plan(sites=sites, layout_changes=changes, other_calls=others, guessed_s=guessed_s)
    return Lowered(module, plan, every)


class _Planner:
    def __init__(self, groups: list[Group]) -> None:
        self.kernels: list[Kernel] = []
        self._numbers: dict[Tensor, int] = {}
        self._by_hash: dict[int, list[Kernel]] = {}
        self._grouped = {node for group in groups for node in group.nodes}

    def site(self, group: Group, variants: list[kernels.Variant]) -> Site:
        constants = tuple(n for n, x in enumerate(group.inputs) if x.constant is not None)
        written = [
            self._kernel(kernels.kernel_name(group, v), kernels.write_kernel(group, v), constants)
            for v in variants
        ]
        for kernel in written:
            kernel.rivals = kernel.rivals or written[0].rivals or written[0].name
        output = group.output
        return Site(
            inputs=tuple(map(self._number, group.inputs)),
            output=self._number(output),
            implementations=tuple(
                Implementation(
                    kernel=kernel.name,
                    reads=v.reads,
                    writes=v.writes,
                    winograd_tile=v.winograd_tile,
                )
                for kernel, v in zip(written, variants, strict=True)
            ),
            needed_plain=output.escapes or not self._grouped.issuperset(output.users),
        )

    def layout_changes(self, sites: tuple[Site, ...]) -> dict[int, dict[Layout, str]]:
        """Each that some choice of implementations could need."""
        written = {s.output: {one.writes for one in s.implementations} for s in sites}
        wanted = {(s.output, "plain") for s in sites if s.needed_plain}
        for site in sites:
            for one in site.implementations:
                wanted.update(zip(site.inputs, one.reads, strict=True))
        changes: dict[int, dict[Layout, str]] = {}
        for (tensor, number), layout in itertools.product(self._numbers.items(), get_args(Layout)):
            may_lack = written.get(number, {"plain"}) != {layout}
            if has_two_layouts(tensor) and (number, layout) in wanted and may_lack:
                name = f"to_{layout}_{'x'.join(map(str, tensor.shape))}"
                kernel = self._kernel(name, kernels.write_layout_change(tensor, layout), ())
                kernel.rivals = kernel.name
                changes.setdefault(number, {})[layout] = kernel.name
        return changes

    def _number(self, tensor: Tensor) -> int:
        return self._numbers.setdefault(tensor, len(self._numbers))

    def _kernel(self, name: str, function: tirx.PrimFunc, constants: tuple[int, ...]) -> Kernel:
        function = function.without_attr("global_symbol")
        alike = self._by_hash.setdefault(tvm_ffi.structural_hash(function), [])
        for kernel in alike:
            if kernel.constants == constants and tvm_ffi.structural_equal(
                kernel.function, function
            ):
                break
        else:
            taken = {kernel.name for kernel in self.kernels}
            names = itertools.chain([name], (f"{name}_{n}" for n in itertools.count(2)))
            kernel = Kernel(next(n for n in names if n not in taken), function, constants)
            alike.append(kernel)
            self.kernels.append(kernel)
        kernel.calls += 1
        return kernel


def _call_sites(
    module: tvm.IRModule, graph: Graph, groups: list[Group], weights: WeightsFile
) -> tvm.IRModule:
    grouped = {node for group in groups for node in group.nodes}
    values: dict[Any, Any] = {
        x.var: weights.constant(x.constant)
        for x in graph.folded
        if x.constant is not None and (x.escapes or not grouped.issuperset(x.users))
    }
    for node in graph.nodes:
        if node.operator == "reshape":
            values[node.output.var] = relax.op.reshape(node.inputs[0].var, node.output.shape)
    for number, group in enumerate(groups):
        stored = [x.constant for x in group.inputs]
        if group.core and group.core.operator == "nn.conv2d":
            stored[kernels.WEIGHTS] = kernels.stored_weights(group.inputs[kernels.WEIGHTS])
        arguments = [
            x.var if array is None else weights.constant(array)
            for x, array in zip(group.inputs, stored, strict=True)
        ]
        output = group.output.var
        values[output] = relax.call_dps_packed(f"{SITE}{number}", arguments, output.ty)
    return bindings.rewrite_bindings(module, lambda _, binding: values.get(binding.var))


def _guess_s(function: tirx.PrimFunc) -> float:
    try:
        flops = s_tir.analysis.estimate_tir_flops(function.body)
        sizes = [
            np.prod([*map(int, p.shape), dtypes.item_size(str(p.dtype))]) for p in function.params
        ]
    except Exception:
        return 0.0
    return float(max(flops, 0) / _GUESSED_FLOPS + sum(sizes) / _GUESSED_BYTES_PER_S)
