"""Turns an uploaded ONNX model into the functions to tune, and what its library is built from."""

import io
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import tvm

from tunefleet.compiler.workloads import parse_function
from tunefleet.core import tensors
from tunefleet.core.model_interface import Port
from tunefleet.core.signatures import Argument
from tunefleet.core.tensors import Array
from tunefleet.errors import BadInput
from tunefleet.formats import onnx_files
from tunefleet.models import evidence, importer, preparation
from tunefleet.models.inputs import candidate_inputs
from tunefleet.models.lowering import Kernel, Lowered, lower
from tunefleet.models.operators.registry import OPERATORS
from tunefleet.models.weights import WeightsFile, detach
from tunefleet.protocol.steps import ModelRequest, Parsed, ParsedFunction, ParsedModel

_CACHED_MODEL_BYTES = 24 << 20
"""Past this, a kernel's weights have left the last cache by the time that it runs again."""
_NEGLIGIBLE_WEIGHT_BYTES = 256 << 10


def parse_model(request: ModelRequest) -> Parsed:
    workload, label, files = request.workload, request.label, request.files
    given = [tensors.read_samples(content, label) for content in request.samples]
    model = onnx_files.read_model(files.model, files.external, label)
    metadata = _metadata_of(model)
    dims = preparation.named_sizes(model, workload.dims, label)
    arguments = preparation.bind_inputs(model, workload.shapes, workload.dims, label)
    model, samples, outputs = _fold_and_try(model, arguments, given, request)
    warnings = evidence.warnings_for(samples, label)
    with WeightsFile(request.weights) as weights:
        lowered, values = _lower(model, files.model.parent, weights, label)
        module, placed = detach(lowered.module, weights)

    functions = []
    for kernel in lowered.kernels:
        try:
            functions.append(_function_for(kernel, weights.size > _CACHED_MODEL_BYTES))
        except Exception as error:
            cause = error if isinstance(error, BadInput) else f"{kernel.name}: its shapes vary"
            warnings.append(f"{str(cause).partition(';')[0]}, so it keeps its default schedule")
    if not functions:
        raise BadInput(f"{label} computes nothing that could be tuned; check that it is the model")
    inputs = io.BytesIO()
    np.savez(inputs, *(array for sample in samples for array in sample.inputs.values()))
    facts = {
        "weights": tuple(placed),
        "values": tuple(values),
        "outputs": outputs,
        "metadata": metadata,
    }
    parsed = ParsedModel(
        module_json=str(tvm.ir.save_json(module)).encode(),
        plan=lowered.plan.model_copy(update=facts),
        arguments=arguments,
        inputs=inputs.getvalue(),
        dims=dims,
        warnings=warnings,
        weight_extents=weights.extents,
    )
    return Parsed(functions, [name for sample in given for name in sample], parsed)


def _metadata_of(model: onnx.ModelProto) -> dict[str, Any]:
    return {
        "producer_name": str(model.producer_name),
        "graph_name": str(model.graph.name),
        "domain": str(model.domain),
        "description": str(model.doc_string),
        "graph_description": str(model.graph.doc_string),
        "version": model.model_version,
        "custom_metadata_map": {str(each.key): str(each.value) for each in model.metadata_props},
    }


def _fold_and_try(
    model: onnx.ModelProto,
    arguments: list[Argument],
    given: list[dict[str, Array]],
    request: ModelRequest,
) -> tuple[onnx.ModelProto, list[evidence.Sample], tuple[Port, ...]]:
    """The folded model, the samples to check it on, and its outputs."""
    label, ranges = request.label, request.workload.input_ranges
    given = given or [{}]
    is_partly_drawn = any(argument.name not in given[0] for argument in arguments)
    wanted = given * 2 if len(given) == 1 and is_partly_drawn else given
    candidates = [
        candidate_inputs(model.graph, arguments, sample, ranges, label, number)
        for number, sample in enumerate(wanted)
    ]
    model, session = preparation.fold(model, request.files.model.parent, OPERATORS, label)
    samples = []
    for number, inputs in enumerate(candidates):
        # One that the user did not ask for is no reason to refuse the model.
        with suppress(*[BadInput] * (number >= len(given))):
            samples.append(evidence.most_telling(inputs, model.graph, session, label))
    return model, samples, tuple(map(_port, session.get_outputs(), samples[0].results))


def _port(declared: Any, result: Any) -> Port:
    if isinstance(result, list):
        return Port(name=declared.name, shape=None, dtype=str(np.asarray(result[:1]).dtype))
    sizes = declared.shape if len(declared.shape) == result.ndim else [None] * result.ndim
    shape = tuple(a if a == b else None for a, b in zip(sizes, result.shape, strict=True))
    return Port(name=declared.name, shape=shape, dtype=str(result.dtype))


def _lower(
    model: onnx.ModelProto, folder: Path, weights: WeightsFile, label: str
) -> tuple[Lowered, list[str]]:
    stored = onnx_files.Weights(folder)
    try:
        with WeightsFile(folder / "aligned.weights") as aligned:
            imported = importer.import_model(
                model, lambda tensor: aligned.constant(stored[tensor]).value, label
            )
        return lower(imported.module, weights), imported.values
    except tvm.error.InternalError as error:
        raise BadInput(
            f"{label}: TVM cannot compile one of its operators ({str(error).strip()[:600]}); "
            "export it with float types, or with another opset"
        ) from None


def _function_for(kernel: Kernel, outgrows_caches: bool) -> ParsedFunction:
    function = parse_function(kernel.name, kernel.function, kernel.name)
    weight_bytes = sum(function.signature.arguments[n].nbytes for n in kernel.constants)
    return replace(
        function,
        constants=kernel.constants,
        cold_constants=outgrows_caches and weight_bytes > _NEGLIGIBLE_WEIGHT_BYTES,
        calls=kernel.calls,
        rivals=kernel.rivals,
    )
