"""Gives a model's inputs their shapes, in which each range of sizes becomes a symbol."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import onnx
import onnx.inliner

from tunefleet.core import dtypes
from tunefleet.core.ranges import SizeRange
from tunefleet.errors import BadInput, Cause, suggest
from tunefleet.formats.onnx_graphs import is_random, subgraphs_of
from tunefleet.models import sizes
from tunefleet.models.graph import Tensor
from tunefleet.models.sizes import Atom, Dim
from tunefleet.models.unsigned_bytes import make_unsigned

Given = int | SizeRange

_EXACT_IN_FLOAT32 = 2**24


@dataclass
class Inputs:
    tensors: dict[str, Tensor] = field(default_factory=dict)
    ranges: dict[Atom, SizeRange] = field(default_factory=dict)
    """By symbol."""


def prepared(model: onnx.ModelProto) -> onnx.ModelProto:
    """An input with a stored value counts as a weight. Seeds make it the same model every time."""
    graph = model.graph
    weights = {tensor.name for tensor in graph.initializer}
    for position in reversed(range(len(graph.input))):
        if graph.input[position].name in weights:
            del graph.input[position]
    # Before version 4, weights had to be listed as inputs.
    model.ir_version = max(model.ir_version, 4)
    # They may have been inferred for other sizes.
    del graph.value_info[:]
    model = onnx.inliner.inline_local_functions(model) if model.functions else model
    for node in model.graph.node:
        is_seeded = any(attribute.name == "seed" for attribute in node.attribute)
        if is_random(node) and not (is_seeded or subgraphs_of(node)):
            seed = zlib.crc32(node.output[0].encode()) % _EXACT_IN_FLOAT32
            node.attribute.append(onnx.helper.make_attribute("seed", float(seed)))
    make_unsigned(model.graph)
    return model


def declare_shapes(model: onnx.ModelProto, shapes: Mapping[str, Sequence[Dim | None]]) -> None:
    """Tells onnxruntime the sizes that are fixed, and that no others are."""
    for value in model.graph.input:
        declared = value.type.tensor_type.shape
        declared.Clear()
        declared.SetInParent()
        for size in shapes[value.name]:
            declared.dim.add(dim_value=size if isinstance(size, int) else None)


def named_sizes(
    model: onnx.ModelProto, given: Mapping[str, list[int] | SizeRange], label: str
) -> dict[str, Given]:
    named = {dim.dim_param for v in model.graph.input for dim in v.type.tensor_type.shape.dim}
    found: dict[str, Given] = {}
    for name in filter(named.__contains__, given):
        if isinstance(values := given[name], list) and len(set(values)) > 1:
            raise BadInput.about(
                "dims",
                f"{label}: a model takes one value or a range for '{name}'",
                f"give --dim {name}={min(values)}..{max(values)}",
            )
        found[name] = values[0] if isinstance(values, list) else values
    return found


def bind_inputs(
    model: onnx.ModelProto,
    shapes: Mapping[str, Sequence[Given]],
    dims: Mapping[str, Given],
    label: str,
) -> Inputs:
    values, inputs = {value.name: value for value in model.graph.input}, Inputs()
    for name in sorted(shapes.keys() - values.keys()):
        raise BadInput(f"{label} has no input '{name}' ({suggest(name, values)})")
    named = {name: _size(given, name, inputs) for name, given in dims.items()}
    given = {n: _given_shape(values[n], shapes[n], named, inputs, label) for n in shapes}
    problems = {}
    for name, value in values.items():
        shape = given[name] if name in given else _declared_shape(value, named, inputs)
        if problem := _unbound(value, shape):
            problems[name] = problem
        else:
            known = tuple(size for size in shape or () if size is not None)
            inputs.tensors[name] = Tensor(known, _dtype_of(value, label), name=name)
    if problems:
        causes = [Cause(f"shapes.{name}", cause) for name, (cause, _) in problems.items()]
        raise BadInput.of(causes, f"{label}: {'; '.join(map(': '.join, problems.values()))}")
    used = {a for x in inputs.tensors.values() for size in x.shape for a in sizes.atoms_of(size)}
    inputs.ranges = {atom: span for atom, span in inputs.ranges.items() if atom in used}
    return inputs


def _size(given: Given, name: str, inputs: Inputs) -> Dim:
    if isinstance(given, int) or given.min == given.max:
        return given if isinstance(given, int) else given.min
    atom = Atom(given.min, given.max, name, follows_inputs=True, usual=given.usual)
    inputs.ranges[atom] = given
    return atom.size


def _given_shape(
    value: onnx.ValueInfoProto,
    shape: Sequence[Given],
    named: dict[str, Dim],
    inputs: Inputs,
    label: str,
) -> list[Dim | None]:
    """Also notes the sizes that this gives to named dimensions, which other inputs may share."""
    tensor = value.type.tensor_type
    declared = tensor.shape.dim
    if not tensor.HasField("shape"):
        declared = [onnx.TensorShapeProto.Dimension() for _ in shape]
    if len(declared) != len(shape) or any(
        dim.dim_value > 0 and _ends(size) != _ends(dim.dim_value)
        for dim, size in zip(declared, shape, strict=True)
    ):
        raise BadInput.about(
            f"shapes.{value.name}",
            f"{label}: input '{value.name}' has the shape {_shown(value)}, which "
            f"{'x'.join(map(str, shape))} does not fit",
            "correct its --shape",
        )
    found: list[Dim | None] = []
    for dim, given in zip(declared, shape, strict=True):
        size = named.get(dim.dim_param)
        # Some exporters give one name, such as "?", to all of an input's axes.
        if size is None or size in found or (sizes.low(size), sizes.high(size)) != _ends(given):
            size = _size(given, dim.dim_param, inputs)
        if dim.dim_param:
            named.setdefault(dim.dim_param, size)
        found.append(size)
    return found


def _ends(given: Given) -> tuple[int, int]:
    return (given, given) if isinstance(given, int) else (given.min, given.max)


def _declared_shape(
    value: onnx.ValueInfoProto, named: dict[str, Dim], inputs: Inputs
) -> list[Dim | None] | None:
    if not value.type.tensor_type.HasField("shape"):
        return None
    dims = value.type.tensor_type.shape.dim
    for name in [dim.dim_param for dim in dims if dim.dim_param not in named]:
        parts = [named.get(part.strip()) for part in name.split("+")]
        if len(known := [part for part in parts if part is not None]) == len(parts):
            least, most = (sum(map(end, known)) for end in (sizes.low, sizes.high))
            named[name] = _size(SizeRange(min=least, max=min(most, sizes.LARGEST)), name, inputs)
    return [
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else named.get(dim.dim_param)
        for dim in dims
    ]


def _unbound(value: onnx.ValueInfoProto, shape: list[Dim | None] | None) -> tuple[str, str] | None:
    """The cause and the remedy."""
    if not value.type.HasField("tensor_type"):
        return f"input '{value.name}' is not a tensor", "export the model with tensors only"
    if shape is None:
        return (
            f"input '{value.name}' has no shape",
            f"give --shape {value.name}=1x128, with its sizes",
        )
    if None not in shape:
        return None
    axes = enumerate(zip(value.type.tensor_type.shape.dim, shape, strict=True))
    names = [repr(dim.dim_param or f"axis {n}") for n, (dim, size) in axes if size is None]
    example = [sizes.usual(size) if size else 128 if n else 1 for n, size in enumerate(shape)]
    return (
        f"input '{value.name}' has no size for {', '.join(names)}",
        f'give --shape {value.name}={"x".join(map(str, example))}, or "shapes" in the workload',
    )


def _shown(value: onnx.ValueInfoProto) -> str:
    dims = value.type.tensor_type.shape.dim
    return f"[{', '.join(str(dim.dim_value or dim.dim_param or '?') for dim in dims)}]"


def _dtype_of(value: onnx.ValueInfoProto, label: str) -> str:
    code = value.type.tensor_type.elem_type
    known = code in onnx.helper.get_all_tensor_dtypes()
    dtype = str(onnx.helper.tensor_dtype_to_np_dtype(code)) if known else "unknown"
    if dtype not in dtypes.SUPPORTED:
        raise BadInput(
            f"{label}: input '{value.name}' holds no numbers that can be checked; "
            f"use one of {', '.join(dtypes.SUPPORTED)}"
        )
    return dtype
