"""Replaces patterns of nodes with what runs faster."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tunefleet.core.model_program import Cache
from tunefleet.core.tensors import Array
from tunefleet.models import sizes
from tunefleet.models.formulas import Index, term
from tunefleet.models.graph import (
    Action,
    Computed,
    Graph,
    Node,
    Tensor,
    compute,
    constant,
    graphs_in,
    link,
    opened,
)
from tunefleet.models.primitives import caches
from tunefleet.models.primitives import elementwise as op
from tunefleet.models.primitives import movement as move
from tunefleet.models.primitives.windows import Convolution
from tunefleet.models.sizes import Dim

UNFOLD = "unfold"
_Rewrite = Callable[[Computed, Graph], Tensor | None]


def rewrite(main: Graph) -> list[Cache]:
    """Returns the caches that a session can keep. Each `output` is a place among the results."""
    link(main)
    for graph in list(graphs_in(main)):
        _apply(_channel_shuffle, graph)
        _apply(_scaled_convolution, graph)
        _apply(_before_the_reshape, graph)
    if main.for_cpu:
        _apply(_growing_cache, main)
    link(main)
    found = _keep_caches(main)
    link(main)
    return found


def _apply(rule: _Rewrite, graph: Graph) -> None:
    """The last of a rule's nodes takes over the old node's result, so its readers stay."""
    nodes = []
    for node in graph.nodes:
        with opened() as made:
            result = rule(node, graph) if isinstance(node, Computed) else None
        if result is not None:
            origins = _origins_behind(node, {x for n in made.nodes for x in n.inputs})
            for new in made.nodes:
                new.origins = origins
            made.nodes[-1].outputs = node.outputs
            node.outputs[0].producer = made.nodes[-1]
        nodes += [node] if result is None else made.nodes
    graph.nodes = nodes


def _origins_behind(node: Node, still_read: set[Tensor]) -> tuple[str, ...]:
    """Of a node that is replaced, and of those that go with it."""
    gone = (x.producer for x in node.inputs if x.producer and x.only_user and x not in still_read)
    return *(name for each in gone for name in _origins_behind(each, still_read)), *node.origins


def _only_source(node: Computed | None, name: str) -> Computed | None:
    source = node and node.inputs[0].only_user and node.inputs[0].producer
    return source if isinstance(source, Computed) and source.name == name else None


def _channel_shuffle(node: Computed, _: Graph) -> Tensor | None:
    """As one node, it can read and write images with their channels last."""
    swap = _only_source(node, "transpose") if node.name == "reshape" else None
    if not swap or not (split := _only_source(swap, "reshape")):
        return None
    x, parts = split.inputs[0], split.output.shape
    if x.shape != node.output.shape or swap.detail != (0, 2, 1, *range(3, x.rank + 1)):
        return None
    if (parts[0], *parts[3:]) != (x.shape[0], *x.shape[2:]):
        return None
    groups, width = map(term, parts[1:3])

    def source(index: Index) -> Index:
        return move.replaced(index, 1, index[1] % groups * width + index[1] // groups)

    return move.viewed("shuffle", x, x.shape, source)


def _scaled_convolution(node: Computed, _: Graph) -> Tensor | None:
    """Factors and offsets for each channel, such as a batch norm's, join its weights and bias."""
    user, steps, x = node.output.only_user, list[tuple[str, Array]](), node.output
    if user and _by_channel(user):
        return None
    while (not steps or x.only_user) and (step := _by_channel(x.producer)):
        x = step[0]
        steps.insert(0, step[1:])
    conv = x.producer
    if not (x.only_user and isinstance(conv, Computed) and isinstance(conv.detail, Convolution)):
        return None
    # What is rounded must be what the file holds.
    if conv.may_round:
        return None
    if (weights := conv.inputs[1].constant) is None or [name for name, _ in steps] in ([], ["add"]):
        return None
    scale, offset = np.ones(1, x.dtype), np.zeros(1, x.dtype)
    for name, values in steps:
        scale, offset = (
            (scale, offset + values) if name == "add" else (scale * values, offset * values)
        )
    operands = [conv.inputs[0], constant(weights * scale)]
    result = compute("conv", "window", x.shape, x.dtype, operands, conv.write, detail=conv.detail)
    return op.add(result, move.along(constant(offset), 1, x.rank)) if offset.any() else result


