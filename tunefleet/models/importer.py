"""Imports an ONNX model into Relax, node by node, as the registry of operators says."""

import itertools
from dataclasses import dataclass
from typing import Any

import onnx
import tvm
from tvm import relax, tirx

from tunefleet.compiler.patches.onnx_importer import Load, TvmConversion, import_graph
from tunefleet.errors import BadInput
from tunefleet.formats.onnx_files import describe
from tunefleet.models import landmarks
from tunefleet.models.guards import guarded
from tunefleet.models.inputs import KEEP_VALUES
from tunefleet.models.operators.registry import OPERATORS
from tunefleet.models.operators.source import Source, Unsupported, is_tensor

_LONGEST_CAUSE = 600


@dataclass(frozen=True)
class Imported:
    module: tvm.IRModule
    values: list[str]
    """The ONNX names of its `landmarks`."""


def import_model(model: onnx.ModelProto, load: Load, label: str) -> Imported:
    conversion = _Conversion(model, label)
    try:
        module = import_graph(model.graph, conversion.opset, conversion.convert, load)
    except BadInput:
        raise
    except Exception as error:
        raise _failure(label, "it", error) from None
    return Imported(module, conversion.values)


class _Conversion:
    def __init__(self, model: onnx.ModelProto, label: str) -> None:
        self.opset = next(e.version for e in model.opset_import if e.domain in ("", "ai.onnx"))
        self.values: list[str] = []
        self._label = label
        self._copied = {
            n.output[0]: n.input[0] for n in model.graph.node if n.op_type in KEEP_VALUES
        }
        # TVM computes both branches of an If, so a node in one may get values that it never should.
        self._always_run = {name for node in model.graph.node for name in node.output if name}

    def _origin_of(self, name: str) -> str:
        """The tensor that first held its values, which is often an input."""
        return self._origin_of(self._copied[name]) if name in self._copied else name

    def convert(
        self,
        node: onnx.NodeProto,
        inputs: list[Any],
        attributes: dict[str, Any],
        builder: relax.BlockBuilder,
        by_tvm: TvmConversion,
    ) -> Any:
        source = Source(node, self.opset, list(map(_settled, inputs)), attributes, builder, by_tvm)
        try:
            if self._always_run.isdisjoint(node.output):
                return OPERATORS[node.op_type].convert(source)
            result = OPERATORS[node.op_type].convert(guarded(source, self._origin_of))
        except Unsupported as error:
            message = f"{self._label}: its {describe(node)} is not supported: {error}"
            raise BadInput(message) from None
        except Exception as error:
            raise _failure(self._label, f"its {describe(node)}", error) from None
        if isinstance(result, relax.Tuple) and len(node.output) > 1:
            names = itertools.chain(node.output, itertools.repeat(""))
            named = map(self._named, result.fields, names, itertools.repeat(builder))
            return builder.normalize(relax.Tuple(list(named)))
        return self._named(result, node.output[0], builder)

    def _named(self, value: Any, name: str, builder: relax.BlockBuilder) -> Any:
        if not (name and isinstance(value, relax.Call) and is_tensor(value)):
            return value
        self.values.append(name)
        return builder.emit(value, landmarks.name_for(len(self.values) - 1))


def _settled(value: Any) -> Any:
    """A shape or a size that is already known, as the constant that it is in ONNX."""
    if isinstance(value, relax.ShapeExpr) and all(isinstance(n, tirx.IntImm) for n in value.values):
        return relax.const([int(n) for n in value.values], "int64")
    if isinstance(value, tirx.IntImm):
        return relax.const(value.value, str(value.ty.dtype))
    return value


def _failure(label: str, part: str, error: Exception) -> BadInput:
    cause = str(error).strip()[:_LONGEST_CAUSE]
    return BadInput(
        f"{label}: TVM cannot import {part}: {cause}\nExport the model with another opset, or cut "
        "that part off with onnx.utils.extract_model"
    )
