"""Runs one ONNX node at a time in onnxruntime, with nothing optimised."""

from collections.abc import Mapping
from itertools import starmap
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper

from tunefleet.formats.onnx_files import parts_of
from tunefleet.formats.onnx_graphs import subgraphs_of
from tunefleet.models.onnx_sessions import unoptimised
from tunefleet.models.portable_nodes import restated

Values = dict[str, Any]
"""Arrays, and lists of them for sequences."""


class CannotStep(Exception):
    """A node that onnxruntime runs within its model does not run alone."""


class NodeRunner:
    def __init__(self, model: onnx.ModelProto, folder: Path) -> None:
        self._model, self._folder = model, folder
        self._opsets = {each.domain: each.version for each in model.opset_import}
        self._sessions: dict[bytes, onnxruntime.InferenceSession] = {}

    def run(
        self,
        node: onnx.NodeProto,
        operands: Values,
        stored: Mapping[str, onnx.TensorProto] = {},
        opsets: Mapping[str, int] | None = None,
    ) -> Values:
        """onnxruntime's own operators get weights as such, since that changes how they sum."""
        try:
            node, operands = restated(node, operands)
            fixed = {
                n: stored[n]
                for n in operands
                if node.domain and n in stored and operands[n].size > 1
            }
            fixed |= {
                name: onnx.numpy_helper.from_array(value)
                for name, value in operands.items()
                if name not in fixed and _cannot_be_fed(node, name, value)
            }
            alone, values = _standing_alone(node, operands | fixed)
            feed = {n: x for n, x in values.items() if not isinstance(x, onnx.TensorProto)}
            inputs = [_declared(name, value) for name, value in feed.items()]
            outputs = [helper.make_empty_tensor_value_info(name) for name in alone.output if name]
            graph = helper.make_graph([alone], "step", inputs, outputs)
            for name in [name for name in values if name not in feed]:
                graph.initializer.append(values[name])
                graph.initializer[-1].name = name
            results = self._session_for(graph, opsets or self._opsets).run(None, feed)
        except Exception as error:
            raise CannotStep(f"{node.op_type}: {str(error)[:200]}") from None
        return dict(zip(filter(None, node.output), results, strict=True))

    def _session_for(
        self, graph: onnx.GraphProto, opsets: Mapping[str, int]
    ) -> onnxruntime.InferenceSession:
        imports, version = [*starmap(helper.make_opsetid, opsets.items())], self._model.ir_version
        model = helper.make_model(graph, opset_imports=imports, ir_version=version)
        if (key := model.SerializeToString()) not in self._sessions:
            self._sessions[key] = unoptimised(key, self._folder)
        return self._sessions[key]


def _standing_alone(node: onnx.NodeProto, operands: Values) -> tuple[onnx.NodeProto, Values]:
    """Without its names where it can be, so that equal layers share a session."""
    if subgraphs_of(node):
        return node, operands
    values = [operands.get(name) for name in node.input]
    inputs = [f"x{n}" * (value is not None) for n, value in enumerate(values)]
    outputs = [f"y{n}" * bool(name) for n, name in enumerate(node.output)]
    alone = onnx.NodeProto(
        op_type=node.op_type,
        domain=node.domain,
        attribute=node.attribute,
        input=inputs,
        output=outputs,
    )
    return alone, {name: value for name, value in zip(inputs, values, strict=True) if name}


def _declared(name: str, value: Any) -> onnx.ValueInfoProto:
    if isinstance(value, list):
        element = (
            helper.np_dtype_to_tensor_dtype(value[0].dtype) if value else onnx.TensorProto.FLOAT
        )
        return helper.make_tensor_sequence_value_info(name, element, None)
    element = helper.np_dtype_to_tensor_dtype(value.dtype)
    return helper.make_tensor_value_info(name, element, [None] * value.ndim)


def _cannot_be_fed(node: onnx.NodeProto, name: str, value: Any) -> bool:
    """Such as 4-bit integers, or the sizes of a Resize, whose shape is inferred from them."""
    nodes = parts_of(node, onnx.NodeProto) if subgraphs_of(node) else [node]
    if any(each.op_type == "Resize" and name in each.input[1:] for each in nodes):
        return True
    return isinstance(value, np.ndarray) and value.dtype.type.__module__ == "ml_dtypes"
