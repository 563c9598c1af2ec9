"""Learns from a run in onnxruntime how large the tensors are whose shapes depend on the data."""

import bisect
from collections.abc import Mapping, Sequence

import onnx

from tunefleet.core.tensors import Array
from tunefleet.models import sizes
from tunefleet.models.graph import Graph, Read, Tensor
from tunefleet.models.operators.source import Value
from tunefleet.models.sizes import Atom, Dim


class Witnesses:
    def __init__(self, values: Mapping[str, Value], graph: Graph) -> None:
        """`values` are in the order in which they are computed."""
        first: dict[Dim, tuple[str, int]] = {}
        for name, x in values.items():
            for axis, size in enumerate(x.shape if isinstance(x, Tensor) and name else ()):
                if not sizes.follows_inputs(size):
                    first.setdefault(size, (name, axis))
        self._places = first
        self._names = list(dict.fromkeys(name for name, _ in first.values()))
        self._reads = [n for n in graph.nodes if isinstance(n, Read) and n.inputs[0].name]

    def add_to(self, model: onnx.ModelProto) -> None:
        """As its last outputs."""
        wanted = [("Identity", read.inputs[0].name) for read in self._reads]
        for number, (operator, name) in enumerate([*wanted, *(("Shape", n) for n in self._names)]):
            output = f"{name} (witness {number})"
            model.graph.node.append(onnx.helper.make_node(operator, [name], [output]))
            model.graph.output.append(onnx.helper.make_empty_tensor_value_info(output))

    def learn(self, outputs: Sequence[Array]) -> None:
        """Sets the usual value of each symbol that these reveal."""
        for read, values in zip(self._reads, outputs, strict=False):
            read.atom.usual = max(
                read.atom.low, min(int(values.flat[read.position]), read.atom.high)
            )
        by_name = dict(zip(self._names, outputs[len(self._reads) :], strict=True))
        for size, (name, axis) in self._places.items():
            unknown = [atom for atom in sizes.symbols_of(size) if atom.usual is None]
            if len(unknown) == 1 and axis < len(by_name[name]):
                unknown[0].usual = _cause_of(size, max(int(by_name[name][axis]), 1), unknown[0])


def _cause_of(size: Dim, seen: int, atom: Atom) -> int | None:
    """Most sizes rise with their symbols."""
    values = range(max(atom.low, 0), atom.high + 1)
    place = bisect.bisect_left(values, seen, key=lambda n: sizes.value_at(size, {atom: n}))
    return values[place] if place < len(values) else None
