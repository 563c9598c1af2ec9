"""Writes one implementation of a group as a TIR function."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from tvm import te, tirx

from tunefleet.compiler.ir import find_all
from tunefleet.core.byte_runs import run_weights
from tunefleet.core.model_plan import WEIGHTS, Layout
from tunefleet.core.model_program import IS_ATTENTION, Writer
from tunefleet.core.tensors import Array
from tunefleet.models import precision, sizes
from tunefleet.models.formulas import (
    VARIABLES,
    Formula,
    Stages,
    Storage,
    converted,
    rounded,
    term,
    working_type,
)
from tunefleet.models.fusion import Group
from tunefleet.models.graph import Computed, Offer, Tensor
from tunefleet.models.integer_operands import IntegerOperands
from tunefleet.models.primitives import winograd
from tunefleet.models.primitives.movement import axes_of
from tunefleet.models.primitives.windows import Convolution
from tunefleet.models.sizes import Atom, Shape

Algorithm = Literal["direct", "im2col", "winograd"]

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
    offer: Offer | None = None
    """How the core rounds its operands, if it does."""
    operand_type: str | None = None
    """What the core multiplies, if that is not its input's type."""
    rounded_weights: tuple[int, ...] = ()
    writer: Writer | None = None


@dataclass(frozen=True)
class Kernel:
    """Its function takes tensors of these shapes, and then these sizes."""

    stem: str
    output: Shape
    """Names it, together with the stem."""
    function: tirx.PrimFunc
    shapes: Sequence[Shape]
    atoms: Sequence[Atom] = ()
    writer: Writer | None = None
    own_constants: Mapping[int, Array] = field(default_factory=dict)
    """By place, what it takes in place of the group's inputs, or after them."""


def write_kernel(group: Group, variant: Variant) -> Kernel:
    flat = variant.algorithm == "im2col"
    stages = Stages(variant.writes if group.core else _main_layout(variant), flat)
    if group.attention and not group.attention.for_cpu:
        stages.facts[IS_ATTENTION] = True
    elif group.attention:
        stages.facts["order"] = axes_of(group.output) or tuple(range(group.output.rank))
    elif group.core and group.core.kind == "matmul":
        stages.order_of_sums = axes_of(group.output)
    inputs = group.inputs
    storages = [Storage.of(x.shape, k, flat) for x, k in zip(inputs, variant.reads, strict=True)]
    types = ["bfloat16" if n in variant.rounded_weights else x.dtype for n, x in enumerate(inputs)]
    integers, own = _integer_operands(group, variant)
    if variant.writer == "bytes":
        own = _with_run_weights(group, own)
    for place, array in own.items():
        types[place : place + 1] = [str(array.dtype)]
        storages[place : place + 1] = [Storage.of(array.shape, "plain")]
    if tile := variant.winograd_tile:
        shape = winograd.weights_shape(storages[WEIGHTS].shape, tile)
        storages[WEIGHTS] = Storage.of(shape, "plain")
    parameters = [_parameter(storages[n], dtype, n) for n, dtype in enumerate(types)]
    others = [storages[n].read(parameters[n]) for n in range(len(inputs), len(types))]
    formulas = {x: storages[n].read(parameters[n]) for n, x in enumerate(inputs)}
    copies: dict[Tensor, int] = {}
    rounds = variant.operand_type == "bfloat16"
    unrounded = {x for n, x in enumerate(inputs) if types[n] != "bfloat16"}
    unrounded = unrounded if rounds and not group.attention else set()
    for node in group.nodes:
        operands = [formulas.get(x) or _number(x) for x in node.inputs]
        for n, x in enumerate(node.inputs):
            if x in unrounded:
                is_image = n == 0 and variant.algorithm
                operands[n] = (
                    rounded(operands[n]) if is_image else _factor(rounded(operands[n]), stages)
                )
        unrounded = set() if node is group.core else unrounded
        if names := _names_of_operands(group, node):
            operands = [*map(rounded, operands)] if rounds else operands
            operands = _of_attention(group, node, dict(zip(names, operands, strict=True)), stages)
        if integers and node is group.core:
            steps, stages.sum_type = integers.input(operands[0], others), "int32"
            operands[0] = steps if variant.algorithm else _factor(steps, stages)
            result = integers.result(_apply(node, operands, stages, variant, integers.zero), others)
        else:
            result = _apply(node, operands, stages, variant)
        # A formula is written out once for each use, which could double it at every step.
        most = _MOST_REPEATED_IN_AN_EPILOGUE if group.core else _MOST_REPEATED_LOADS
        copied = node.copies * max((copies.get(x, 1) for x in node.inputs), default=1)
        is_large = copied > _MOST_COPIES or (len(node.output.users) > 1 and result.loads > most)
        if is_large and node is not group.nodes[-1]:
            result = stages.store("reused", result)
        formulas[node.output], copies[node.output] = result, 1 if result.is_stored else copied
    output = group.output
    storages.append(Storage.of(output.shape, variant.writes, flat))
    parameters.append(stages.write("y", converted(formulas[output], output.dtype), storages[-1]))
    kernel = _kernel(_stem(group, variant), output.shape, parameters, storages)
    function = kernel.function.with_attr(stages.facts) if stages.facts else kernel.function
    return replace(kernel, function=function, writer=variant.writer, own_constants=own)


