"""Makes an index out of range an error, as in onnxruntime. The kernels alone would wrap it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import tvm
from tvm import relax
from tvm.relax import op

from tunefleet.compiler import bindings
from tunefleet.formats.onnx_files import describe
from tunefleet.models.operators.source import Source, fixed_shape, is_constant, is_tensor

_CHECK = "session.check_indices"
_ALONG_AN_AXIS = ("Gather", "GatherElements", "Scatter", "ScatterElements")
_BY_COORDINATES = ("GatherND", "ScatterND")


def guarded(source: Source, origin_of: Callable[[str], str]) -> Source:
    """With its indices checked before it reads them, if it has any that the model computes."""
    if source.node.op_type not in (*_ALONG_AN_AXIS, *_BY_COORDINATES):
        return source
    table, indices, *others = source.inputs
    if is_constant(indices) or not (is_tensor(table) and is_tensor(indices)):
        return source
    if not (shape := fixed_shape(table)) or fixed_shape(indices) is None:
        return source
    node = source.node
    message = f"'{origin_of(node.input[1])}' indexes '{node.input[0]}' in the {describe(node)}"

    def checked(values: Any, limit: int) -> Any:
        arguments = source.builder.normalize(values), limit, message
        return source.builder.emit(
            relax.call_pure_packed(_CHECK, *arguments, ty_args=arguments[0].ty)
        )

    if source.node.op_type in _ALONG_AN_AXIS:
        indices = checked(indices, shape[source.axis(0)])
    else:
        limits = shape[source.attributes.get("batch_dims", 0) :][: int(indices.ty.shape.values[-1])]
        last = indices.ty.ndim - 1
        columns = [
            checked(op.strided_slice(indices, [last], [n], [n + 1]), limit)
            for n, limit in enumerate(limits)
        ]
        indices = source.builder.normalize(op.concat(columns, last)) if columns else indices
    return replace(source, inputs=[table, indices, *others])


def unguarded(module: tvm.IRModule) -> tvm.IRModule:
    """For stock TVM, which has no such check."""

    def indices_of(_: relax.BlockBuilder, binding: Any) -> Any:
        call = binding.value
        is_packed = bindings.operator_of(call) == "call_pure_packed"
        return call.args[1] if is_packed and call.args[0].global_symbol == _CHECK else None

    return bindings.rewrite_bindings(module, indices_of)
