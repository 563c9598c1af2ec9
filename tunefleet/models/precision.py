"""Which of a model's matmuls and convolutions round their operands, if it is asked for in bfloat16.

The check must round the same values in the user's own graph. So a product is rounded only if it is
a node of that graph, and is known there by the name of its result.
"""

from collections.abc import Mapping

import onnx

from tunefleet.models import sizes
from tunefleet.models.fusion import Group
from tunefleet.models.graph import Computed, Tensor
from tunefleet.models.operators.source import Value
from tunefleet.models.primitives import caches
from tunefleet.models.primitives.windows import Convolution

_PRODUCTS = ("MatMul", "Gemm", "Conv", "ConvTranspose")
_SHORTEST_SUM = 8
_FEWEST_USES = 16
"""Of each value, where there are no weights. With fewer, rounding costs more than it saves."""


def mark_products(graph: onnx.GraphProto, values: Mapping[str, Value]) -> None:
    """Equal nodes are computed once, so one product may get several names."""
    for node in graph.node:
        if node.op_type in _PRODUCTS and isinstance(result := values.get(node.output[0]), Tensor):
            while isinstance(step := result.producer, Computed) and step.inputs:
                if step.kind == "matmul" or isinstance(step.detail, Convolution):
                    step.may_round.append(node.output[0])
                    break
                result = step.inputs[0]


def gains_from_rounding(group: Group) -> bool:
    if (
        (core := group.core) is None
        or group.writer
        or {x.dtype for x in core.inputs} != {"float32"}
    ):
        return False
    if isinstance(layer := core.detail, Convolution):
        return layer.groups == 1 and layer.depth >= _SHORTEST_SUM and layer.depth % 2 == 0
    if core.kind != "matmul" or sizes.usual(core.inputs[0].shape[-1]) < _SHORTEST_SUM:
        return False
    # The whole of a cache would be rounded again for each token.
    if any(map(caches.is_rows, group.inputs)):
        return False
    has_weights = any(operand.constant is not None for operand in core.inputs)
    return has_weights or min(map(sizes.usual, core.output.shape[-2:])) >= _FEWEST_USES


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
