"""Converts a model node by node, as the registry of operators says."""

import re
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from tunefleet.core.tensors import Array
from tunefleet.errors import BadInput
from tunefleet.formats import onnx_files
from tunefleet.formats.onnx_files import describe
from tunefleet.formats.onnx_graphs import is_random, leading_to, subgraphs_of
from tunefleet.models.graph import Graph, Tensor, Unsupported, constant, current, opened
from tunefleet.models.importing import functions, keeping_bytes
from tunefleet.models.importing.shape_arithmetic import known_results
from tunefleet.models.inputs import KEEP_VALUES
from tunefleet.models.operators.every import OPERATORS
from tunefleet.models.operators.quantisation import note_bytes
from tunefleet.models.operators.registry import STANDARD_DOMAINS, UseTheBody
from tunefleet.models.operators.source import NotStored, Source, Value
from tunefleet.models.primitives import actions
from tunefleet.models.primitives.movement import from_sizes
from tunefleet.models.single_nodes import CannotStep, NodeRunner

_Scope = ChainMap[str, Value]

_FOLDS_ITSELF = re.compile(
    "Add|Cast|Concat|Constant|ConstantOfShape|Expand|Flatten|Gather|Identity|Mul|Optional.*|"
    "Reshape|Sequence.*|Shape|Size|Slice|Split|Squeeze|Sub|Transpose|Unsqueeze"
)
"""onnxruntime computes any other node that reads only constants."""
_SHARED_CONSTANT_BYTES = 64
_LONGEST_CAUSE = 600


