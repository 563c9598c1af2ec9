"""One ONNX node as a conversion sees it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import onnx

from tunefleet.core.tensors import Array
from tunefleet.models.graph import Tensor, Unsupported
from tunefleet.models.primitives.actions import elements_of
from tunefleet.models.sizes import Dim

Value = Tensor | list[Tensor] | None
"""A list is a sequence. None is an operand that is left out, or an optional value that is empty."""


class NotStored(Unsupported):
    """An operand that must be known before any run is not."""

    def __init__(self, message: str, operand: Tensor) -> None:
        super().__init__(message)
        self.operand = operand


@dataclass(frozen=True)
class Source:
    node: onnx.NodeProto
    opset: int
    """Of the node's domain."""
    values: list[Value]
    attributes: dict[str, Any]
    """Text is decoded, and a tensor is an array."""
    run: Callable[[onnx.GraphProto, Sequence[Value]], list[Value]]
    """Converts one of the node's own graphs, on these inputs."""
    origin_of: Callable[[str], str]
    """The name of the tensor that first held a tensor's values, which is often an input."""

    def __getitem__(self, position: int) -> Tensor:
        if (operand := self.operand(position)) is None:
            raise Unsupported(f"it lacks its operand number {position + 1}")
        return operand

    @property
    def x(self) -> Tensor:
        return self[0]

    @property
    def inputs(self) -> list[Tensor]:
        return [self[position] for position in range(len(self.values))]

    def operand(self, position: int) -> Tensor | None:
        value = self.values[position] if position < len(self.values) else None
        if isinstance(value, list):
            raise Unsupported(f"its input '{self.node.input[position]}' is a sequence")
        return value

    def wants(self, position: int) -> bool:
        """Whether the node names this output."""
        return position < len(self.node.output) and bool(self.node.output[position])

    def get(self, name: str, default: Any = None) -> Any:
        return self.attributes.get(name, default)

    def axis(self, default: int, rank: int | None = None) -> int:
        return int(self.get("axis", default) % ((self.x.rank if rank is None else rank) or 1))

    def stored(self, position: int) -> Array | None:
        """The values of an operand that must be constant, or None if it is left out."""
        if (operand := self.operand(position)) is None or operand.constant is not None:
            return operand.constant if operand else None
        name = self.node.input[position]
        raise NotStored(
            f"its operand {self._formal_name(position)} comes from '{name}', which is not a "
            "constant; store that value in the model, as an initializer",
            operand,
        )

    def required(self, position: int) -> Array:
        """Likewise, for one that cannot be left out."""
        values = self.stored(position) if self[position] else None
        assert values is not None
        return values

    def lacks(self, *positions: int) -> None:
        """Refuses the node if it has one of these operands."""
        for position in filter(self.operand, positions):
            raise Unsupported(
                f"it has the operand '{self.node.input[position]}'; export it without that"
            )

    def integers(self, position: int, attribute: str = "") -> list[int] | None:
        """A constant operand that older opsets have as an attribute."""
        stored = self.stored(position)
        given = self.get(attribute) if stored is None else stored.reshape(-1)
        return None if given is None else [int(value) for value in given]

    def sizes(self, position: int, attribute: str = "") -> list[Dim] | None:
        """Likewise, for an operand that the model may compute."""
        operand = self.operand(position)
        return elements_of(operand) if operand else self.get(attribute)

    def _formal_name(self, position: int) -> str:
        if self.node.domain or not onnx.defs.has(self.node.op_type, self.opset, self.node.domain):
            return f"number {position + 1}"
        return repr(onnx.defs.get_schema(self.node.op_type, self.opset).inputs[position].name)


def dtype_named(code: int) -> str:
    """NumPy's name for one of ONNX's types."""
    return str(onnx.helper.tensor_dtype_to_np_dtype(code))
