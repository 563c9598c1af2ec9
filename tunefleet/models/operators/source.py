"""One ONNX node as a conversion sees it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import onnx
import tvm
from tvm import relax, tirx

from tunefleet.compiler.patches.onnx_importer import TvmConversion
from tunefleet.core import dtypes
from tunefleet.core.tensors import Array


class Unsupported(Exception):
    """A form of an operator that is not known to come out right. It says why, and what to do."""


@dataclass(frozen=True)
class Source:
    node: onnx.NodeProto
    opset: int
    inputs: list[Any]
    """Relax values, and None for an operand that is left out."""
    attributes: dict[str, Any]
    builder: relax.BlockBuilder
    _by_tvm: TvmConversion

    @property
    def x(self) -> Any:
        return self.inputs[0]

    @property
    def dtype(self) -> str:
        return dtype_of(self.x)

    @property
    def is_float(self) -> bool:
        return self.dtype in dtypes.FLOATS

    @property
    def shape(self) -> tuple[int, ...]:
        """The first operand's, for a conversion that cannot do without it."""
        if (shape := fixed_shape(self.x)) is None:
            raise Unsupported(
                "the shape of its input depends on the data; cut the model before this node with "
                "onnx.utils.extract_model"
            )
        return shape

    @property
    def outputs(self) -> int:
        """How many, up to the last that has a name."""
        return max(number for number, name in enumerate(self.node.output, 1) if name)

    def operand(self, position: int) -> Any:
        return self.inputs[position] if position < len(self.inputs) else None

    def stored(self, position: int) -> Array | None:
        """An operand's values. None if it is left out, or is not constant."""
        value = self.operand(position)
        return value.value.numpy() if is_constant(value) else None

    def axis(self, default: int) -> int:
        return int(self.attributes.get("axis", default) % self.x.ty.ndim)

    def number(self, value: float | Array) -> Any:
        """Of the first operand's type."""
        return relax.const(value, self.dtype)

    def setting(self, name: str, default: float) -> Any:
        return self.number(self.attributes.get(name, default))

    def sized(self, value: Any) -> Any:
        """The same tensor, with a name for each size if its type gives only their number."""
        if isinstance(value.ty.shape, relax.ShapeExpr):
            return value
        kind = relax.TensorType(named_sizes(value.ty.ndim), dtype_of(value))
        return self.builder.match_cast(value, kind)

    def by_tvm(self, *inputs: Any, **changes: Any) -> Any:
        """TVM's conversion, perhaps of other operands, or with some attributes changed."""
        operands = [x if x is None else self.builder.normalize(x) for x in inputs] or self.inputs
        return self._by_tvm(operands, self.attributes | changes)


Conversion = Callable[[Source], Any]


def is_constant(value: Any) -> bool:
    return isinstance(value, tvm.ir.GenericConst)


def is_tensor(value: Any) -> bool:
    return isinstance(getattr(value, "ty", None), relax.TensorType)


def dtype_of(value: Any) -> str:
    return str(value.ty.dtype.dtype)


def named_sizes(count: int) -> list[Any]:
    return [tirx.Var(f"size{axis}", "int64") for axis in range(count)]


def fixed_shape(value: Any) -> tuple[int, ...] | None:
    shape = value.ty.shape
    if isinstance(shape, relax.ShapeExpr) and all(isinstance(n, tirx.IntImm) for n in shape.values):
        return tuple(map(int, shape.values))
    return None
