"""Turns an uploaded ONNX model into the functions to tune, and what its library is built from."""

import io
from dataclasses import replace

import numpy as np
import tvm

from tunefleet.compiler.workloads import parse_function
from tunefleet.core import tensors
from tunefleet.errors import BadInput
from tunefleet.formats import onnx_files
from tunefleet.models import importer, preparation
from tunefleet.models.evidence import most_telling
from tunefleet.models.inputs import candidate_inputs
from tunefleet.models.lowering import lower
from tunefleet.models.operators.registry import OPERATORS
from tunefleet.protocol.steps import ModelRequest, Parsed, ParsedModel

_CACHED_MODEL_BYTES = 24 << 20
"""Past this, a kernel's weights have left the last cache by the time that it runs again."""
_NEGLIGIBLE_WEIGHT_BYTES = 256 << 10


def parse_model(request: ModelRequest) -> Parsed:
    workload, label = request.workload, request.label
    samples = tensors.read_samples(request.samples, label) if request.samples else {}
    model = onnx_files.read_model(request.onnx, label)
    dims = preparation.named_sizes(model, workload.dims, label)
    arguments = preparation.bind_inputs(model, workload.shapes, workload.dims, label)
    candidates = candidate_inputs(model.graph, arguments, samples, workload.input_ranges, label)
    model, session = preparation.fold(model, OPERATORS, label)
    inputs, warnings = most_telling(candidates, model.graph, session, label)
    del session
    outgrows_caches = model.ByteSize() > _CACHED_MODEL_BYTES
    try:
        lowered = lower(importer.import_model(model, label))
    except tvm.error.InternalError as error:
        raise BadInput(
            f"{label}: TVM cannot compile one of its operators ({str(error).strip()[:600]}); "
            "export it with float types, or with another opset"
        ) from None

    functions = []
    for kernel in lowered.kernels:
        try:
            function = parse_function(kernel.name, kernel.function, kernel.name)
        except Exception as error:
            cause = error if isinstance(error, BadInput) else f"{kernel.name}: its shapes vary"
            warnings.append(f"{str(cause).partition(';')[0]}, so it keeps its default schedule")
            continue
        weight_bytes = sum(function.signature.arguments[n].nbytes for n in kernel.constants)
        functions.append(
            replace(
                function,
                constants=kernel.constants,
                cold_constants=outgrows_caches and weight_bytes > _NEGLIGIBLE_WEIGHT_BYTES,
                calls=kernel.calls,
                rivals=kernel.rivals,
            )
        )
    if not functions:
        raise BadInput(f"{label} computes nothing that could be tuned; check that it is the model")
    stream = io.BytesIO()
    np.savez(stream, *inputs.values())
    module_json = str(tvm.ir.save_json(lowered.module)).encode()
    parsed = ParsedModel(module_json, lowered.plan, arguments, stream.getvalue(), dims, warnings)
    return Parsed(functions, list(samples), parsed)
