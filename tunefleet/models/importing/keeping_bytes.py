"""In the QDQ form, an operator that only picks elements works on the bytes behind its input."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import onnx

from tunefleet.models.graph import Quantised, Tensor
from tunefleet.models.operators.quantisation import dequantize, is_plain, single
from tunefleet.models.operators.source import Value

_PICKING = {"Flatten", "Gather", "MaxPool", "Reshape", "Slice", "Split", "Squeeze", "Transpose"}


def converted(
    node: onnx.NodeProto, values: list[Value], convert: Callable[[list[Value]], Sequence[Value]]
) -> Sequence[Value]:
    x = values[0] if node.op_type in _PICKING else None
    if not (isinstance(x, Tensor) and x.constant is None and x.quantised and is_plain(x.quantised)):
        return convert(values)
    if node.op_type == "MaxPool" and any(node.output[1:]):
        return convert(values)
    return [_floats(each, x.quantised) for each in convert([x.quantised.steps, *values[1:]])]


def _floats(steps: Value, like: Quantised) -> Tensor:
    assert isinstance(steps, Tensor)
    result = dequantize(steps, single(like.scale), like.zero and single(like.zero))
    result.quantised = replace(like, steps=steps)
    return result
