"""Gives a model unsigned bytes between its layers, which is what VNNI multiplies.

Bytes and their zero point both rise by 128, so every float stays exactly as it was.
"""

from collections import defaultdict

import onnx

from tunefleet.core.tensors import to_unsigned
from tunefleet.formats.onnx_graphs import operands_of

_ZERO_POINT = 2


def make_unsigned(graph: onnx.GraphProto) -> None:
    """Only where DequantizeLinear alone reads what QuantizeLinear writes."""
    signed = {
        tensor.name: tensor
        for tensor in graph.initializer
        if tensor.data_type == onnx.TensorProto.INT8 and not tensor.external_data
    }
    readers, unsigned = defaultdict(list), dict[str, onnx.TensorProto]()
    for node in graph.node:
        for name in operands_of(node):
            readers[name].append(node)
    results = {value.name for value in graph.output}
    for node in graph.node:
        if node.op_type != "QuantizeLinear" or (name := node.output[0]) in results:
            continue
        nodes = [node, *readers[name]]
        if (
            all(each.op_type == "DequantizeLinear" and each.input[0] == name for each in nodes[1:])
            and all(len(each.input) > _ZERO_POINT and each.input[-1] in signed for each in nodes)
            and all(each.name != "output_dtype" for each in node.attribute)
        ):
            for each in nodes:
                if (zero := each.input[_ZERO_POINT]) not in unsigned:
                    unsigned[zero] = _shifted(signed[zero])
                each.input[_ZERO_POINT] = unsigned[zero].name
    graph.initializer.extend(unsigned.values())


def _shifted(zero: onnx.TensorProto) -> onnx.TensorProto:
    values = to_unsigned(onnx.numpy_helper.to_array(zero))
    return onnx.numpy_helper.from_array(values, f"{zero.name} (unsigned)")
