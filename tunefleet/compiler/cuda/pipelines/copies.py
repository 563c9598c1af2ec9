"""Has a block's threads copy one tile of an operand to shared memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from tunefleet.compiler.cuda.pipelines.extraction import Product
from tunefleet.compiler.cuda.pipelines.statements import (
    Body,
    Grid,
    call,
    commit,
    in_vectors,
    start,
    unrolled,
    when,
)

_SECTOR_BYTES = 32


@dataclass(frozen=True)
class Copy:
    """What passes through registers needs both halves."""

    start: Any
    end: Any


def around(copies: Sequence[Copy], *work: Any) -> list[Any]:
    """Registers are stored last, so that the work hides the wait for them."""
    return [*(each.start for each in copies), commit(), *work, *(each.end for each in copies)]


class Copier:
    def __init__(self, grid: Grid, product: Product, position: int, name: str) -> None:
        self._held_name = f"held_{name}"
        self._grid, self._product, self._position = grid, product, position
        self._gather, recipe = product.gathers[position], product.recipe
        self._side = side = recipe.sides[position]
        slow, fast = (side.tile, recipe.tile_depth)[:: 1 if side.lies_along_depth else -1]
        # A part that is turned has so many lines, that each store is a whole word.
        self._lines = max(1, 4 // side.item_size) if side.is_turned else 1
        self._down, self._near = slow // self._lines, fast // side.lanes
        self._parts, self._bytes = self._down * self._near, side.lanes * side.item_size
        if side.is_turned:
            # Threads then spread over lines too, or they would all store into one bank.
            self._near = math.gcd(self._near, _SECTOR_BYTES // self._bytes)
        self._turns = -(-self._parts // recipe.threads)

    def copy(self, tile: Any, batch: Any, corner: tuple[Any, Any], is_wanted: Any) -> Copy:
        """`corner` has its first own index and its first depth. Beyond the operand, it is zeros."""
        side, gather, sizes = self._side, self._gather, self._product.sizes
        name, position = self._product.name, self._position

        def source(turn: Any, line: Any = 0) -> tuple[list[Any], Any]:
            own, depth = map(sum, zip(corner, self._place(turn, line), strict=True))
            is_inside = tirx.all(own < sizes.own[position], depth < sizes.depth, is_wanted)
            if side.lies_along_depth:
                return [batch, own, depth // side.lanes], is_inside
            return [batch, own // side.lanes, depth], is_inside

        def run_of_memory(*where: Any) -> list[Any]:
            assert gather.plain is not None
            coordinates, is_inside = source(*where)
            element, is_read = (gather.at(part, coordinates) for part in gather.plain)
            return [tirx.address_of(element), tirx.And(is_inside, is_read)]

        def fetch(turn: Any) -> Any:
            operands = tile, *self._place(turn), *run_of_memory(turn)
            return call(f"{name}::fetch<{position}, {self._bytes}>", *operands)

        if gather.plain and side.can_bypass_registers:
            return Copy(self._each_turn(fetch), tirx.Evaluate(0))
        count = self._turns * self._lines * side.lanes
        held = self._grid.buffer(self._held_name, count, side.dtype)

        def load(turn: Any, line: Any) -> Any:
            at = (turn * self._lines + line) * side.lanes
            if gather.plain:
                return call(f"load<{self._bytes}>", start(held, at), *run_of_memory(turn, line))
            coordinates, is_inside = source(turn, line)

            def element(lane: Any) -> Any:
                value, zero = gather.at(gather.value, coordinates, lane), tirx.const(0, side.dtype)
                return tirx.BufferStore(
                    held, tirx.if_then_else(is_inside, value, zero), [at + lane]
                )

            return in_vectors(side.lanes, element, gather.value)

        def put(turn: Any, lane: Any) -> Any:
            count, stride = (self._lines, side.lanes) if side.is_turned else (side.lanes, 1)
            first = start(held, turn * self._lines * side.lanes + lane)
            place = self._place(turn, 0, lane)
            return call(f"{name}::put<{position}, {count}, {stride}>", tile, *place, first)

        puts = side.lanes if side.is_turned else 1
        return Copy(
            self._each_turn(lambda turn: unrolled(self._lines, lambda line: load(turn, line))),
            self._each_turn(lambda turn: unrolled(puts, lambda lane: put(turn, lane))),
        )

    def _each_turn(self, body: Body) -> Any:
        return unrolled(self._turns, lambda n: when(self._part(n) < self._parts, body(n)))

    def _place(self, turn: Any, line: Any = 0, lane: Any = 0) -> tuple[Any, Any]:
        """Within the tile, its own index and its depth."""
        part = self._part(turn)
        slow = part // self._near % self._down * self._lines + line
        load = part // (self._near * self._down) * self._near + part % self._near
        fast = load * self._side.lanes + lane
        return (slow, fast) if self._side.lies_along_depth else (fast, slow)

    def _part(self, turn: Any) -> Any:
        return turn * self._product.recipe.threads + self._grid.thread
