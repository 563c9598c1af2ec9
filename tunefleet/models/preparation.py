"""Makes an ONNX model ready to import: shapes bound, constants folded, operators checked."""

from collections.abc import Collection, Mapping
from pathlib import Path

import onnx
import onnx.inliner
import onnxruntime

from tunefleet.core import dtypes
from tunefleet.core.signatures import Argument
from tunefleet.errors import BadInput, suggest
from tunefleet.formats.onnx_files import parts_of, read_model

_STANDARD_DOMAINS = ("", "ai.onnx")
_FATAL_ONLY = 4
_UNWANTED_REWRITES = [
    # It would put a reshape between a matmul and its epilogue.
    "MatMulAddFusion",
    # These change the results: of integer divisions, and of quantised layers.
    "DivMulFusion",
    "DoubleQDQPairsRemover",
    "WeightBiasQuantization",
]


def bind_inputs(
    model: onnx.ModelProto,
    shapes: Mapping[str, list[int]],
    dims: Mapping[str, list[int]],
    label: str,
) -> list[Argument]:
    """Fixes every input's shape in place. An input with a stored value counts as a weight."""
    graph = model.graph
    weights = {tensor.name for tensor in graph.initializer}
    for position in reversed(range(len(graph.input))):
        if graph.input[position].name in weights:
            del graph.input[position]
    # Before version 4, weights had to be listed as inputs.
    model.ir_version = max(model.ir_version, 4)
    inputs = {value.name: value for value in graph.input}
    for name in sorted(shapes.keys() - inputs.keys()):
        raise BadInput(f"{label} has no input '{name}' ({suggest(name, inputs)})")
    sizes = named_sizes(model, dims, label)
    for name, shape in shapes.items():
        _set_shape(inputs[name], shape, sizes, label)
    for value in inputs.values():
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_param in sizes:
                dim.dim_value = sizes[dim.dim_param]
    if unbound := [problem for value in inputs.values() if (problem := _unbound(value))]:
        raise BadInput(f"{label}: {'; '.join(unbound)}")
    # They may have been inferred for other sizes.
    del graph.value_info[:]
    return [_argument(value, label) for value in inputs.values()]


def inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    return onnx.inliner.inline_local_functions(model) if model.functions else model


