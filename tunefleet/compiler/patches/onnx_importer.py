"""TVM's ONNX importer, with a private method overridden.

Upstream, a conversion cannot be replaced, the table of operators is private, and an error does not
say which node it is about.
"""

from collections.abc import Callable, Mapping
from typing import Any

from tvm import relax
from tvm.relax.frontend.onnx.onnx_frontend import ONNXGraphImporter, _get_convert_map

Conversion = Callable[[list[Any], dict[str, Any]], Any]
"""Takes a node's inputs, which are all tensors, and its attributes. None leaves the node to TVM."""


def known_operators() -> set[str]:
    return set(_get_convert_map())


class Importer(ONNXGraphImporter):  # type: ignore[misc]
    def __init__(self, conversions: Mapping[str, Conversion]) -> None:
        super().__init__({}, {})
        self._conversions = conversions
        self.converting = "it"
        """After an error, what it was about."""

    def _convert_operator(self, name: str, inputs: list[Any], attributes: Any, opset: int) -> Any:
        node = attributes["tvm_custom"]["name"]
        self.converting = f"its {name} node" + (f" '{node}'" if node else "")
        own = None
        if name in self._conversions and all(_is_tensor(x) for x in inputs if x is not None):
            own = self._conversions[name](list(inputs), attributes)
        if own is None:
            own = super()._convert_operator(name, inputs, attributes, opset)
        self.converting = "it"
        return self.bb.normalize(own) if isinstance(own, relax.Expr) else own


def _is_tensor(value: Any) -> bool:
    return isinstance(getattr(value, "ty", None), relax.TensorType)
