"""Branches, loops, sequences and optional values. The last two exist only while importing."""

from collections.abc import Sequence
from functools import partial

from tunefleet.models import sizes
from tunefleet.models.graph import Tensor, Unsupported, constant
from tunefleet.models.operators.registry import converts
from tunefleet.models.operators.source import Source, Value
from tunefleet.models.primitives import actions
from tunefleet.models.primitives import movement as move
from tunefleet.models.primitives.actions import Turn
from tunefleet.models.sizes import Dim

_MOST_UNROLLED_TURNS = 1024
_NO_SEQUENCES = (
    "it passes on a sequence or an optional value, and only a run knows which way it goes; "
    "pass tensors instead"
)


class _MayStop(Exception):
    """A loop's condition is not always true."""


@converts("If", "then_branch else_branch")
def _if(source: Source) -> tuple[Value, ...]:
    graphs = source.get("then_branch"), source.get("else_branch")
    if (flag := source.x.constant) is not None:
        return tuple(source.run(graphs[not flag.item()], []))
    sides = (partial(lambda graph: _tensors(source.run(graph, [])), graph) for graph in graphs)
    return tuple(actions.branch(source.x, *sides))


@converts("Loop", "body")
def _loop(source: Source) -> tuple[Value, ...]:
    count, first = source.operand(0), source.operand(1) or constant(True)
    turns = actions.elements_of(count)[0] if count else sizes.LARGEST
    initial, body = source.values[2:], source.get("body")
    if not all(isinstance(value, Tensor) for value in initial):
        return _unrolled(source, turns, first)
    turns, carried_count = sizes.minimum(turns, sizes.LARGEST), len(initial)

    def turn(number: Dim, carried: list[Tensor]) -> Turn:
        again, *rest = _tensors(source.run(body, [move.from_sizes(number), *carried]))
        return Turn([move.reshape(again, first.shape), *rest[:carried_count]], rest[carried_count:])

    def unconditional(number: Dim, carried: list[Tensor]) -> Turn:
        given = turn(number, [first, *carried])
        if not _is_true(given.carried[0]):
            raise _MayStop
        return Turn(given.carried[1:], given.scanned)

    try:
        if not (count and _is_true(first)):
            raise _MayStop
        done = actions.loop(turns, _tensors(initial), unconditional)
        return *done.carried, *done.scanned
    except _MayStop:
        done = actions.loop(turns, [first, *_tensors(initial)], turn, has_condition=True)
        return *done.carried[1:], *done.scanned


def _unrolled(source: Source, turns: Dim, again: Value) -> tuple[Value, ...]:
    carried, scanned = source.values[2:], []
    if not isinstance(turns, int) or turns > _MOST_UNROLLED_TURNS:
        raise Unsupported(_NO_SEQUENCES)
    for number in range(turns):
        if not isinstance(again, Tensor) or again.constant is None:
            raise Unsupported(_NO_SEQUENCES)
        if not again.constant.item():
            break
        again, *rest = source.run(source.get("body"), [constant(number, "int64"), again, *carried])
        carried, rest = rest[: len(carried)], rest[len(carried) :]
        scanned.append(_tensors(rest))
    return *carried, *(move.stack(parts, 0) for parts in zip(*scanned, strict=True))


@converts(
    "Scan",
    "body directions num_scan_inputs scan_input_axes scan_input_directions scan_output_axes "
    "scan_output_directions",
)
def _scan(source: Source) -> tuple[Tensor, ...]:
    if source.opset >= 9:
        return tuple(_scanned(source, source.inputs))
    if source.operand(0):
        raise Unsupported("it has sequence lengths; convert the model to opset 9 or later")
    given = _tensors(source.values[1:])

    def of_one(number: Dim, _: list[Tensor]) -> Turn:
        return Turn([], _scanned(source, [move.take_one(x, 0, number) for x in given]))

    return tuple(actions.loop(given[0].shape[0], [], of_one).scanned)


