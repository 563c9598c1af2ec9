"""The bodies that the standard gives for some of its operators, in terms of others."""

from collections.abc import Sequence
from typing import Any

import onnx
from onnx import helper

from tunefleet.core import tensors
from tunefleet.formats.onnx_files import parts_of
from tunefleet.models.graph import Tensor
from tunefleet.models.operators.source import Value


def has_body(node: onnx.NodeProto, opset: int) -> bool:
    if not onnx.defs.has(node.op_type, opset, node.domain):
        return False
    schema: Any = onnx.defs.get_schema(node.op_type, opset, node.domain)
    return bool(schema.has_function or schema.has_context_dependent_function)


def body_of(node: onnx.NodeProto, opset: int, inputs: Sequence[Value]) -> onnx.FunctionProto:
    """With the node's attributes in the places that refer to them."""
    schema: Any = onnx.defs.get_schema(node.op_type, opset, node.domain)
    if schema.has_function:
        stored = schema.get_function_with_opset_version(max(schema.function_opset_versions))
    else:
        stored = schema.get_context_dependent_function_with_opset_version(
            max(schema.context_dependent_function_opset_versions),
            node.SerializeToString(),
            [_type_of(value).SerializeToString() for value in inputs],
        )
    body: onnx.FunctionProto = onnx.FunctionProto.FromString(stored)
    given = {name: each.default_value for name, each in schema.attributes.items()}
    given |= {attribute.name: attribute for attribute in node.attribute}
    for inner in list(parts_of(body, onnx.NodeProto)):
        for attribute in [each for each in inner.attribute if each.ref_attr_name]:
            name, value = attribute.name, given[attribute.ref_attr_name]
            inner.attribute.remove(attribute)
            if value.type:
                inner.attribute.append(value)
                inner.attribute[-1].name = name
    return body


def _type_of(value: Value) -> onnx.TypeProto:
    if isinstance(value, Tensor):
        element = helper.np_dtype_to_tensor_dtype(tensors.numpy_type(value.dtype))
        return helper.make_tensor_type_proto(
            element, [n if isinstance(n, int) else None for n in value.shape]
        )
    return helper.make_sequence_type_proto(_type_of(value[0])) if value else onnx.TypeProto()
