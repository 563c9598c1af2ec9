"""Restates a node whose result in onnxruntime would depend on the processor."""

from typing import Any

import numpy as np
import onnx

from tunefleet.core.tensors import to_unsigned

_SIGNED_SIDES = {
    "ConvInteger": [(0, 2), (1, 3)],
    "DynamicQuantizeMatMul": [(1, 3)],
    "MatMulInteger": [(0, 2), (1, 3)],
    "MatMulIntegerToFloat": [(0, 4), (1, 5)],
    "QAttention": [(1, 7)],
    "QGemm": [(3, 5)],
    "QLinearConv": [(3, 5)],
    "QLinearMatMul": [(3, 5)],
}
"""Where a product has bytes that may be signed, each with the place of its zero point."""


def restated(
    node: onnx.NodeProto, operands: dict[str, Any]
) -> tuple[onnx.NodeProto, dict[str, Any]]:
    if node.op_type == "MatMulNBits":
        return _without_rounding_for_two_bits(node), operands
    sides = _SIGNED_SIDES.get(node.op_type, [])
    if sides and (len(sides) == 2 or operands[node.input[0]].dtype != np.int8):
        return _unsigned(node, dict(operands), sides)
    return node, operands


def _unsigned(
    node: onnx.NodeProto, operands: dict[str, Any], sides: list[tuple[int, int]]
) -> tuple[onnx.NodeProto, dict[str, Any]]:
    """The same product. Without VNNI, onnxruntime's sums saturate if only one side is signed."""
    names = [*node.input, *[""] * (sides[-1][-1] + 1 - len(node.input))]
    for side in sides:
        if operands[names[side[0]]].dtype == np.int8:
            for place in side:
                signed = operands.get(names[place], np.zeros((), np.int8))
                names[place] = f"unsigned operand {place}"
                operands[names[place]] = to_unsigned(signed)
    return _changed(node, names, list(node.attribute)), operands


def _without_rounding_for_two_bits(node: onnx.NodeProto) -> onnx.NodeProto:
    """Only some processors have a kernel for two bits that rounds its input."""
    if not any(each.name == "bits" and each.i == 2 for each in node.attribute):
        return node
    kept = [each for each in node.attribute if each.name != "accuracy_level"]
    return _changed(node, list(node.input), kept)


def _changed(
    node: onnx.NodeProto, inputs: list[str], attributes: list[onnx.AttributeProto]
) -> onnx.NodeProto:
    return onnx.NodeProto(
        op_type=node.op_type,
        domain=node.domain,
        attribute=attributes,
        input=inputs,
        output=node.output,
    )
