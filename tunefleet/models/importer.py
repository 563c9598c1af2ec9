"""Imports an ONNX model into Relax, node by node, as the registry of operators says."""

import functools
from typing import Any

import onnx
import tvm
from tvm import relax, tirx

from tunefleet.compiler.patches.onnx_importer import TvmConversion, import_graph
from tunefleet.errors import BadInput
from tunefleet.models.operators.registry import OPERATORS
from tunefleet.models.operators.source import Source, Unsupported, describe

_LONGEST_CAUSE = 600


def import_model(model: onnx.ModelProto, label: str) -> tvm.IRModule:
    opset = next(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))
    try:
        return import_graph(model.graph, opset, functools.partial(_convert, label, opset))
    except BadInput:
        raise
    except Exception as error:
        raise _failure(label, "it", error) from None


def _convert(
    label: str,
    opset: int,
    node: onnx.NodeProto,
    inputs: list[Any],
    attributes: dict[str, Any],
    builder: relax.BlockBuilder,
    by_tvm: TvmConversion,
) -> Any:
    source = Source(node, opset, list(map(_settled, inputs)), attributes, builder, by_tvm)
    try:
        return OPERATORS[node.op_type].convert(source)
    except Unsupported as error:
        raise BadInput(f"{label}: its {describe(node)} is not supported: {error}") from None
    except Exception as error:
        raise _failure(label, f"its {describe(node)}", error) from None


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
