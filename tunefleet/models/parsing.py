"""Turns an uploaded ONNX model into the functions to tune, and what its library is built from."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from tunefleet.compiler.workloads import parse_function
from tunefleet.core import tensors
from tunefleet.core.hardware import BFLOAT16_DOT, BYTE_DOT, NEON_DOT
from tunefleet.core.model_plan import ErrorLimit
from tunefleet.core.model_program import Cache, Port, Program
from tunefleet.core.tensors import Array
from tunefleet.errors import BadInput
from tunefleet.formats import onnx_files
from tunefleet.models import (
    calibration,
    evidence,
    precision,
    preparation,
    rewrites,
    sampling,
    sizes,
    variants,
)
from tunefleet.models.catalogue import Task
from tunefleet.models.formulas import VARIABLES
from tunefleet.models.graph import Tensor
from tunefleet.models.importing.importer import Imported, Importer, NeedsValues
from tunefleet.models.lowering import Lowered, lower
from tunefleet.models.sample_sizes import Points
from tunefleet.models.weights import WeightsFile
from tunefleet.models.witnesses import Witnesses
from tunefleet.protocol.steps import ModelRequest, Parsed, ParsedFunction, ParsedModel

_CACHED_MODEL_BYTES = 24 << 20
"""Past this, a kernel's weights have left the last cache by the time that it runs again."""
_NEGLIGIBLE_WEIGHT_BYTES = 256 << 10
_LARGEST_PINNED = 64
_DOT_TYPES = {BFLOAT16_DOT: "bfloat16", BYTE_DOT: "uint8"}
_TYPE_NAMES = {"bf16": "bfloat16", "int8": "int8"}


def parse_model(request: ModelRequest) -> Parsed:
    workload, label, files = request.workload, request.label, request.files
    VARIABLES.clear()
    given = [tensors.read_samples(content, label) for content in request.samples]
    model = preparation.prepared(onnx_files.read_model(files.model, files.external, label))
    dims = preparation.named_sizes(model, workload.dims, label)
    inputs = preparation.bind_inputs(model, workload.shapes, dims, label)
    preparation.declare_shapes(model, {name: x.shape for name, x in inputs.tensors.items()})
    with WeightsFile(files.model.with_name("computed.weights")) as computed:
        importer = Importer(model, files.model.parent, computed.keep, label, request.for_cpu)
        imported, warnings = _imported(importer, inputs.tensors, given, label)
    if request.precision != "model":
        precision.mark_products(model.graph, imported.values)
    graph, caches = imported.graph, rewrites.rewrite(imported.graph)
    points, witnesses = Points(inputs, graph, label), Witnesses(imported.values, graph)
    for atom, value in points.usual.items():
        atom.usual = value
    samples = sampling.tried_samples(model, inputs, points, given, witnesses, request, bool(caches))
    witnesses.learn(samples[0].extras)
    warnings += evidence.warnings_for(samples, label)
    lengths = {graph.parameters[cache.input].shape[cache.axis] for cache in caches}
    limit = _offer_fewer_bits(model, imported, samples, request)
    multiplies_bytes = bool({BYTE_DOT, NEON_DOT} & {*request.features}) or not request.for_cpu
    dot_types = [_DOT_TYPES[x] for x in request.features if x in _DOT_TYPES and request.for_cpu]
    device = variants.Device(
        request.for_cpu, multiplies_bytes, request.has_only_avx2, dot_types, limit is not None
    )
    with WeightsFile(request.weights) as weights:
        lowered = lower(graph, weights, points.smallest(lengths), bool(caches), device)
    rounds = any(one.rounds for site in lowered.plan.sites for one in site.implementations)
    if request.precision in _TYPE_NAMES and not rounds:
        warnings.append(
            f"{label} has no float32 matmul or convolution that {_TYPE_NAMES[request.precision]} "
            "would make faster, so its precision is unchanged"
        )

    functions = []
    for task in lowered.tasks:
        try:
            functions.append(_function_for(task, weights.size > _CACHED_MODEL_BYTES))
        except BadInput as error:
            warnings.append(f"{str(error).partition(';')[0]}, so it keeps its default schedule")
    if not functions:
        raise BadInput(f"{label} computes nothing that could be tuned; check that it is the model")
    arrays = io.BytesIO()
    np.savez(arrays, *(array for sample in samples for array in sample.inputs.values()))
    program = _described(lowered, model, imported, caches)
    parsed = ParsedModel(
        module_json=program.model_dump_json().encode(),
        obstacle=program.obstacle_on_a_gpu,
        plan=lowered.plan.model_copy(update={"limit": limit}),
        arguments=sampling.arguments_at(inputs, points.usual),
        inputs=arrays.getvalue(),
        dims=dims,
        warnings=warnings,
        weight_extents=weights.extents,
    )
    return Parsed(functions, [name for sample in given for name in sample], parsed)