def _scanned(source: Source, given: list[Tensor]) -> list[Tensor]:
    count = source.get("num_scan_inputs")
    initial, inputs = given[:-count], given[-count:]
    axes = source.get("scan_input_axes", [0] * count)
    backward = source.get("scan_input_directions") or source.get("directions") or [0] * count
    length = inputs[0].shape[axes[0]]
    for x, axis in zip(inputs, axes, strict=True):
        actions.require_equal(length, x.shape[axis])

    def turn(number: Dim, carried: list[Tensor]) -> Turn:
        places = (length - 1 - number if flag else number for flag in backward)
        results = _tensors(
            source.run(source.get("body"), [*carried, *map(move.take_one, inputs, axes, places)])
        )
        return Turn(results[: len(initial)], results[len(initial) :])

    done, outputs = actions.loop(length, initial, turn), []
    unset = [0] * len(done.scanned)
    settings = (source.get(f"scan_output_{name}", unset) for name in ("axes", "directions"))
    for stack, axis, is_backward in zip(done.scanned, *settings, strict=True):
        order = [*range(1, stack.rank)]
        order.insert(axis % stack.rank, 0)
        outputs.append(move.transpose(move.flip(stack, 0) if is_backward else stack, order))
    return [*done.carried, *outputs]


def _is_true(flag: Tensor) -> bool:
    return flag.constant is not None and bool(flag.constant.all())


def _tensors(values: Sequence[Value]) -> list[Tensor]:
    if len(tensors := [value for value in values if isinstance(value, Tensor)]) < len(values):
        raise Unsupported(_NO_SEQUENCES)
    return tensors


def _items(source: Source) -> list[Tensor]:
    items = source.values[0]
    assert isinstance(items, list)
    return [*items]


@converts("SequenceEmpty SequenceConstruct", "dtype")
def _sequence(source: Source) -> list[Tensor]:
    return source.inputs


@converts("SequenceLength")
def _sequence_length(source: Source) -> Tensor:
    return constant(len(_items(source)), "int64")


@converts("SequenceAt")
def _sequence_at(source: Source) -> Tensor:
    items, position = _items(source), source[1]
    if position.constant is None and len({x.shape for x in items}) == 1:
        actions.check_indices(position, [len(items)], f"'{source.node.input[1]}' is a position")
        return move.take(move.stack(items, 0), move.reshape(position, ()), 0)
    return items[(source.integers(1) or [0])[0]]


@converts("SequenceErase")
def _sequence_erase(source: Source) -> list[Tensor]:
    items = _items(source)
    items.pop(*source.integers(1) or ())
    return items


@converts("SequenceInsert")
def _sequence_insert(source: Source) -> list[Tensor]:
    items = _items(source)
    items.insert((source.integers(2) or [len(items)])[0], source[1])
    return items


@converts("ConcatFromSequence", "axis new_axis")
def _concat_from_sequence(source: Source) -> Tensor:
    return (move.stack if source.get("new_axis") else move.concat)(
        _items(source), source.get("axis")
    )


@converts("SplitToSequence", "axis keepdims")
def _split_to_sequence(source: Source) -> list[Tensor]:
    x, axis, given = source.x, source.axis(0), source.operand(1)
    if given and given.rank:
        return move.split(x, axis, [*map(actions.as_length, actions.elements_of(given))])
    (step,), size = source.integers(1) or [1], x.shape[axis]
    if not isinstance(size, int):
        raise Unsupported("the length of its sequence would vary; give that axis one size")
    parts = move.split(x, axis, [min(step, size - start) for start in range(0, size, step)])
    return parts if given or source.get("keepdims", 1) else [move.squeeze(p, [axis]) for p in parts]


@converts("Optional OptionalGetElement", "type")
def _optional(source: Source) -> Value:
    return next(iter(source.values), None)


@converts("OptionalHasElement")
def _has_element(source: Source) -> Tensor:
    return constant(_optional(source) is not None)
