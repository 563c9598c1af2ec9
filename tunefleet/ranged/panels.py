"""Cuts a box into panels, which the cores share evenly whatever the sizes turn out to be."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from tunefleet.ranged.boxes import Span
from tunefleet.ranged.code import Code
from tunefleet.ranged.indices import ONE, ZERO, Atom, Index, product_of

_LEAST_WORK = 1 << 14
"""Scalar operations in a panel, beside which finding its place costs nothing."""
_ENOUGH_FOR_A_CORE = 16
_WASTE_STEPS = 32


@dataclass(frozen=True)
class Panels:
    """Sizes are for each axis."""

    tile: tuple[int, ...]
    tiles: tuple[int, ...]
    """The most tiles in a panel."""
    order: tuple[int, ...]
    cores: int
    """0 for no parallel loop at all."""

    def enlarged(
        self, extents: Sequence[Index], sizes: Mapping[Atom, Index], work: int
    ) -> "Panels":
        """Until a panel is worth its overhead at these sizes. `work` is that of one element."""
        tiles = list(self.tiles)
        for axis in reversed(self.order):
            done = work * math.prod(self.tile) * math.prod(tiles)
            usual = extents[axis].substitute(sizes).ceil_div(self.tile[axis]).high
            tiles[axis] = max(tiles[axis], min(usual, tiles[axis] * -(-_LEAST_WORK // done)))
        return Panels(self.tile, tuple(tiles), self.order, self.cores)

    def each(self, code: Code, extents: Sequence[Index]) -> Iterator[list[Span]]:
        """No panel is empty."""
        for _ in code.when(extent - 1 for extent in extents):
            totals = [
                _positive(code, extent.ceil_div(size))
                for extent, size in zip(extents, self.tile, strict=True)
            ]
            counts = self._counts(code, extents, totals)
            for job in code.loop(product_of(counts), parallel=self.cores > 0):
                box = {}
                for axis in reversed(self.order):
                    count = counts[axis]
                    at = job if axis == self.order[0] else job % count
                    at, job = code.settle(at, 0, count.high - 1), job // count
                    box[axis] = self._span(code, axis, extents[axis], totals[axis], count, at)
                yield [box[axis] for axis in range(len(extents))]

    def _span(
        self, code: Code, axis: int, extent: Index, total: Index, count: Index, at: Index
    ) -> Span:
        size, most = self.tile[axis], min(self.tiles[axis], total.high)
        room = Index.of(size * most)
        if count == 1:
            return Span(ZERO, code.settle(extent, 1, room.high), room)
        first, tiles = at, ONE
        if most > 1:
            first = at * total // count
            tiles = code.settle((at + 1) * total // count - first, 1, most)
        length = tiles * size
        if extent % size != 0:
            length = code.settle(length.min(extent - first * size), 1, room.high)
        return Span(first * size, length, room)

    def _counts(self, code: Code, extents: Sequence[Index], totals: list[Index]) -> list[Index]:
        counts = [
            total if most == 1 else _positive(code, total.ceil_div(most))
            for total, most in zip(totals, self.tiles, strict=True)
        ]
        cores = self.cores
        free = [axis for axis in self.order if counts[axis] != totals[axis]]
        if cores < 2 or not free or (jobs := product_of(counts)) % cores == 0:
            return counts
        is_uneven = _is_below(ZERO, jobs % cores) * _is_below(jobs, _ENOUGH_FOR_A_CORE * cores)
        if (is_uneven := code.settle(is_uneven, 0, 1)) == 0:
            return counts
        # The axis whose tiles divide best among the cores gets more panels. Outer ones go first.
        scores = {}
        for rank, axis in enumerate(free):
            busiest = totals[axis].ceil_div(cores) * (cores * self.tile[axis] * _WASTE_STEPS)
            scores[axis] = _positive(code, (busiest // extents[axis] + rank) * len(free) + rank)
        best = scores[free[0]]
        for score in scores.values():
            best = best.min(score)
        for axis, score in scores.items():
            more = (counts[axis].ceil_div(cores) * cores).min(totals[axis]) - counts[axis]
            raised = counts[axis] + more * is_uneven * _is_below(score, best + 1)
            counts[axis] = code.settle(raised, 1, totals[axis].high)
        for axis in free if cores > 2 else ():
            raised = counts[axis] * Index.of(cores).ceil_div(product_of(counts))
            counts[axis] = _positive(code, raised.min(totals[axis]))
        return counts


def plain_panels(tile: Sequence[int], cores: int) -> Panels:
    return Panels(tuple(tile), (1,) * len(tile), tuple(range(len(tile))), cores)


def _positive(code: Code, index: Index) -> Index:
    return code.settle(index, 1, index.high)


def _is_below(index: Index, limit: Index | int) -> Index:
    """1 or 0."""
    return (Index.of(limit) - index).max(0).min(1)
