"""The inputs that a model is checked and timed on: the user's samples, or seeded ones."""

from collections.abc import Mapping

import onnx

from tunefleet.core import tensors
from tunefleet.core.limits import MAX_TENSOR_BYTES
from tunefleet.core.signatures import Argument, Signature
from tunefleet.core.tensors import Array
from tunefleet.errors import BadInput, suggest

_SEED = 30_000
_KEEP_VALUES = ("Cast", "Expand", "Flatten", "Identity", "Reshape", "Slice", "Squeeze", "Unsqueeze")


def make_inputs(
    graph: onnx.GraphProto,
    declared: list[Argument],
    samples: Mapping[str, Array],
    ranges: Mapping[str, tuple[float, float]],
    label: str,
) -> dict[str, Array]:
    rows = _rows_indexed(graph)
    arguments = tuple(a.model_copy(update={"index_limit": rows.get(a.name)}) for a in declared)
    signature, names = Signature(arguments=arguments, flop_count=0), [a.name for a in arguments]
    if signature.nbytes > MAX_TENSOR_BYTES:
        raise BadInput(f"{label}: its inputs take over {MAX_TENSOR_BYTES >> 30} GiB; shrink them")
    for name in sorted(ranges.keys() - set(names)):
        raise BadInput(f"{label}: input_ranges names '{name}', no input ({suggest(name, names)})")
    given = tensors.match_samples(signature, samples, label)
    bounds = tensors.match_ranges(signature, ranges, label)
    return {
        argument.name: samples[argument.name].astype(tensors.numpy_type(argument.dtype), order="C")
        if n in given
        else tensors.random_array(argument, _SEED + n, *(bounds.get(n) or _range_of(argument)))
        for n, argument in enumerate(arguments)
    }


def _range_of(argument: Argument) -> tuple[float, float]:
    """A wide integer that indexes no table is most likely a mask."""
    if argument.dtype in ("int32", "int64") and argument.index_limit is None:
        return 0, 2
    return tensors.default_range(argument, positive=False)


def _rows_indexed(graph: onnx.GraphProto) -> dict[str, int]:
    """For each tensor that ends up indexing a stored table, the rows of the smallest such table."""
    tables = {tensor.name: tensor.dims for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute and node.output:
            tables[node.output[0]] = node.attribute[0].t.dims
    rows: dict[str, int] = {}
    for node in reversed(graph.node):
        if node.op_type == "Gather" and len(node.input) == 2:
            axis = next((entry.i for entry in node.attribute if entry.name == "axis"), 0)
            shape = tables.get(node.input[0], ())
            name, count = node.input[1], shape[axis] if -len(shape) <= axis < len(shape) else 0
        elif node.op_type in _KEEP_VALUES and node.input and node.output:
            name, count = node.input[0], rows.get(node.output[0], 0)
        else:
            continue
        if count:
            rows[name] = min(count, rows.get(name, count))
    return rows
