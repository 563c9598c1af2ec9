"""Gives an ONNX graph the arithmetic of a library whose products have fewer bits."""

import numpy as np
import onnx

from tunefleet.core import tensors
from tunefleet.core.model_plan import Rounded, Steps
from tunefleet.core.tensors import Array
from tunefleet.models import steps_of_bytes

ROUND_OPERAND = "RoundOperand"
"""An operator of our own, since the older opsets lack bfloat16."""


def with_rounded_operands(model: onnx.ModelProto, products: Rounded) -> onnx.ModelProto:
    """A bias is not rounded."""
    if not products:
        return model
    changed = onnx.ModelProto()
    changed.CopyFrom(model)
    added = []
    for node in changed.graph.node:
        for position in range(2) if node.output and node.output[0] in products else ():
            added.append(rounding := rounding_of(node, position, products[node.output[0]]))
            node.input[position] = rounding.output[0]
    changed.graph.node.extend(added)
    return changed


def rounding_of(product: onnx.NodeProto, position: int, steps: Steps | None) -> onnx.NodeProto:
    given = product.input[position]
    name = f"{given}, rounded as operand {position} of {product.output[0]}"
    node = onnx.helper.make_node(ROUND_OPERAND, [given], [name])
    if steps is not None:
        settings = dict(steps) | {"axes": axes_of(product)[position]}
        node.attribute.extend(onnx.helper.make_attribute(*each) for each in settings.items())
    return node


def axes_of(product: onnx.NodeProto) -> tuple[list[int], list[int]]:
    """Its input's axis of channels, and its weights' axes of those and of the outputs."""
    if product.op_type == "Conv":
        return [1], [1, 0]
    given = {each.name: each.i for each in product.attribute}
    return [0 if given.get("transA") else -1], [1, 0] if given.get("transB") else [0, 1]


def rounded(node: onnx.NodeProto, operand: Array) -> Array:
    """In float32. The weights carry the unit of the input's steps too."""
    if not node.attribute:
        return tensors.to_bfloat16(operand).astype("float32")
    given = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
    steps, axes = Steps(factors=given["factors"], zero=given["zero"]), given["axes"]
    if len(axes) == 1:
        return steps_of_bytes.of_input(steps, operand, *axes)
    return np.asarray(np.multiply(*steps_of_bytes.of_weights(steps, operand, *axes)))
