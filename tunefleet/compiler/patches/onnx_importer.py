"""TVM's ONNX importer, with private methods overridden.

Upstream, a conversion cannot be replaced, and it is not told which node it converts. Inside an If,
a node with one output gets the whole tuple that its conversion returns. Every weight is copied.
"""

from collections.abc import Callable
from typing import Any

import onnx
import tvm
from onnx.external_data_helper import uses_external_data
from tvm import relax
from tvm.relax.frontend.onnx.onnx_frontend import ONNXGraphImporter, onnx_input

from tunefleet.formats.onnx_files import parts_of

TvmConversion = Callable[[list[Any], dict[str, Any]], Any]
"""TVM's own conversion of one node, from these inputs and attributes."""
Convert = Callable[
    [onnx.NodeProto, list[Any], dict[str, Any], relax.BlockBuilder, TvmConversion], Any
]
"""A node's normalised result, from its inputs and attributes."""

Load = Callable[[onnx.TensorProto], tvm.runtime.Tensor]
"""Gives a tensor whose data is not in the model."""

_GIVE_SEQUENCES = ("Optional", "OptionalGetElement", "SplitToSequence")


def import_graph(graph: onnx.GraphProto, opset: int, convert: Convert, load: Load) -> tvm.IRModule:
    """Every node but If goes through `convert`, at any depth."""
    nodes = list(parts_of(graph, onnx.NodeProto))
    originals = [(node, node.name) for node in nodes]
    # A conversion learns only the node's name, which may be empty or shared.
    for number, node in enumerate(nodes):
        node.name = str(number)
    try:
        return _Importer(originals, convert, load).from_onnx(graph, opset)
    finally:
        for node, name in originals:
            node.name = name


class _Importer(ONNXGraphImporter):  # type: ignore[misc]
    def __init__(
        self, originals: list[tuple[onnx.NodeProto, str]], convert: Convert, load: Load
    ) -> None:
        super().__init__({}, {})
        self._originals, self._convert, self._load = originals, convert, load

    def _parse_array(self, tensor: onnx.TensorProto) -> tvm.runtime.Tensor:
        return self._load(tensor) if uses_external_data(tensor) else super()._parse_array(tensor)

    def _convert_operator(self, name: str, inputs: list[Any], attributes: Any, opset: int) -> Any:
        custom, upstream = attributes.pop("tvm_custom"), super()._convert_operator
        node, original_name = self._originals[int(custom["name"])]
        node.name = original_name

        def by_tvm(operands: list[Any], given: dict[str, Any]) -> Any:
            encoded = {k: v.encode() if isinstance(v, str) else v for k, v in given.items()}
            return upstream(name, onnx_input(operands), {**encoded, "tvm_custom": custom}, opset)

        decoded = {k: v.decode() if isinstance(v, bytes) else v for k, v in attributes.items()}
        result = self._convert(node, list(inputs), decoded, self.bb, by_tvm)
        is_sequence = name in _GIVE_SEQUENCES or name.startswith("Sequence")
        is_tuple = isinstance(getattr(result, "ty", None), relax.TupleType)
        if is_tuple and len(node.output) == 1 and not is_sequence:
            return self.bb.normalize(result[0])
        return result