def _offer_fewer_bits(
    model: onnx.ModelProto,
    imported: Imported,
    samples: Sequence[evidence.Sample],
    request: ModelRequest,
) -> ErrorLimit | None:
    """Under a limit, every second one of the user's samples is held out for the check."""
    seen, limit = tuple(n for n, sample in enumerate(samples) if sample.is_given), None
    if request.max_error is not None:
        limit = ErrorLimit(max_error=request.max_error, seen=seen[::2], held_out=seen[1::2])
    if request.precision != "model":
        feeds = [samples[n].inputs for n in (limit.seen if limit else seen)]
        calibration.make_offers(model, imported, feeds, request)
    return limit


def _imported(
    importer: Importer, inputs: dict[str, Tensor], given: Sequence[Mapping[str, Array]], label: str
) -> tuple[Imported, list[str]]:
    """An input that decides an axis is held to its values, if all the samples agree on those."""
    pinned: dict[str, Array] = {}
    while True:
        try:
            imported = importer.run(inputs, pinned)
            break
        except NeedsValues as error:
            names = error.inputs - pinned.keys()
            if not names or not all(_is_settled(inputs[name], name, given) for name in names):
                raise
            pinned |= {name: given[0][name].astype(inputs[name].dtype) for name in names}
    return imported, [
        f"{label}: input '{name}' decides how the model is built, so the result takes only the "
        f"samples' values for it, {values.tolist()}"
        for name, values in sorted(pinned.items())
    ]


def _is_settled(x: Tensor, name: str, given: Sequence[Mapping[str, Array]]) -> bool:
    values = [sample.get(name) for sample in given]
    if not values or (first := values[0]) is None or first.size > _LARGEST_PINNED:
        return False
    return first.shape == x.shape and all(np.array_equal(first, other) for other in values)  # type: ignore[arg-type]


def _described(
    lowered: Lowered, model: onnx.ModelProto, imported: Imported, caches: list[Cache]
) -> Program:
    graph, outputs = model.graph, imported.outputs
    ports = [n for n, x in enumerate(outputs) for _ in (x if isinstance(x, list) else [x])]
    facts = {
        "inputs": tuple(map(_port, graph.input, imported.graph.parameters)),
        "outputs": tuple(map(_port, graph.output, outputs)),
        "result_ports": tuple(ports),
        "caches": tuple(c.model_copy(update={"output": ports[c.output]}) for c in caches),
        "metadata": _metadata_of(model),
    }
    return lowered.program.model_copy(update=facts)


def _port(declared: onnx.ValueInfoProto, value: Tensor | list[Tensor]) -> Port:
    if isinstance(value, list):
        return Port(name=declared.name, shape=None, dtype=value[0].dtype if value else "float32")
    shape = tuple(n if sizes.low(size) == (n := sizes.high(size)) else None for size in value.shape)
    return Port(name=declared.name, shape=shape, dtype=value.dtype)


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


def _function_for(task: Task, outgrows_caches: bool) -> ParsedFunction:
    function = parse_function(task.name, task.function, task.name)
    weight_bytes = sum(function.signature.arguments[n].nbytes for n in task.constants)
    return replace(
        function,
        constants=task.constants,
        cold_constants=outgrows_caches and weight_bytes > _NEGLIGIBLE_WEIGHT_BYTES,
        calls=task.calls,
        kernel=task.name,
        rivals=task.rivals,
    )