def _integer_operands(
    group: Group, variant: Variant
) -> tuple[IntegerOperands | None, dict[int, Array]]:
    """With the constants that it takes, by place."""
    if variant.operand_type in (None, "bfloat16"):
        return None, {}
    steps, place = variant.offer.steps if variant.offer else None, precision.weights_place(group)
    assert variant.operand_type and place is not None
    integers = IntegerOperands(variant.operand_type, steps, 1 if variant.algorithm else -1)
    given = group.inputs[place].constant
    assert given is not None
    weights, *others = integers.constants(given)
    return integers, {place: weights} | dict(enumerate(others, len(group.inputs)))


def _with_run_weights(group: Group, own: dict[int, Array]) -> dict[int, Array]:
    """Only the writer reads them, in place of the function's own."""
    weights = own.get(WEIGHTS, group.inputs[WEIGHTS].constant)
    assert weights is not None
    first = max(len(group.inputs) - 1, *own, 0) + 1
    return own | dict(enumerate(run_weights(weights), first))


def _names_of_operands(group: Group, node: Computed) -> tuple[str, str] | None:
    """The writer of attention finds them by these."""
    if found := group.attention:
        return {found.scores: ("queries", "keys"), found.mix: ("shares", "values")}.get(node)
    return None


def _of_attention(
    group: Group, node: Computed, operands: dict[str, Formula], stages: Stages
) -> list[Formula]:
    assert group.attention
    if group.attention.for_cpu:
        return [stages.copy(*pair) for pair in operands.items()]
    stages.order_of_sums = axes_of(group.output) if node is group.attention.mix else None
    copies = []
    for name, operand in operands.items():
        *batch, rows, columns = range(len(operand.shape))
        # Each as it mostly lies in memory, and in the type that tensor cores can take.
        order = (*batch, columns, rows) if name == "keys" else (*batch, rows, columns)
        narrow = converted(operand, node.inputs[1].dtype)
        copies.append(stages.copy(name, narrow, Storage(operand.shape, order)))
    return copies


def write_layout_change(tensor: Tensor, layout: Layout) -> Kernel:
    source = Storage.of(tensor.shape, "plain" if layout == "channels_last" else "channels_last")
    target, x = Storage.of(tensor.shape, layout), _parameter(source, tensor.dtype, 0)
    y = Stages(layout).write("y", converted(source.read(x), tensor.dtype), target)
    return _kernel(f"to_{layout}", tensor.shape, [x, y], [source, target])


def _parameter(storage: Storage, dtype: str, position: int) -> te.Tensor:
    return te.placeholder(tuple(map(term, storage.extents)), dtype, f"x{position}")


def _kernel(stem: str, output: Shape, tensors: list[te.Tensor], storages: list[Storage]) -> Kernel:
    bare = te.create_prim_func(tensors).without_attr("global_symbol")
    shapes = [storage.extents for storage in storages]
    atoms = {atom: None for shape in shapes for size in shape for atom in sizes.atoms_of(size)}
    by_variable = {variable: atom for atom, variable in VARIABLES.items()}
    extents = (size for buffer in bare.body.block.alloc_buffers for size in buffer.shape)
    used = (variable for part in (bare.body, *extents) for variable in find_all(part, tirx.Var))
    atoms |= {by_variable[variable]: None for variable in used if variable in by_variable}
    parameters = [*bare.params, *(VARIABLES[atom] for atom in atoms)]
    function = tirx.PrimFunc(parameters, bare.body, bare.ret_type, bare.attrs)
    return Kernel(stem, output, function, shapes, [*atoms])


def _stem(group: Group, variant: Variant) -> str:
    """Such as `conv3x3_winograd_add_relu`."""
    if group.attention:
        return "attention_bf16" if variant.offer else "attention"
    nodes = [n for n in group.nodes if n.name not in ("transpose", "reshape")] or group.nodes
    words = list(dict.fromkeys(node.name for node in nodes))[:_LONGEST_NAME]
    if group.core and variant.algorithm:
        words[0] = f"conv{'x'.join(map(str, group.core.detail.window.size))}_{variant.algorithm}"
        words += ["nchw"] * (variant.writes == "plain")
    if variant.offer:
        words.append("int8" if variant.offer.steps else "bf16")
    return "_".join(words)


def _factor(operand: Formula, stages: Stages) -> Formula:
    """Rounded before any transpose. A convolution rounds its image as it pads or gathers it."""
    # The search cannot pad an operand that has a constant index, as a batch of one would be.
    long_axes = tuple(axis for axis, size in enumerate(operand.shape) if size != 1)
    return stages.store("rounded", operand, Storage(operand.shape, long_axes))


def _main_layout(variant: Variant) -> Layout:
    return "channels_last" if "channels_last" in (*variant.reads, variant.writes) else "plain"


def _number(tensor: Tensor) -> Formula:
    assert tensor.constant is not None
    dtype = working_type(tensor.dtype)
    value: Any = tirx.const(tensor.constant.astype(dtype).item(), dtype)
    return Formula(tensor.shape, dtype, lambda _: value, loads=0, is_stored=True)


def _apply(
    node: Computed, inputs: list[Formula], stages: Stages, variant: Variant, zero: int = 0
) -> Formula:
    if not isinstance(layer := node.detail, Convolution):
        return node.write(inputs, stages)
    if variant.winograd_tile:
        return winograd.convolve(layer, inputs[0], inputs[1], stages, variant.winograd_tile)
    if operand_type := variant.operand_type:
        layer = replace(
            layer, operand_type=operand_type, dtype=stages.sum_type or layer.dtype, zero=zero
        )
    convolve = layer.im2col if variant.algorithm == "im2col" else layer.direct
    return convolve(inputs[0], inputs[1], stages)
