"""Chooses the sizes, within a model's ranges, at which it is tuned and checked."""

import itertools
import random
from collections.abc import Iterator, Mapping

from tunefleet.core.tensors import Array
from tunefleet.errors import BadInput
from tunefleet.models import sizes
from tunefleet.models.graph import Action, Graph
from tunefleet.models.preparation import Inputs
from tunefleet.models.sizes import Atom, Dim, Size

Point = dict[Atom, int]
"""A value for each of the inputs' symbols."""

_FARTHEST_STEP = 256
_ODD_POINTS = 2
_MOST_ELEMENTS = 400_000_000
"""Over all of a run's tensors. Past this, the ranges reach their tops one at a time."""
_MOST_INPUT_ELEMENTS = 8_000_000


class Points:
    """Only sizes that suit each other, such as a mask as long as the past and the new tokens."""

    def __init__(self, inputs: Inputs, graph: Graph, label: str) -> None:
        self._inputs, self._ranges, self._graph = inputs, inputs.ranges, graph
        checks = (n for n in graph.nodes if isinstance(n, Action) and n.name == "require")
        needed = [(n.sizes[0], n.sizes[1]) for n in checks]
        wanted = {atom: span.usual for atom, span in self._ranges.items()}
        for pairs in ([*needed, *graph.expected], needed):
            self._gaps = [a - b for a, b in pairs if sizes.follows_inputs(a - b)]
            if (usual := self._nearest(wanted)) is not None:
                break
        else:
            raise BadInput(
                f"{label}: no sizes near the middle of its ranges suit each other; check that "
                "inputs which must be equally long have the same range"
            )
        self.usual = usual

    def smallest(self, lengths: set[Dim]) -> Point:
        """But for these lengths, which are those of caches."""
        least = {a: span.least for a, span in self._ranges.items() if a.size not in lengths}
        return self._nearest(self.usual | least) or self.usual

    def for_the_check(self) -> list[Point]:
        """The usual sizes, both ends of each range, and odd sizes that nothing was tuned for."""
        ranges, rng = self._ranges, random.Random(0)
        least = {atom: span.least for atom, span in ranges.items()}
        bottom, top = ({a: getattr(s, end) for a, s in ranges.items()} for end in ("min", "max"))
        wanted: list[tuple[Point, Atom | None]] = [(bottom, None), (least, None)]
        if (highest := self._nearest(top)) and self._is_affordable(highest):
            wanted.append((highest, None))
        else:
            highest = None
        wanted += [(least | {a: n}, a) for a, n in top.items() if not highest or highest[a] < n]
        for share in range(1, _ODD_POINTS + 1):
            wanted.append(({atom: s.odd_size(rng, share) for atom, s in ranges.items()}, None))
        found = [self.usual, *filter(None, itertools.starmap(self._nearest, wanted))]
        return [point for n, point in enumerate(found) if point not in found[:n]]

    def of_sample(self, sample: Mapping[str, Array], label: str) -> Point:
        """Sizes that the sample does not show suit those that it does."""
        shown: Point = {}
        for name, tensor in self._inputs.tensors.items():
            given = sample[name].shape if name in sample else ()
            for size, value in zip(tensor.shape, given, strict=False):
                if not isinstance(size, Size) or (atom := size.atom) is None:
                    continue
                if not atom.low <= value <= atom.high:
                    raise BadInput(
                        f"{label}: input '{name}' has shape {given}, and {value} is outside "
                        f"the range {self._ranges[atom]}; widen that range"
                    )
                shown.setdefault(atom, value)
        return (self._nearest(self.usual | shown, *shown) or self.usual) | shown

    def _is_affordable(self, point: Point) -> bool:
        values = dict(point)
        made = [x for node in self._graph.nodes for x in node.outputs]
        work, given = (
            sum(sizes.value_at(sizes.count(x.shape), values) for x in tensors)
            for tensors in (made, self._graph.parameters)
        )
        return work <= _MOST_ELEMENTS and given <= _MOST_INPUT_ELEMENTS

    def _nearest(self, point: Point, *held: Atom | None) -> Point | None:
        """It mends the first rule that is broken, one size at a time."""
        while (broken := self._first_broken(point)) < len(self._gaps):
            changes = self._changes(self._gaps[broken], point, held)
            if not (point := next((p for p in changes if self._first_broken(p) > broken), {})):
                return None
        return point

    def _first_broken(self, point: Point) -> int:
        values = dict(point)
        broken = (n for n, gap in enumerate(self._gaps) if sizes.value_at(gap, values))
        return next(broken, len(self._gaps))

    def _changes(self, gap: Dim, point: Point, held: tuple[Atom | None, ...]) -> Iterator[Point]:
        # A total has the highest top, and gives way before its parts do.
        free = sorted(sizes.symbols_of(gap) - {*held}, key=lambda a: (-a.high, a.serial))
        solved = ((atom, sizes.solve(gap, 0, atom, point)) for atom in free)
        steps = (sign * n for n in range(1, _FARTHEST_STEP) for sign in (1, -1))
        near = ((atom, point[atom] + step) for step in steps for atom in free)
        ends = ((atom, point[other]) for atom in free for other in point)
        for atom, value in itertools.chain(solved, near, ends):
            if value is not None and atom.low <= value <= atom.high:
                yield point | {atom: value}
