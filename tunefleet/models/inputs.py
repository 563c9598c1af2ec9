"""The inputs that a model is checked and timed on: the user's samples, or seeded ones."""

from collections.abc import Iterator, Mapping

import numpy as np
import onnx

from tunefleet.core import dtypes, tensors
from tunefleet.core.limits import MAX_TENSOR_BYTES
from tunefleet.core.signatures import Argument, Signature
from tunefleet.core.tensors import Array
from tunefleet.errors import BadInput, suggest

_SEED, _SEEDS_APART = 30_000, 1_000
_Range = tuple[float, float]
_OTHER_RANGES = (((0, 1), (1, 17)), ((-8, 8), (1, 3)), ((0, 256), (1, 64)), ((0, 1), (0, 2)))
"""For floats, and for integers that index no table: scores and limits, logits, pixels, masks."""
KEEP_VALUES = ("Cast", "Expand", "Flatten", "Identity", "Reshape", "Slice", "Squeeze", "Unsqueeze")


def candidate_inputs(
    graph: onnx.GraphProto,
    declared: list[Argument],
    samples: Mapping[str, Array],
    ranges: Mapping[str, _Range],
    label: str,
    number: int = 0,
    is_decoder: bool = False,
) -> Iterator[dict[str, Array]]:
    """The usual inputs, and then others for a model that those do not suit. Samples never vary.

    Each `number` gives other random values. A decoder's mask tells its length, so it is all ones.
    """
    rows = _rows_indexed(graph)
    arguments = tuple(a.model_copy(update={"index_limit": rows.get(a.name)}) for a in declared)
    signature, names = Signature(arguments=arguments, flop_count=0), [a.name for a in arguments]
    if signature.nbytes > MAX_TENSOR_BYTES:
        raise BadInput(f"{label}: its inputs take over {MAX_TENSOR_BYTES >> 30} GiB; shrink them")
    for name in sorted(ranges.keys() - set(names)):
        raise BadInput(f"{label}: input_ranges names '{name}', no input ({suggest(name, names)})")
    given = tensors.match_samples(signature, samples, label)
    bounds = tensors.match_ranges(signature, ranges, label)
    longest = max((a.shape[1] for a in arguments if len(a.shape) > 1), default=1)

    def values(n: int, attempt: int) -> Array:
        argument, seed = arguments[n], _SEED * (1 + number) + attempt * _SEEDS_APART + n
        if n in given:
            return samples[argument.name].astype(tensors.numpy_type(argument.dtype), order="C")
        span = _range_of(argument, attempt)
        if argument.dtype in ("int32", "int64") and argument.index_limit is None and not attempt:
            is_length = len(argument.shape) < 2 and "len" in argument.name.lower()
            span = (longest, longest + 1) if is_length else (1, 2) if is_decoder else span
        return tensors.random_array(argument, seed, *bounds.get(n) or span)

    attempts = 1 + len(_OTHER_RANGES) * (len(given) < len(arguments))
    return ({name: values(n, turn) for n, name in enumerate(names)} for turn in range(attempts))


def resized(sample: Mapping[str, Array], arguments: list[Argument]) -> dict[str, Array]:
    """A user's values, repeated or cut to other shapes. One that gives a length gives the new."""
    pairs = [(sample[a.name], a) for a in arguments if a.name in sample]
    lengths = {
        old: new
        for values, argument in pairs
        for old, new in zip(values.shape, argument.shape, strict=True)
        if old != new and old > 1
    }
    found = {}
    for values, argument in pairs:
        if values.ndim < 2 and values.dtype.kind == "i" and values.size:
            old, is_alone = int(values.max()), argument.size < values.max()
            values = np.full_like(values, lengths[old]) if is_alone and old in lengths else values
        if values.size:
            places = (np.arange(n) % m for n, m in zip(argument.shape, values.shape, strict=True))
            found[argument.name] = np.asarray(values[np.ix_(*places)])
    return found


def _range_of(argument: Argument, attempt: int) -> _Range:
    if argument.dtype in ("int32", "int64") and argument.index_limit is None:
        # It is most likely a mask.
        return _OTHER_RANGES[attempt - 1][1] if attempt else (0, 2)
    if argument.dtype in dtypes.FLOATS and attempt:
        return _OTHER_RANGES[attempt - 1][0]
    return tensors.default_range(argument, positive=False)


def _rows_indexed(graph: onnx.GraphProto) -> dict[str, int]:
    """For each tensor that ends up indexing a stored table, the rows of the smallest such table."""
    tables = {tensor.name: tensor.dims for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute and node.output:
            tables[node.output[0]] = node.attribute[0].t.dims
    rows: dict[str, int] = {}
    for node in reversed(graph.node):
        if node.op_type in ("Gather", "GatherBlockQuantized") and len(node.input) > 1:
            axis = next((a.i for a in node.attribute if a.name in ("axis", "gather_axis")), 0)
            shape = tables.get(node.input[0], ())
            name, count = node.input[1], shape[axis] if -len(shape) <= axis < len(shape) else 0
        elif node.op_type in KEEP_VALUES and node.input and node.output:
            name, count = node.input[0], rows.get(node.output[0], 0)
        else:
            continue
        if count:
            rows[name] = min(count, rows.get(name, count))
    return rows
