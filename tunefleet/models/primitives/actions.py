"""Work that has no formula: sizes read from tensors, checks, routines, branches and loops."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from tvm import tirx

from tunefleet.models import sizes
from tunefleet.models.graph import (
    Action,
    Control,
    Graph,
    Read,
    Routine,
    Tensor,
    Unsupported,
    current,
    emit,
    opened,
)
from tunefleet.models.sizes import LARGEST, Atom, Dim

_MOST_SIZES = 256


def elements_of(x: Tensor) -> list[Dim]:
    """A small tensor of integers, as sizes. One beyond 32 bits becomes the nearest within them."""
    if x.constant is not None:
        return [int(value) for value in x.constant.flat]
    if not isinstance(total := sizes.count(x.shape), int) or total > _MOST_SIZES:
        raise Unsupported("the number of its axes depends on the data")
    known = np.full(total, None) if x.known is None else x.known.reshape(-1)
    return [_read(x, n) if size is None else size for n, size in enumerate(known)]


def _read(x: Tensor, position: int) -> Dim:
    remembered, key = current().remembered, ("read", x, position)
    if key not in remembered:
        remembered[key] = Atom(-LARGEST, LARGEST)
        emit(Read("read", [x], [], position, remembered[key]))
    atom: Atom = remembered[key]
    return atom.size


def require_equal(a: Dim, b: Dim) -> None:
    """A run in which they differ ends with an error that names the ONNX node."""
    graph = current()
    if a == b or (key := ("equal", frozenset((a, b)))) in graph.remembered:
        return
    if isinstance(a, int) and isinstance(b, int):
        raise Unsupported(f"its operands have the sizes {a} and {b}, where those must be equal")
    graph.remembered[key] = True
    emit(Action("require", [], [], (a, b), graph.place))


def require_at_most(a: Dim, b: Dim) -> None:
    require_equal(a, sizes.minimum(a, b))


def as_length(size: Dim) -> Dim:
    """A size that the model computed, and that a shape is about to have."""
    require_at_most(0, size)
    return sizes.maximum(size, 0)


def check_indices(indices: Tensor, limits: Sequence[Dim], subject: str) -> None:
    """An index out of range ends the run. The limits take turns along the tensor's elements."""
    if 0 in indices.shape or not limits:
        return
    if indices.constant is not None:
        least = np.array([sizes.low(limit) for limit in limits])
        rows = indices.constant.reshape(-1, len(limits))
        if ((-least <= rows) & (rows < least)).all():
            return
    emit(Action("check_indices", [indices], [], tuple(limits), f"{subject} in {current().place}"))


def act(
    name: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor], *numbers: Dim
) -> list[Tensor]:
    """One of the session's own actions. An output's size may be a new symbol, which it sets."""
    return emit(Action(name, [*inputs], [*outputs], numbers, current().place))


def kept(x: Tensor) -> Tensor:
    """In memory, where the check can give both sides the same values to go on from."""
    act("keep", [x], [])
    return x


def routine(
    name: str, function: tirx.PrimFunc, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
) -> list[Tensor]:
    """The function gets any sizes that it needs from the shapes of its parameters."""
    return emit(Routine(name, [*inputs], [*outputs], function))


def branch(condition: Tensor, *sides: Callable[[], Sequence[Tensor]]) -> list[Tensor]:
    graphs, first_own = [], Atom(0, 0).serial
    for side in sides:
        with opened() as graph:
            graph.results = [*side()]
        graphs.append(graph)
    outputs = []
    for a, b in zip(*(graph.results for graph in graphs), strict=True):
        if (a.rank, a.dtype) != (b.rank, b.dtype):
            raise Unsupported("its branches give tensors with different numbers of axes")
        shape = (
            m if m == n and _is_older(m, first_own) else sizes.symbol("")
            for m, n in zip(a.shape, b.shape, strict=True)
        )
        outputs.append(Tensor(tuple(shape), a.dtype))
    return emit(Control("branch", [condition], outputs, graphs))


@dataclass(frozen=True)
class Turn:
    """What one turn of a loop gives."""

    carried: Sequence[Tensor]
    scanned: Sequence[Tensor] = ()


def loop(
    most_turns: Dim,
    initial: Sequence[Tensor],
    body: Callable[[Dim, list[Tensor]], Turn],
    has_condition: bool = False,
) -> Turn:
    """The last carried values, and the scanned ones stacked along a new first axis.

    `body` gets the turn's number and the carried values, of which the first may be a condition.
    """
    most_turns = sizes.maximum(most_turns, 0)
    turn = Atom(0, max(sizes.high(most_turns) - 1, 0), usual=0)
    graph = _settled_body(initial, lambda carried: body(turn.size, carried))

    def outside(x: Tensor, *leading: Dim) -> Tensor:
        shape = (n if _is_older(n, turn.serial) else sizes.symbol("") for n in x.shape)
        return Tensor((*leading, *shape), x.dtype)

    turns = sizes.symbol("", 0, sizes.high(most_turns)) if has_condition else most_turns
    finals = [outside(x) for x in graph.parameters]
    stacks = [outside(x, turns) for x in graph.results[len(initial) :]]
    emit(Control("loop", [*initial], finals + stacks, [graph], turn, most_turns, has_condition))
    return Turn(finals, stacks)


def _settled_body(initial: Sequence[Tensor], body: Callable[[list[Tensor]], Turn]) -> Graph:
    """Each size is taken to stay as it starts, until the body shows that it does not."""
    changing: set[tuple[int, int]] = set()
    while True:
        carried = [
            Tensor(
                tuple(sizes.symbol("") if (n, a) in changing else m for a, m in enumerate(x.shape)),
                x.dtype,
            )
            for n, x in enumerate(initial)
        ]
        with opened(carried) as graph:
            given = body([*carried])
            graph.results = [*given.carried, *given.scanned]
        pairs = list(enumerate(zip(carried, given.carried, strict=True)))
        if any(a.rank != b.rank for _, (a, b) in pairs):
            raise Unsupported("a value that it carries changes its number of axes")
        changed = {(n, k) for n, (a, b) in pairs for k in range(a.rank) if a.shape[k] != b.shape[k]}
        if changed <= changing:
            return graph
        changing |= changed


def _is_older(size: Dim, serial: int) -> bool:
    """Whether it still means something outside the graph that was begun at that moment."""
    return all(
        all(_is_older(x, serial) for x in atom.operands) if atom.operands else atom.serial < serial
        for atom in sizes.atoms_of(size)
    )
