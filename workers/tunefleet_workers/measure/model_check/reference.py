"""Runs the user's own ONNX graph in onnxruntime one node at a time, with nothing optimised."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper

from tunefleet.formats import onnx_files
from tunefleet.models.preparation import options_for

Values = dict[str, Any]
"""Arrays, and lists of them for sequences."""
Run = Callable[[Values], Values]
Disturb = Callable[[onnx.NodeProto, Values, Collection[str], Run], Values]
"""Runs a node on its operands in some other way. It is told which depend on the model's inputs."""

_READ_ONLY_SHAPES = ("Shape", "Size")
_LARGEST_REMEMBERED_BYTES = 1 << 16
_SIGN_BIT = 0x80


class CannotStep(Exception):
    """A node that onnxruntime runs within its model does not run alone."""


class Reference:
    def __init__(self, model: onnx.ModelProto, folder: Path) -> None:
        self._model, self._folder = model, folder
        self._weights = onnx_files.Weights(folder)
        self._stored = {tensor.name: tensor for tensor in model.graph.initializer}
        self._nodes = list(model.graph.node)
        self._operands = [_operands_of(node) for node in self._nodes]
        self._producers = {name: n for n, node in enumerate(self._nodes) for name in node.output}
        self._sessions: dict[bytes, onnxruntime.InferenceSession] = {}
        self._fixed: Values = {}
        self._live = self._depending_on(value.name for value in model.graph.input)

    @property
    def outputs(self) -> list[str]:
        return [value.name for value in self._model.graph.output]

    def computes(self, name: str) -> bool:
        return name in self._producers

    def steps_to(self, names: Iterable[str], known: Collection[str]) -> list[int]:
        """The nodes that lead from the known values to these, by number, in an order that runs."""
        steps: dict[int, None] = {}
        waiting = [(name, False) for name in names]
        while waiting:
            name, is_ready = waiting.pop()
            number = self._producers.get(name)
            if number is None or number in steps or name in known or name in self._fixed:
                continue
            if is_ready:
                steps[number] = None
            else:
                waiting += [(name, True), *((each, False) for each in self._operands[number])]
        return list(steps)

    def read_by(self, steps: Iterable[int]) -> set[str]:
        return {name for number in steps for name in self._operands[number]}

    def live_nodes(self, steps: Iterable[int]) -> list[onnx.NodeProto]:
        """Without those that only work out shapes and weights."""
        nodes = (self._nodes[number] for number in steps)
        return [node for node in nodes if not self._live.isdisjoint(node.output)]

    def evaluate(
        self, names: Sequence[str], known: Mapping[str, Any], disturb: Disturb | None = None
    ) -> list[Any]:
        steps, values = self.steps_to(names, known), dict(known)
        last_use = {name: number for number in steps for name in self._operands[number]}
        for number in steps:
            node = self._nodes[number]
            operands = {name: self._value(name, values) for name in self._operands[number]}
            if disturb and not self._live.isdisjoint(node.output):
                results = disturb(node, operands, self._live, partial(self._run, node))
            else:
                results = self._run(node, operands)
            values |= results
            self._fixed |= {
                n: x for n, x in results.items() if not disturb and self._is_fixed(n, x)
            }
            for name in operands:
                if last_use[name] == number and name not in names:
                    values.pop(name, None)
        return [self._value(name, values) for name in names]

    def start_sample(self) -> None:
        """Shapes may depend on the data, so those of the last sample are forgotten."""
        self._fixed.clear()

    def _is_fixed(self, name: str, value: Any) -> bool:
        is_small = isinstance(value, np.ndarray) and value.nbytes <= _LARGEST_REMEMBERED_BYTES
        return is_small and name not in self._live

    def _value(self, name: str, values: Values) -> Any:
        for source in (values, self._fixed):
            if name in source:
                return source[name]
        if name not in self._stored:
            raise CannotStep(f"'{name}' is not a plain tensor")
        return self._weights[self._stored[name]]

    def _depending_on(self, inputs: Iterable[str]) -> set[str]:
        live = set(inputs)
        for number in self.steps_to(self.outputs, ()):
            node = self._nodes[number]
            if node.op_type not in _READ_ONLY_SHAPES and not live.isdisjoint(
                self._operands[number]
            ):
                live.update(node.output)
        return live

    def _run(self, node: onnx.NodeProto, operands: Values) -> Values:
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            return {node.output[0]: onnx.numpy_helper.to_array(node.attribute[0].t)}
        try:
            alone, feed = _standing_alone(node, operands)
            inputs = [_declared(name, value) for name, value in feed.items()]
            outputs = [helper.make_empty_tensor_value_info(name) for name in alone.output if name]
            graph = helper.make_graph([alone], "step", inputs, outputs)
            results = self._session_for(graph).run(None, feed)
        except Exception as error:
            raise CannotStep(f"{node.op_type}: {str(error)[:200]}") from None
        return dict(zip(filter(None, node.output), results, strict=True))

    def _session_for(self, graph: onnx.GraphProto) -> onnxruntime.InferenceSession:
        imports, version = self._model.opset_import, self._model.ir_version
        key = helper.make_model(
            graph, opset_imports=imports, ir_version=version
        ).SerializeToString()
        if key not in self._sessions:
            options = options_for(self._folder, 1)
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
            options.enable_cpu_mem_arena = options.enable_mem_pattern = False
            providers = ["CPUExecutionProvider"]
            self._sessions[key] = onnxruntime.InferenceSession(key, options, providers)
        return self._sessions[key]


def _subgraphs_of(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def _operands_of(node: onnx.NodeProto) -> list[str]:
    """With the values that its subgraphs take from around them."""
    names = list(node.input)
    for graph in _subgraphs_of(node):
        own = {value.name for value in (*graph.input, *graph.initializer)}
        own.update(name for inner in graph.node for name in inner.output)
        read = [
            *(n for inner in graph.node for n in _operands_of(inner)),
            *(v.name for v in graph.output),
        ]
        names += [name for name in read if name not in own]
    return [name for name in dict.fromkeys(names) if name]


def _standing_alone(node: onnx.NodeProto, operands: Values) -> tuple[onnx.NodeProto, Values]:
    """Without its names where it can be, so that equal layers share a session."""
    if _subgraphs_of(node):
        return node, operands
    values = [operands.get(name) for name in node.input]
    if node.op_type == "MatMulInteger":
        values = _unsigned(values)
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


def _unsigned(operands: list[Any]) -> list[Any]:
    """The same product. Without VNNI, onnxruntime's sums saturate if only one side is signed."""
    a, b, a_zero, b_zero = [*operands, None, None][:4]

    def shifted(values: Any, zero: Any) -> tuple[Any, Any]:
        if values.dtype != np.int8:
            return values, zero
        zero = np.zeros((), np.int8) if zero is None else zero
        return values.view(np.uint8) ^ _SIGN_BIT, np.asarray(zero.view(np.uint8) ^ _SIGN_BIT)

    (a, a_zero), (b, b_zero) = shifted(a, a_zero), shifted(b, b_zero)
    return [a, b, a_zero, b_zero]


def _declared(name: str, value: Any) -> onnx.ValueInfoProto:
    if isinstance(value, list):
        element = (
            helper.np_dtype_to_tensor_dtype(value[0].dtype) if value else onnx.TensorProto.FLOAT
        )
        return helper.make_tensor_sequence_value_info(name, element, None)
    element = helper.np_dtype_to_tensor_dtype(value.dtype)
    return helper.make_tensor_value_info(name, element, [None] * value.ndim)
