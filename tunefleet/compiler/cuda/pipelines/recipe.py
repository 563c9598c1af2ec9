"""All that decides a pipelined product's loops. A trace carries it as an annotation."""

import math
from enum import IntEnum
from typing import NamedTuple

from pydantic import BaseModel

MARK = "tunefleet_pipeline"
WARP = 32
FRAGMENT = 16
"""The rows of one warp's product on tensor cores."""
FRAGMENT_DEPTH_BYTES = 32
LANES_DOWN, LANES_ACROSS = 4, 8
"""A warp on the ordinary cores. Either operand then takes one pass through shared memory."""
_ROW_PADDING_BYTES = 16
_WIDEST_PANEL_BYTES, _SWIZZLE_PERIOD_BYTES = 128, 1024


class Unit(IntEnum):
    """As `products.cuh` numbers them."""

    FMA = 0
    MMA = 1
    WGMMA = 2


class Side(BaseModel, frozen=True):
    """The rows with the left operand, or the columns with the right one."""

    size: int
    tile: int
    warps: int
    dtype: str
    item_size: int
    lanes: int
    """The elements of one load."""
    lies_along_depth: bool
    is_staged_along_depth: bool
    was_staged_along_depth: bool = False
    """In the ordinary schedule."""

    @property
    def is_turned(self) -> bool:
        return self.lies_along_depth != self.is_staged_along_depth

    @property
    def warp_tile(self) -> int:
        return self.tile // self.warps

    @property
    def can_bypass_registers(self) -> bool:
        """An asynchronous copy moves whole words, and leaves them in their order."""
        return self.lanes * self.item_size >= 4 and (self.lanes == 1 or not self.is_turned)


class Recipe(BaseModel, frozen=True):
    unit: Unit
    sides: tuple[Side, Side]
    batches: int
    depth: int
    tile_depth: int
    chunks: int = 1
    stages: int = 2
    """The pairs of tiles that shared memory holds."""
    overlaps: bool = False
    """Whether a step's WGMMA may still run during the next."""
    band: int = 1
    """Blocks go down so many rows of tiles before they go across, which helps L2."""
    resident_blocks: int = 1
    """The compiler keeps to so few registers that a multiprocessor holds this many."""
    attends: bool = False
    """Whether it is one kernel with the softmax after it and with the next product."""

    @property
    def threads(self) -> int:
        return WARP * self.sides[0].warps * self.sides[1].warps

    @property
    def sums(self) -> int:
        """Of one thread."""
        return self.sides[0].tile * self.sides[1].tile // self.threads

    @property
    def own_rows(self) -> int:
        """Those in which a thread has sums."""
        return self.sides[0].warp_tile // (LANES_DOWN if self.unit == Unit.FMA else 8)

    @property
    def steps(self) -> int:
        return -(-self.depth // (self.tile_depth * self.chunks))

    @property
    def ahead(self) -> int:
        return self.stages - 1 - self.overlaps

    @property
    def shared_bytes(self) -> int:
        slack = _SWIZZLE_PERIOD_BYTES * (self.unit == Unit.WGMMA)
        return slack + self.stages * sum(map(self.staged_bytes, self.sides))

    def staged_bytes(self, side: Side) -> int:
        size = side.tile * self.tile_depth * side.item_size
        if self.unit != Unit.FMA:
            return -(-size // _SWIZZLE_PERIOD_BYTES) * _SWIZZLE_PERIOD_BYTES
        rows = side.tile if side.is_staged_along_depth else self.tile_depth
        return size + rows * _ROW_PADDING_BYTES

    def panel(self, position: int) -> int:
        """For tensor cores, a tile's lines are cut to so many bytes. A WGMMA takes whole ones."""
        side = self.sides[position]
        own = side.warp_tile if self.unit == Unit.WGMMA and position else side.tile
        line = self.tile_depth if side.is_staged_along_depth else own
        return math.gcd(line * side.item_size, _WIDEST_PANEL_BYTES)

    def strip(self, position: int) -> int:
        """How many of a thread's rows, or of its columns, are neighbours on the ordinary cores."""
        side = self.sides[position]
        own = side.warp_tile // (LANES_DOWN, LANES_ACROSS)[position]
        return 1 if side.is_staged_along_depth else next(n for n in (4, 2, 1) if own % n == 0)


class AttentionLayout(NamedTuple):
    """Where each tile starts in shared memory. The keys and the values have two stages."""

    queries: int
    shares: int
    keys: int
    values: int
    stage: int
    size: int


def attention_layout(scoring: Recipe, mixing: Recipe) -> AttentionLayout:
    queries, keys = map(scoring.staged_bytes, scoring.sides)
    shares, values = map(mixing.staged_bytes, mixing.sides)
    first, stage = queries + shares, keys + values
    return AttentionLayout(0, queries, first, first + keys, stage, first + 2 * stage)
