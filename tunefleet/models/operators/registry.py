"""The ONNX operators that a model may use, each with the forms that are known to come out right.

An operator that is not here is expanded into the body that the standard gives for it. Anything
else is refused when the model is submitted. `tests/fuzz` must have a recipe for each operator
here, which covers each attribute that its entry accepts.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import onnx

from tunefleet.models.graph import Tensor, Unsupported
from tunefleet.models.operators.source import Source, Value

Conversion = Callable[[Source], Value | tuple[Value, ...]]
"""It gives a tuple if the operator has several outputs."""
_Conversion = TypeVar("_Conversion", bound=Conversion)

STANDARD_DOMAINS = ("", "ai.onnx")


class UseTheBody(Exception):
    """A conversion leaves a rare form to the body that the standard gives for its operator."""


@dataclass(frozen=True)
class Operator:
    conversion: Conversion
    attributes: Collection[str]
    """Those that may have any value."""
    limited: Mapping[str, Collection[Any]]
    """Those that may have only these values."""

    def convert(self, source: Source) -> tuple[Value, ...]:
        for name, value in source.attributes.items():
            if name in self.limited and value not in self.limited[name]:
                allowed = " or ".join(map(repr, self.limited[name]))
                raise Unsupported(f"its {name} is {value!r}; export it with {allowed}")
            if name not in (*self.limited, *self.attributes):
                raise Unsupported(f"it has the attribute '{name}'; export it without that")
        given = self.conversion(source)
        results = given if isinstance(given, tuple) else (given,)
        for name in filter(None, source.node.output[len(results) :]):
            raise Unsupported(f"its output '{name}' cannot be computed; export it without that")
        return results


OPERATORS: dict[str, Operator] = {}
"""Outside the standard's domain a name starts with its own, as in `com.microsoft.Gelu`."""


def converts(
    names: str, attributes: str = "", **limited: Collection[Any]
) -> Callable[[_Conversion], _Conversion]:
    """Both texts are names with spaces between them."""

    def register(conversion: _Conversion) -> _Conversion:
        OPERATORS.update(
            dict.fromkeys(names.split(), Operator(conversion, attributes.split(), limited))
        )
        return conversion

    return register


def convert_as(name: str, source: Source, *values: Value, **attributes: Any) -> Tensor:
    """The first output of one of the standard's operators, as a part of the source's node."""
    if name not in OPERATORS:
        raise Unsupported(f"it uses {name}, which tunefleet does not have")
    names = [*source.node.input, *[""] * len(values)][: len(values)]
    node, opset = (
        onnx.helper.make_node(name, names, source.node.output[:1]),
        onnx.defs.onnx_opset_version(),
    )
    part = replace(source, node=node, opset=opset, values=[*values], attributes=attributes)
    result = OPERATORS[name].convert(part)[0]
    assert isinstance(result, Tensor)
    return result
