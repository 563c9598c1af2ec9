"""Which of a model's matmuls and convolutions can round their operands, if it is asked to.

The check must round the same values in the user's own graph. So a product is rounded only if it is
a node of that graph, and is known there by the name of its result.
"""

import math
from collections.abc import Mapping

import numpy as np
import onnx

from tunefleet.core.dtypes import IN_A_WORD, LONGEST_SUM_OF_BYTES
from tunefleet.core.model_plan import WEIGHTS
from tunefleet.models import sizes
from tunefleet.models.fusion import Group
from tunefleet.models.graph import Computed, Tensor
from tunefleet.models.operators.source import Value
from tunefleet.models.primitives import caches
from tunefleet.models.primitives.windows import Convolution

_PRODUCTS = ("MatMul", "Gemm", "Conv", "ConvTranspose")
_SHORTEST_SUM = 8
_FEWEST_OUTPUTS = 3
_FEWEST_USES = 16
"""Of each value, where there are no weights. With fewer, rounding costs more than it saves."""
_FEWEST_WIDENED_ROWS = 8
"""With fewer, reading weights of twice the size costs more than it saves."""


def mark_products(graph: onnx.GraphProto, values: Mapping[str, Value]) -> None:
    """Equal nodes are computed once, so one product may get several names."""
    for node in graph.node:
        if node.op_type in _PRODUCTS and isinstance(result := values.get(node.output[0]), Tensor):
            while isinstance(step := result.producer, Computed) and step.inputs:
                if step.kind == "matmul" or isinstance(step.detail, Convolution):
                    step.may_round.append(node.output[0])
                    break
                result = step.inputs[0]


def gains_from_rounding(group: Group, has_dots: bool = False) -> bool:
    """`has_dots` says that kernels of bfloat16 are written for the device."""
    if (core := group.core) is None or {x.dtype for x in core.inputs} != {"float32"}:
        return False
    if group.writer or group.attention:
        return has_dots and _has_many_queries(group)
    if isinstance(layer := core.detail, Convolution):
        if has_dots and suits_words(group) and layer.groups == 1:
            return layer.depth > 1 and layer.depth * math.prod(layer.window.size) >= _SHORTEST_SUM
        return layer.groups == 1 and layer.depth >= _SHORTEST_SUM and layer.depth % 2 == 0
    if core.kind != "matmul" or sizes.usual(core.inputs[0].shape[-1]) < _SHORTEST_SUM:
        return False
    # The whole of a cache would be rounded again for each token.
    if any(map(caches.is_rows, group.inputs)):
        return False
    has_weights = any(operand.constant is not None for operand in core.inputs)
    return has_weights or min(map(sizes.usual, core.output.shape[-2:])) >= _FEWEST_USES


def _has_many_queries(group: Group) -> bool:
    """Whether it is attention whose two products are both nodes of the file, and has no cache."""
    if not (found := group.attention) or any(map(caches.is_rows, group.inputs)):
        return False
    is_wide = {x.dtype for x in found.mix.inputs} == {"float32"}
    is_long = min(map(sizes.usual, found.scores.output.shape[-2:])) >= _FEWEST_USES
    return bool(found.scores.may_round and found.mix.may_round) and is_wide and is_long


def can_take_bytes(group: Group, node: onnx.NodeProto, values: Mapping[str, Value]) -> bool:
    """For a group that gains from rounding, and the ONNX node of its product."""
    assert group.core
    x, weights = group.core.inputs
    if node.op_type == "ConvTranspose" or x.rank < 2:
        return False
    if weights.constant is None or x.constant is not None or weights_place(group) is None:
        return False
    is_whole = x is values.get(node.input[0]) and (node.op_type == "Conv" or weights.rank == 2)
    depth, columns = weights.constant.shape[-2:]
    return (
        is_whole
        and isinstance(given := values.get(node.input[1]), Tensor)
        and given.rank == weights.rank
        and depth % IN_A_WORD["int8"] == 0
        and weights.constant.size // columns <= LONGEST_SUM_OF_BYTES
        and bool(np.isfinite(weights.constant).all())
    )


def weights_place(group: Group) -> int | None:
    """Among its inputs, that of the core's second operand, if that can be changed ahead of time."""
    assert group.core
    places = (n for n in weights_of(group) if group.inputs[n] is group.core.inputs[1])
    return next(places, None)


def multiplies_bytes(group: Group) -> bool:
    """Unsigned ones by signed weights, and not in groups."""
    if (core := group.core) is None or [x.dtype for x in core.inputs] != ["uint8", "int8"]:
        return False
    is_grouped = isinstance(layer := core.detail, Convolution) and layer.groups > 1
    return not is_grouped and weights_place(group) is not None


def _has_one_matrix(group: Group) -> bool:
    """Of weights, as its second operand."""
    assert group.core
    weights = group.core.inputs[1]
    is_one_matrix = group.core.kind != "matmul" or weights.rank == 2
    return is_one_matrix and weights_place(group) == WEIGHTS and 0 not in weights.shape


def suits_words(group: Group) -> bool:
    """For the kernel that is written on AVX-512, whose vectors hold different outputs."""
    assert group.core
    return _has_one_matrix(group) and sizes.low(group.core.inputs[1].shape[-1]) >= _FEWEST_OUTPUTS


def fills_words(group: Group) -> bool:
    """Whether its weights are one matrix, whose sums go in fours."""
    assert group.core
    depth = sizes.low(group.core.inputs[1].shape[-2])
    return _has_one_matrix(group) and depth % IN_A_WORD["int8"] == 0


def gains_from_widening(group: Group) -> bool:
    """Without VNNI, bytes are multiplied as int16, and are best widened only once."""
    core = group.core
    assert core
    rows = sizes.usual(sizes.count(core.output.shape)) // max(
        1, sizes.usual(core.inputs[1].shape[-1])
    )
    is_even = isinstance(depth := core.inputs[1].shape[-2], int) and depth % 2 == 0
    return is_even and rows >= _FEWEST_WIDENED_ROWS


def weights_of(group: Group) -> tuple[int, ...]:
    """The places of the inputs that only the core reads, which can be rounded ahead of time."""
    assert group.core
    factors = group.core.inputs[group.core.kind != "matmul" :]
    others = {x for node in group.nodes if node is not group.core for x in node.inputs}
    return tuple(
        n
        for n, x in enumerate(group.inputs)
        if x.constant is not None and x in factors and x not in others
    )