class NeedsValues(BadInput):
    """The model could be imported if the values of these inputs were known."""

    def __init__(self, message: str, inputs: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.inputs = set(inputs)


@dataclass(frozen=True)
class Imported:
    graph: Graph
    outputs: list[Tensor | list[Tensor]]
    values: dict[str, Value]
    """By their names in the main graph."""


class Importer:
    def __init__(
        self,
        model: onnx.ModelProto,
        folder: Path,
        keep: Callable[[Array], Array],
        label: str,
        for_cpu: bool = True,
    ) -> None:
        """`keep` moves a constant that was computed here out of memory."""
        self._model, self._keep, self._label, self._for_cpu = model, keep, label, for_cpu
        self._weights, self._runner = onnx_files.Weights(folder), NodeRunner(model, folder)
        self._opsets = {_domain(each.domain): each.version for each in model.opset_import}
        self._copied = {
            n.output[0]: n.input[0] for n in model.graph.node if n.op_type in KEEP_VALUES
        }
        self._small: dict[object, Tensor] = {}

    def run(self, inputs: Mapping[str, Tensor], pinned: Mapping[str, Array]) -> Imported:
        """A pinned input counts as a constant, and a run checks that it has those values."""
        with opened([*inputs.values()], self._for_cpu) as graph:
            scope: _Scope = ChainMap({**inputs})
            for name, values in pinned.items():
                scope[name] = fixed = constant(values)
                graph.place = f"input '{name}' must hold {values.tolist()}"
                actions.act("check_values", [inputs[name], fixed], [])
            results = self._graph(self._model.graph, scope)
        outputs = [value for value in results if value is not None]
        if len(outputs) < len(results):
            raise BadInput(f"{self._label}: one of its outputs is always absent; remove it")
        graph.results = [
            x for value in outputs for x in (value if isinstance(value, list) else [value])
        ]
        return Imported(graph, outputs, dict(scope))

    def _graph(self, graph: onnx.GraphProto, scope: _Scope) -> list[Value]:
        for tensor in graph.initializer:
            scope.maps[0].setdefault(tensor.name, self._shared(constant(self._weights[tensor])))
        for sparse in graph.sparse_initializer:
            scope[sparse.values.name] = constant(_dense(sparse))
        names, is_main = [value.name for value in graph.output], len(scope.maps) == 1
        for node in leading_to(names, graph.node):
            outer = current().place, current().origins
            current().place, current().origins = f"the {describe(node)}", (_label_of(node),)
            try:
                self._node(node, scope, self._opsets)
            except BadInput:
                raise
            except Exception as error:
                raise self._refusal(node, error, scope) from error
            current().place, current().origins = outer
            for name in filter(None, node.output if is_main else ()):
                if isinstance(x := scope[name], Tensor):
                    _give_name(x, name)
        return [scope[name] for name in names]

    def _node(self, node: onnx.NodeProto, scope: _Scope, opsets: Mapping[str, int]) -> None:
        values = [scope[name] if name else None for name in node.input]
        settings = tuple(
            a.SerializeToString() for a in node.attribute if node.op_type != "Constant"
        )
        key = (node.op_type, *map(bool, node.output), settings, *map(_identity, values))
        is_pure = bool(values) and not subgraphs_of(node) and not is_random(node)
        results = current().remembered.get(key) if is_pure else None
        results = results or (is_pure and self._folded(node, values, opsets))
        results = results or keeping_bytes.converted(
            node, values, lambda given: self._converted(node, given, scope, opsets)
        )
        current().remembered[key] = results = [*map(self._shared, results)]
        if node.op_type == "DequantizeLinear" and isinstance(results[0], Tensor):
            note_bytes(results[0], node, values)
        scope.update(zip(node.output, results, strict=False))

    def _converted(
        self, node: onnx.NodeProto, values: list[Value], scope: _Scope, opsets: Mapping[str, int]
    ) -> Sequence[Value]:
        def run(graph: onnx.GraphProto, given: Sequence[Value]) -> list[Value]:
            names = (value.name for value in graph.input)
            return self._graph(graph, scope.new_child(dict(zip(names, given, strict=False))))

        opset, operator = opsets.get(_domain(node.domain), 1), OPERATORS.get(_name_of(node))
        if subgraphs_of(node) and is_random(node):
            raise Unsupported(
                "it draws random numbers, and so could not be checked; draw them first"
            )
        if operator is None:
            return self._expanded(node, opset, values)
        attributes = {each.name: self._attribute(each) for each in node.attribute}
        source = Source(node, opset, values, attributes, run, self._origin_of)
        known = [] if _domain(node.domain) else known_results(source)
        if known and not any(size is None for array, _ in known for size in array.flat):
            return [from_sizes(*each) for each in known]
        try:
            results = operator.convert(source)
        except UseTheBody:
            return self._expanded(node, opset, values)
        for result, (array, _) in zip(results, known, strict=False):
            if isinstance(result, Tensor) and result.constant is None:
                result.known = array
        return results

    def _expanded(self, node: onnx.NodeProto, opset: int, values: list[Value]) -> list[Value]:
        if not functions.has_body(node, opset):
            nodes = onnx_files.parts_of(self._model.graph, onnx.NodeProto)
            lacking = {_name_of(node), *map(_name_of, filter(self._is_unknown, nodes))}
            raise Unsupported(
                f"the model has unsupported operators: {', '.join(sorted(lacking))}; export it "
                "without them, or cut them off with onnx.utils.extract_model"
            )
        body = functions.body_of(node, opset, values)
        inner: _Scope = ChainMap(
            dict(zip(body.input, values, strict=False)), dict.fromkeys(body.input)
        )
        opsets = {_domain(each.domain): each.version for each in body.opset_import}
        wanted = [
            formal if name else "" for formal, name in zip(body.output, node.output, strict=False)
        ]
        for part in leading_to(wanted, body.node):
            self._node(part, inner, opsets)
        return [inner.get(name) for name in wanted]

    def _is_unknown(self, node: onnx.NodeProto) -> bool:
        opset = self._opsets.get(_domain(node.domain), 1)
        return _name_of(node) not in OPERATORS and not functions.has_body(node, opset)

    def _folded(
        self, node: onnx.NodeProto, values: list[Value], opsets: Mapping[str, int]
    ) -> list[Value]:
        given = {name: value for name, value in zip(node.input, values, strict=True) if name}
        arrays = {n: x.constant for n, x in given.items() if isinstance(x, Tensor)}
        is_constant = len(arrays) == len(given) and all(x is not None for x in arrays.values())
        if is_constant and not _FOLDS_ITSELF.fullmatch(node.op_type):
            with suppress(CannotStep):
                results = self._runner.run(node, arrays, opsets=opsets)
                if all(isinstance(result, np.ndarray) for result in results.values()):
                    return [constant(self._keep(results[n])) if n else None for n in node.output]
        return []

    def _shared(self, value: Any) -> Any:
        """Equal numbers become one tensor, so that the nodes that read them count as equal."""
        array = value.constant if isinstance(value, Tensor) else None
        if array is None or array.nbytes > _SHARED_CONSTANT_BYTES:
            return value
        return self._small.setdefault((value.dtype, value.shape, array.tobytes()), value)

    def _attribute(self, attribute: onnx.AttributeProto) -> Any:
        def plain(value: Any) -> Any:
            if isinstance(value, onnx.TensorProto):
                return self._weights[value]
            if isinstance(value, onnx.SparseTensorProto):
                return _dense(value)
            return value.decode(errors="replace") if isinstance(value, bytes) else value

        given = onnx.helper.get_attribute_value(attribute)
        return [*map(plain, given)] if isinstance(given, list) else plain(given)

    def _origin_of(self, name: str) -> str:
        return self._origin_of(self._copied[name]) if name in self._copied else name

    def _refusal(self, node: onnx.NodeProto, error: Exception, scope: _Scope) -> BadInput:
        message = f"{self._label}: its {describe(node)} is not supported: "
        if not isinstance(error, Unsupported):
            cause = str(error).strip()[:_LONGEST_CAUSE]
            return BadInput(f"{message}it could not be converted ({type(error).__name__}: {cause})")
        if not isinstance(error, NotStored):
            return BadInput(f"{message}{error}")
        sources = _sources_of(error.operand)
        inputs = [value.name for value in self._model.graph.input if scope[value.name] in sources]
        return NeedsValues(f"{message}{error}", inputs)


def _give_name(x: Tensor, name: str) -> None:
    """A reshape may join the next one, so the name goes to what it shows, if that has none."""
    if x.producer and x.producer.name == "reshape" and (shown := x.producer.inputs[0]).producer:
        x = x if shown.name else shown
    if x.producer and not x.name:
        x.name = name


def _sources_of(x: Tensor) -> set[Tensor]:
    seen, waiting = set(), [x]
    while waiting:
        if (tensor := waiting.pop()) not in seen:
            seen.add(tensor)
            waiting += tensor.producer.inputs if tensor.producer else ()
    return seen


def _identity(value: Value) -> object:
    return tuple(value) if isinstance(value, list) else value


def _domain(name: str) -> str:
    return "" if name in STANDARD_DOMAINS else name


def _name_of(node: onnx.NodeProto) -> str:
    return ".".join(filter(None, (_domain(node.domain), node.op_type)))


def _label_of(node: onnx.NodeProto) -> str:
    return str(node.name or f"{node.op_type} -> {next(filter(None, node.output), '')}")


def _dense(sparse: onnx.SparseTensorProto) -> Array:
    values, indices = map(onnx.numpy_helper.to_array, (sparse.values, sparse.indices))
    dense = np.zeros(sparse.dims, values.dtype)
    dense.flat[indices if indices.ndim == 1 else np.ravel_multi_index(indices.T, dense.shape)] = (
        values
    )
    return dense