def options_for(folder: Path, threads: int) -> onnxruntime.SessionOptions:
    """For a model whose weights are in this folder."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, _FATAL_ONLY
    options.add_session_config_entry(
        "session.model_external_initializers_file_folder_path", str(folder)
    )
    return options


def fold(
    model: onnx.ModelProto, folder: Path, supported: Collection[str], label: str
) -> tuple[onnx.ModelProto, onnxruntime.InferenceSession]:
    """onnxruntime folds constants and batch norms. Also gives its session for the folded model.

    The weights of both models are in the folder.
    """
    model = inlined(model)
    nodes = list(parts_of(model.graph, onnx.NodeProto))
    if any(node.domain not in _STANDARD_DOMAINS for node in nodes):
        _refuse_unsupported(nodes, supported, label)
    try:
        folded, session = _fold_once(model, folder / "folded.onnx")
        # It expands some operators into others only after folding, and those ask for shapes again.
        if any(node.op_type == "Shape" for node in folded.graph.node):
            del session
            folded, session = _fold_once(folded, folder / "refolded.onnx")
    except Exception as error:
        _refuse_unsupported(nodes, supported, label)
        raise cannot_run(error, label) from None
    _refuse_unsupported(list(parts_of(folded.graph, onnx.NodeProto)), supported, label)
    return folded, session


def cannot_run(error: Exception, label: str) -> BadInput:
    return BadInput(
        f"{label}: onnxruntime cannot run it, so no result could be checked: "
        f"{str(error).strip()[:600]}\nCheck the shapes, or give --inputs that suit it"
    )


def _fold_once(
    model: onnx.ModelProto, path: Path
) -> tuple[onnx.ModelProto, onnxruntime.InferenceSession]:
    options, weights = options_for(path.parent, 1), path.with_suffix(".weights")
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(path)
    options.add_session_config_entry(
        "session.optimized_model_external_initializers_file_name", weights.name
    )
    # It would copy every matrix, for a session that runs only a few times.
    options.add_session_config_entry("session.disable_prepacking", "1")
    session = onnxruntime.InferenceSession(
        model.SerializeToString(),
        options,
        ["CPUExecutionProvider"],
        disabled_optimizers=_UNWANTED_REWRITES,
    )
    return read_model(path, {weights.name: weights}, "the folded model"), session


def _refuse_unsupported(
    nodes: list[onnx.NodeProto], supported: Collection[str], label: str
) -> None:
    names = {
        node.op_type if node.domain in _STANDARD_DOMAINS else f"{node.domain}.{node.op_type}"
        for node in nodes
    }
    if unsupported := sorted(names - set(supported)):
        raise BadInput(
            f"{label} uses unsupported operators: {', '.join(unsupported)}; export it without "
            "them, or cut them off with onnx.utils.extract_model"
        )


def named_sizes(
    model: onnx.ModelProto, dims: Mapping[str, list[int]], label: str
) -> dict[str, int]:
    named = {dim.dim_param for v in model.graph.input for dim in v.type.tensor_type.shape.dim}
    for name, values in dims.items():
        if name in named and len(set(values)) > 1:
            raise BadInput(f"{label}: a model takes one value for '{name}'; use a job for each")
    return {name: values[0] for name, values in dims.items() if name in named}


def _set_shape(
    value: onnx.ValueInfoProto, shape: list[int], sizes: dict[str, int], label: str
) -> None:
    """Also notes the sizes that this gives to named dimensions, which other inputs may share."""
    tensor = value.type.tensor_type
    if not tensor.HasField("shape"):
        tensor.shape.dim.extend(onnx.TensorShapeProto.Dimension() for _ in shape)
    declared = tensor.shape.dim
    if len(declared) != len(shape) or any(
        0 < dim.dim_value != size for dim, size in zip(declared, shape, strict=True)
    ):
        raise BadInput(
            f"{label}: input '{value.name}' has the shape {_shown(value)}, which "
            f"{'x'.join(map(str, shape))} does not fit; correct its --shape"
        )
    for dim, size in zip(declared, shape, strict=True):
        if dim.dim_param:
            sizes.setdefault(dim.dim_param, size)
        dim.dim_value = size


def _unbound(value: onnx.ValueInfoProto) -> str | None:
    tensor = value.type.tensor_type
    if not value.type.HasField("tensor_type"):
        return f"input '{value.name}' is not a tensor; export the model with tensors only"
    if not tensor.HasField("shape"):
        return f"input '{value.name}' has no shape: give --shape {value.name}=1x128, with its sizes"
    dims = tensor.shape.dim
    names = [repr(d.dim_param or f"axis {n}") for n, d in enumerate(dims) if d.dim_value < 1]
    if not names:
        return None
    example = [d.dim_value if d.dim_value > 0 else 128 if n else 1 for n, d in enumerate(dims)]
    return (
        f"input '{value.name}' has no size for {', '.join(names)}: give "
        f'--shape {value.name}={"x".join(map(str, example))}, or "shapes" in the workload'
    )


def _shown(value: onnx.ValueInfoProto) -> str:
    dims = value.type.tensor_type.shape.dim
    return f"[{', '.join(str(dim.dim_value or dim.dim_param or '?') for dim in dims)}]"


def _argument(value: onnx.ValueInfoProto, label: str) -> Argument:
    tensor = value.type.tensor_type
    known = tensor.elem_type in onnx.helper.get_all_tensor_dtypes()
    dtype = str(onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)) if known else "unknown"
    if dtype not in dtypes.SUPPORTED:
        raise BadInput(
            f"{label}: input '{value.name}' holds no numbers that can be checked; "
            f"use one of {', '.join(dtypes.SUPPORTED)}"
        )
    shape = tuple(dim.dim_value for dim in tensor.shape.dim)
    return Argument(name=value.name, shape=shape, dtype=dtype, role="input")
