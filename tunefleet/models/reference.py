"""Runs the user's own ONNX graph in onnxruntime one node at a time, with nothing optimised."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from tunefleet.formats import onnx_files
from tunefleet.formats.onnx_graphs import is_random, operands_of
from tunefleet.models.rounded_products import ROUND_OPERAND, rounded
from tunefleet.models.single_nodes import CannotStep, NodeRunner, Values

Run = Callable[[Values], Values]
Disturb = Callable[[onnx.NodeProto, Values, Collection[str], Run], Values]
"""Runs a node on its operands in some other way. It is told which depend on the model's inputs."""

_READ_ONLY_SHAPES = ("Shape", "Size")
_LARGEST_REMEMBERED_BYTES = 1 << 16


class Reference:
    def __init__(self, model: onnx.ModelProto, folder: Path) -> None:
        self._model, self._runner = model, NodeRunner(model, folder)
        self._weights = onnx_files.Weights(folder)
        self._stored = {tensor.name: tensor for tensor in model.graph.initializer}
        self._nodes = list(model.graph.node)
        self._operands = [operands_of(node) for node in self._nodes]
        self._producers = {name: n for n, node in enumerate(self._nodes) for name in node.output}
        self._fixed: Values = {}
        self.drawn = {name for node in self._nodes if is_random(node) for name in node.output}
        """The random values, which the caller must give."""
        self.is_comparable = not self.drawn and all(n.op_type != ROUND_OPERAND for n in self._nodes)
        """Whether a plain run in onnxruntime computes the same."""
        self._live = self._depending_on([*(value.name for value in model.graph.input), *self.drawn])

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

    def evaluate_anew(self, known: Mapping[str, Any], disturb: Disturb | None = None) -> list[Any]:
        """The outputs of a run whose shapes may not be those for which numbers were drawn."""

        def redrawing(
            node: onnx.NodeProto, given: Values, live: Collection[str], run: Run
        ) -> Values:
            if self.drawn.isdisjoint(node.output):
                return disturb(node, given, live, run) if disturb else run(given)
            return {
                name: known[name] if name in known and known[name].shape == x.shape else x
                for name, x in run(given).items()
            }

        self.start_sample()
        feed = {name: value for name, value in known.items() if name not in self.drawn}
        return self.evaluate(self.outputs, feed, redrawing if self.drawn else disturb)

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
        if node.op_type == ROUND_OPERAND:
            return {node.output[0]: rounded(node, operands[node.input[0]])}
        return self._runner.run(node, operands, self._stored)