def _by_channel(node: Node | None) -> tuple[Tensor, str, Array] | None:
    """If it adds or multiplies by a finite number for each channel: its input, and those."""
    if not isinstance(node, Computed) or node.name not in ("add", "multiply"):
        return None
    for x, other in (node.inputs, node.inputs[::-1]):
        shape = (*[1] * (x.rank - other.rank), *other.shape)
        is_by_channel = x.shape == node.output.shape and {*shape[:1], *shape[2:]} == {1}
        if is_by_channel and x.dtype == "float32" and (values := other.constant) is not None:
            return (x, node.name, values.reshape(-1)) if np.isfinite(values).all() else None
    return None


def _before_the_reshape(node: Computed, _: Graph) -> Tensor | None:
    """Work on a matmul's rows joins its kernel, though a reshape has numbered them anew."""
    shape = node.output.shape
    sources = (x.producer for x in node.inputs if x.shape == shape and node.kind == "elementwise")
    behind = (each.inputs[0] for each in sources if each and each.name == "reshape")
    rows = next((x for x in behind if x.shape[-1:] == shape[-1:] and _follows_a_matmul(x)), None)
    if rows is None or any(x.shape != shape and {*x.shape[:-1]} - {1} for x in node.inputs):
        return None
    operands = [
        move.reshape(x, rows.shape) if x.shape == shape else _as_a_row(x) for x in node.inputs
    ]
    result = op.each(node.name, node.detail, *operands, dtype=node.output.dtype, copies=node.copies)
    return move.reshape(result, shape)


def _as_a_row(x: Tensor) -> Tensor:
    if x.rank < 2:
        return x
    row = move.reshape(x, x.shape[-1:])
    return replace(row, is_data=True) if x.is_data else row


def _follows_a_matmul(x: Tensor) -> bool:
    while isinstance(node := x.producer, Computed) and node.kind == "elementwise":
        x = next((each for each in node.inputs if each.shape == x.shape), node.inputs[0])
    return isinstance(node, Computed) and node.name == "matmul" and node.inputs[1].rank == 2


def _growing_cache(node: Computed, main: Graph) -> Tensor | None:
    """An input of any length that, with more rows, becomes an output."""
    if node.name != "concat" or len(node.inputs) != 2 or node.output not in main.results:
        return None
    past, new = node.inputs
    if past not in main.parameters or len(past.users) > 1 or not _varies(past.shape[node.detail]):
        return None
    return caches.extended(past, new, node.detail) if node.detail else None


def _keep_caches(main: Graph) -> list[Cache]:
    readers = [x for graph in graphs_in(main) for node in graph.nodes for x in node.inputs]
    readers += [x for graph in graphs_in(main) for x in graph.results]
    found = {}
    for place, result in enumerate(main.results):
        view = result.producer
        if not (isinstance(view, Computed) and move.axes_of(result)):
            continue
        if not caches.is_rows(rows := view.inputs[0]) or main.results.count(result) > 1:
            continue
        extend = rows.producer
        assert isinstance(extend, Action)
        past, axis = extend.inputs[0], sizes.low(extend.sizes[0])
        is_present = view.detail == (*range(1, axis + 1), 0, *range(axis + 1, rows.rank))
        is_alone = past in main.parameters and readers.count(past) == 1
        if is_present and is_alone and _varies(past.shape[axis]):
            found[past] = Cache(input=main.parameters.index(past), output=place, axis=axis), rows
    # A cache that is kept has no shape of its own to tell the size of a batch.
    told = {size for x in main.parameters if x not in found for size in x.shape}
    kept = []
    for past, (cache, rows) in found.items():
        others = (size for axis, size in enumerate(past.shape) if axis != cache.axis)
        if all(not _varies(size) or size in told for size in others):
            present = main.results[cache.output]
            main.results[cache.output] = copy = Tensor(present.shape, present.dtype)
            copy.producer = Action(UNFOLD, [rows], [copy], (cache.axis,))
            main.nodes.append(copy.producer)
            kept.append(cache)
    return kept


def _varies(size: Dim) -> bool:
    return not isinstance(size, int)
