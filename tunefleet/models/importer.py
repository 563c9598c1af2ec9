"""TVM's ONNX importer, with other conversions where its own would stand in the way of fusion."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import tvm
from tvm import relax, tirx

from tunefleet.compiler.patches.onnx_importer import Conversion, Importer, known_operators
from tunefleet.errors import BadInput


def supported_operators() -> set[str]:
    # TVM's Attention is Microsoft's operator of that name, and not the standard one.
    return {*known_operators(), "If"} - {"Attention"}


def import_model(model: onnx.ModelProto, label: str) -> tvm.IRModule:
    opset = next(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))
    importer = Importer(_CONVERSIONS)
    try:
        return importer.from_onnx(model.graph, opset)
    except Exception as error:
        cause = str(error).strip()[:600]
        raise BadInput(f"{label}: TVM cannot import {importer.converting}: {cause}") from None


def _pairwise(operator: Callable[[Any, Any], Any]) -> Conversion:
    """TVM broadcasts, stacks and reduces."""
    return lambda inputs, _: functools.reduce(operator, inputs)


def _clip(inputs: list[Any], attributes: dict[str, Any]) -> Any:
    value, low, high = [*inputs, None, None][:3]
    for name, bound, limit in (("min", low, relax.op.maximum), ("max", high, relax.op.minimum)):
        if name in attributes:
            bound = relax.const(attributes[name], inputs[0].ty.dtype)
        if bound is None:
            continue
        if not isinstance(bound, tvm.ir.GenericConst) or np.isnan(bound.value.numpy()).any():
            return None
        value = limit(value, bound)
    return value


def _gather(inputs: list[Any], attributes: dict[str, Any]) -> Any:
    """Wrapping takes care of negative indices, and no index can reach outside the table."""
    if all(isinstance(value, tvm.ir.GenericConst) for value in inputs):
        return None
    return relax.op.take(*inputs, attributes.get("axis", 0), mode="wrap")


def _split(inputs: list[Any], attributes: dict[str, Any]) -> Any:
    """As slices, each of which can join its reader's kernel."""
    value, given = inputs[0], inputs[1] if len(inputs) > 1 else None
    axis, count = attributes.get("axis", 0), attributes["tvm_custom"]["num_outputs"]
    extent = value.ty.shape[axis % value.ty.ndim] if value.ty.shape is not None else None
    if count == 1 or not isinstance(extent, tirx.IntImm):
        return None
    sizes = attributes.get("split") or [math.ceil(extent.value / count)] * count
    if given is not None:
        if not isinstance(given, tvm.ir.GenericConst):
            return None
        sizes = given.value.numpy().tolist()
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return relax.Tuple([relax.op.strided_slice(value, [axis], [a], [b]) for a, b in bounds])


def _batch_norm(inputs: list[Any], attributes: dict[str, Any]) -> Any:
    image, *stored = inputs
    if attributes["tvm_custom"]["num_outputs"] > 1 or not all(
        isinstance(value, tvm.ir.GenericConst) and value.ty.ndim == 1 for value in stored
    ):
        return None
    gamma, beta, mean, variance = (value.value.numpy().astype("float64") for value in stored)
    scale = gamma / np.sqrt(variance + attributes.get("epsilon", 1e-5))
    shape, dtype = (-1, *[1] * (image.ty.ndim - 2)), str(image.ty.dtype.dtype)
    factor, offset = (x.reshape(shape).astype(dtype) for x in (scale, beta - mean * scale))
    return relax.op.add(relax.op.multiply(image, relax.const(factor)), relax.const(offset))


_CONVERSIONS: dict[str, Conversion] = {
    "Sum": _pairwise(relax.op.add),
    "Max": _pairwise(relax.op.maximum),
    "Min": _pairwise(relax.op.minimum),
    "Clip": _clip,
    "Gather": _gather,
    "Split": _split,
    "BatchNormalization": _batch_norm,
}
