"""Writes one implementation of a group as a TIR function."""

import functools
from dataclasses import dataclass
from typing import Literal

from tvm import te, tirx

from tunefleet.core.model_plan import Layout
from tunefleet.core.tensors import Array
from tunefleet.models import elementwise, reductions, windows, winograd
from tunefleet.models.formulas import Formula, Stages, Storage
from tunefleet.models.fusion import Group
from tunefleet.models.graph import Node, Tensor, axes_of

Algorithm = Literal["direct", "im2col", "winograd"]

WEIGHTS = 1
"""The position of a convolution's weights among its kernel's parameters."""

_MOST_REPEATED_LOADS = 2
_MOST_REPEATED_IN_AN_EPILOGUE = 32
_MOST_COPIES = 32
_LONGEST_NAME = 4


@dataclass(frozen=True)
class Variant:
    reads: tuple[Layout, ...]
    writes: Layout
    algorithm: Algorithm | None = None
    winograd_tile: int = 0


def write_kernel(group: Group, variant: Variant) -> tirx.PrimFunc:
    flat = variant.algorithm == "im2col"
    stages = Stages(variant.writes if group.core else _main_layout(variant), flat)
    parameters: list[te.Tensor] = []
    formulas: dict[Tensor, Formula] = {}
    copies: dict[Tensor, int] = {}
    for position, (tensor, layout) in enumerate(zip(group.inputs, variant.reads, strict=True)):
        storage = Storage.of(tensor.shape, layout, flat)
        extents = storage.extents
        if variant.algorithm and position == WEIGHTS:
            extents = stored_weights(tensor).shape
            if variant.winograd_tile:
                extents = winograd.weights_shape(extents, variant.winograd_tile)
        parameters.append(te.placeholder(extents, tensor.dtype, f"x{position}"))
        formulas[tensor] = storage.read(parameters[-1])
    for node in group.nodes:
        inputs = [formulas.get(tensor) or _number(tensor) for tensor in node.inputs]
        if node is group.core and variant.algorithm:
            result = _convolve(node, inputs[0], parameters[WEIGHTS], stages, variant)
        else:
            result = _apply(node, inputs, stages, group)
        # A formula is written out once for each use, which could double it at every step.
        most = _MOST_REPEATED_IN_AN_EPILOGUE if group.core else _MOST_REPEATED_LOADS
        copied = elementwise.copies_of_operand(node) * max(copies.get(x, 1) for x in node.inputs)
        is_large = copied > _MOST_COPIES or (len(node.output.users) > 1 and result.loads > most)
        if is_large and node is not group.nodes[-1]:
            result = stages.store("reused", result)
        formulas[node.output], copies[node.output] = result, 1 if result.is_stored else copied
    storage = Storage.of(group.output.shape, variant.writes, flat)
    return te.create_prim_func([*parameters, stages.write("y", formulas[group.output], storage)])


def write_layout_change(tensor: Tensor, layout: Layout) -> tirx.PrimFunc:
    source = Storage.of(tensor.shape, "plain" if layout == "channels_last" else "channels_last")
    x = te.placeholder(source.extents, tensor.dtype, "x0")
    return te.create_prim_func(
        [x, Stages(layout).write("y", source.read(x), Storage.of(tensor.shape, layout))]
    )


def stored_weights(weights: Tensor) -> Array:
    assert weights.constant is not None
    return weights.constant.transpose(2, 3, 1, 0)


def kernel_name(group: Group, variant: Variant) -> str:
    """Such as `conv3x3_winograd_add_relu_1x64x56x56`."""
    nodes = [node for node in group.nodes if node.operator != "permute_dims"] or group.nodes
    words = list(dict.fromkeys(node.operator.removeprefix("nn.") for node in nodes))[:_LONGEST_NAME]
    if group.core and variant.algorithm:
        size = "x".join(map(str, group.core.inputs[WEIGHTS].shape[2:]))
        words[0] = f"conv{size}_{variant.algorithm}"
        words += ["nchw"] * (variant.writes == "plain")
    return "_".join([*words, "x".join(map(str, group.output.shape))])


def _main_layout(variant: Variant) -> Layout:
    return "channels_last" if "channels_last" in (*variant.reads, variant.writes) else "plain"


def _number(tensor: Tensor) -> Formula:
    assert tensor.constant is not None
    value = tirx.const(tensor.constant.item(), tensor.dtype)
    return Formula(tensor.shape, tensor.dtype, lambda _: value, loads=0, is_stored=True)


def _convolve(
    node: Node, image: Formula, weights: te.Tensor, stages: Stages, variant: Variant
) -> Formula:
    write = windows.im2col if variant.algorithm == "im2col" else windows.direct
    if variant.winograd_tile:
        write = functools.partial(winograd.convolve, tile=variant.winograd_tile)
    return write(node, image, weights, stages)


def _apply(node: Node, inputs: list[Formula], stages: Stages, group: Group) -> Formula:
    if node.operator == "matmul":
        last = group.nodes[-1]
        is_transposed = last.operator == "permute_dims"
        order = axes_of(last) if is_transposed else tuple(range(len(node.output.shape)))
        return reductions.matmul(node, inputs, stages, order)
    if node is group.core:
        return windows.pool(node, inputs, stages)
    if elementwise.is_elementwise(node):
        return elementwise.elementwise(node, inputs, stages)
    if elementwise.is_movement(node):
        return elementwise.movement(node, inputs, stages)
    return reductions.reduction(node, inputs, stages)
