"""The decisions for a reduction that reuses its operands: matmuls, convolutions, pooling.

The loop nest, from the outside in:

    panels (parallel) > reduction blocks > tiles of a panel > reduction > one register tile

The register tile is a few rows by a few vectors, and stays in registers for the whole reduction.
"""

import math
from dataclasses import dataclass
from enum import IntEnum
from functools import cache, partial
from typing import Any

from tunefleet.core.hardware import Hardware
from tunefleet.search import loops as rewrite
from tunefleet.search.analysis.blocks import Access, Block
from tunefleet.search.analysis.sieves import Sieve
from tunefleet.search.choices import Chooser, ceil_div, divisors
from tunefleet.search.cpu.dot_products import DOT_LANES, Dot, find_dot

_MAX_VECTORS = 6
_MAX_PANEL_BYTES = 1 << 20
_MAX_UNROLLED_WINDOW = 49
_MIN_REDUCTION_BLOCK = 8
_ROWS_FOR_A_CORE = 64


class Placement(IntEnum):
    """Where an operand is copied or computed."""

    NOWHERE = 0
    UP_FRONT = 1
    IN_PANEL = 2
    IN_TILE = 3
    INLINED = 4


@dataclass
class Contraction:
    """A reduction block with the elementwise blocks that can run inside its loops."""

    block: Block
    producers: list[Block]
    epilogue: Block | None
    hardware: Hardware
    constants: frozenset[Any]
    """The buffers whose copies are made ahead of time, for nothing."""
    sieves: tuple[Sieve, ...] = ()

    def __post_init__(self) -> None:
        block = self.block
        self.output = block.writes[0]
        self.lanes = rewrite.lanes_of(self.hardware, self.output.item_size)
        self.long_axes = [axis for axis in block.spatial if block.extents[axis] > 1]
        self.reduction = math.prod(block.extents[axis] for axis in block.reduced)
        self.vector_axes = [axis for axis in self.long_axes if self._can_vectorize(axis)]
        self.dots = {
            axis: dot
            for axis in self.vector_axes
            if (dot := find_dot(block, self.hardware, axis))
            and self.can_pack(block.reads[dot.vector_operand], axis)
        }
        # A search asks for these a thousand times.
        self.widths = cache(partial(_widths, self))
        self.row_counts = cache(partial(_row_counts, self))

    def can_pad(self, axis: int, vector_axis: int) -> bool:
        """A window is not copied but read under a condition, which must hold for whole vectors."""
        windows = [read for read in self.block.reads if axis in read.axes and not read.is_plain]
        if windows and axis == vector_axis:
            return False
        return (
            self.block.branch_axes is None
            and self.output.is_plain
            and len({read.name for read in self.block.reads}) == len(self.block.reads)
            and not any(self.can_pack(read, vector_axis) for read in windows)
        )

    def streams(self, read: Access, axis: int) -> bool:
        """Whether the operand changes from lane to lane, rather than being broadcast."""
        return axis in read.axes and read.steps.get(axis, 1) == 1

    def border_axes(self, producer: Block) -> set[int]:
        """The axes along which a producer that only pads meets its borders."""
        if producer.costly or producer.branch_axes is None:
            return set()
        written = producer.writes[0].plain
        dimensions = [n for n, axis in enumerate(written) if axis in producer.branch_axes]
        return {a for r in self.block.reads_of(producer) for n in dimensions for a in r.terms[n]}

    def sieves_for(self, vector_axis: int) -> list[Sieve]:
        """Those that pass or stop whole vectors."""
        usable = (sieve for sieve in self.sieves if sieve.period(vector_axis) == 1)
        return [] if vector_axis in self.dots else [*usable]

    def is_constant(self, read: Access) -> bool:
        return read.buffer in self.constants

    def is_cold(self, read: Access) -> bool:
        """Whether it is a constant too large to stay in a core's caches from call to call."""
        size = math.prod(read.shape) * read.item_size
        return self.is_constant(read) and size > self.hardware.l2_bytes // 2

    def can_pack(self, read: Access, axis: int) -> bool:
        """Whether a copy can put the axis last, and would be used more than once."""
        same_buffer = [other for other in self.block.reads if other.buffer.same_as(read.buffer)]
        return (
            len(same_buffer) == 1
            and axis in read.plain
            and sum(axis in terms for terms in read.terms) == 1
            and (self.is_constant(read) or any(other not in read.axes for other in self.long_axes))
        )

    def _can_vectorize(self, axis: int) -> bool:
        if axis == self.output.plain[-1]:
            return True
        streamed = [read for read in self.block.reads if self.streams(read, axis)]
        return all(read.stride(axis) == 1 or self.can_pack(read, axis) for read in streamed)


@dataclass
class Tiling:
    """Sizes are per axis of the block, in elements."""

    cores: int
    vector_axis: int
    tile: list[int]
    panel: list[int]
    extents: list[int]
    """The block's extents, padded to whole tiles and dot products."""
    vector_panels_first: bool
    vector_tiles_first: bool
    blocked_axis: int | None
    unroll: int
    """Steps of the reduction that are unrolled, counted from its innermost axis."""
    packs: list[Placement]
    """For each of the block's reads."""
    producers: list[Placement]
    dot: Dot | None
    sieves: list[Sieve]
    phases: list[int]
    """A tile is done in so many passes, each over the rows that the same terms reach."""
    reduced: list[int]
    """The reduction's axes, from the outermost."""
    prefetched: int | None = None
    """The read whose next strip is fetched ahead."""

    @property
    def rows(self) -> int:
        """Those that are in registers at once."""
        return math.prod(self.tile) // self.tile[self.vector_axis] // math.prod(self.phases)

    def steps_at_once(self, axis: int) -> int:
        return _steps_at_once(self.dot, axis)

    def strip(self, block: Block) -> list[int]:
        """What one register tile covers in one pass of its reduction."""
        return [self.panel[a] if a in block.reduced else size for a, size in enumerate(self.tile)]


def decide_tiling(work: Contraction, chooser: Chooser) -> Tiling:
    block = work.block
    cores = rewrite.choose_cores(chooser, work.hardware, block.size)
    vector_axis = chooser.choose("vector_axis", work.vector_axes)
    sieves = work.sieves_for(vector_axis)
    periods = [math.lcm(*(s.period(axis) for s in sieves)) for axis in range(len(block.extents))]
    tile = _register_tile(work, chooser, vector_axis, periods)
    reduced = sorted(block.reduced, key=lambda axis: periods[axis] == 1)
    extents = [ceil_div(size, step) * step for size, step in zip(block.extents, tile, strict=True)]

    dot = work.dots.get(vector_axis)
    if dot and chooser.flag("dot", _can_dot(work, dot, vector_axis, tile)):
        extents[dot.axis] += -extents[dot.axis] % dot.length
    else:
        dot = None

    panel = list(extents)
    shared = _axis_for_the_cores(work, vector_axis, cores)
    for axis in work.long_axes:
        counts = divisors(extents[axis] // tile[axis])
        counts = counts[:-1] if axis == shared and len(counts) > 1 else counts
        panel[axis] = tile[axis] * chooser.choose(f"panel{axis}", counts)
    blocked_axis = None
    longest = max(block.reduced, key=lambda axis: extents[axis])
    panel_bytes = math.prod(panel[axis] for axis in block.spatial) * work.output.item_size
    sizes = [
        size
        for size in divisors(extents[longest])[:-1]
        if size >= _MIN_REDUCTION_BLOCK and size % _steps_at_once(dot, longest) == 0
    ]
    if chooser.flag("blocked", bool(sizes) and panel_bytes <= _MAX_PANEL_BYTES):
        blocked_axis, panel[longest] = longest, chooser.choose("reduction_block", sizes)

    has_rows = len(work.long_axes) > 1
    tiling = Tiling(
        cores=cores,
        vector_axis=vector_axis,
        tile=tile,
        panel=panel,
        extents=extents,
        vector_panels_first=chooser.flag("vector_panels_first", has_rows and shared is None),
        vector_tiles_first=chooser.flag(
            "vector_tiles_first", has_rows and panel[vector_axis] > tile[vector_axis]
        ),
        blocked_axis=blocked_axis,
        unroll=chooser.choose("unroll", _unroll_steps(reduced, panel, dot)),
        packs=[
            Placement(
                chooser.choose(f"pack{n}", _placements(work, read, vector_axis, extents, dot))
            )
            for n, read in enumerate(block.reads)
        ],
        producers=[],
        dot=dot,
        sieves=sieves,
        phases=[period if size > 1 else 1 for period, size in zip(periods, tile, strict=True)],
        reduced=reduced,
    )
    for n, producer in enumerate(work.producers):
        places = _producer_placements(work, tiling, producer)
        tiling.producers.append(Placement(chooser.choose(f"producer{n}", places)))
    streams = [
        n
        for n in range(len(block.reads))
        if work.is_cold(block.reads[n]) and reads_whole_strips(work, tiling, n)
    ]
    if chooser.flag("prefetch", bool(streams)):
        tiling.prefetched = streams[0]
    return tiling


def reads_whole_strips(work: Contraction, tiling: Tiling, position: int) -> bool:
    """Whether each pass of a tile reads one unbroken run of this operand's copy."""
    read = work.block.reads[position]
    long_axes = [axis for axis in tiling.reduced if work.block.extents[axis] > 1]
    return (
        tiling.packs[position] is Placement.UP_FRONT
        and not tiling.sieves
        and tiling.vector_axis in read.plain
        and [axis for axis in read.plain if axis in long_axes] == long_axes
        and tiling.blocked_axis in (None, *long_axes[:1])
    )


def _axis_for_the_cores(work: Contraction, vector_axis: int, cores: int) -> int | None:
    """The first axis of a layer's rows, if it has enough of them to pay for reading all weights.

    Each core then keeps its rows from layer to layer, which no timing of one layer would show.
    """
    rows = [axis for axis in work.long_axes if axis != vector_axis]
    weights = [read for read in work.block.reads if vector_axis in read.axes]
    if cores < 2 or not rows or not weights or not all(map(work.is_constant, weights)):
        return None
    count = math.prod(work.block.extents[axis] for axis in rows)
    is_reused = not any(read.axes.intersection(rows) for read in weights)
    has_enough = count >= _ROWS_FOR_A_CORE * cores and work.block.extents[rows[0]] >= 4 * cores
    return rows[0] if is_reused and has_enough else None


def _steps_at_once(dot: Dot | None, axis: int) -> int:
    return dot.length if dot and dot.axis == axis else 1


def _can_dot(work: Contraction, dot: Dot, vector_axis: int, tile: list[int]) -> bool:
    """The instruction reads under no condition, so padding needs a copy, which a window lacks."""
    block = work.block
    padded = {axis for axis, size in enumerate(tile) if block.extents[axis] % size}
    if block.extents[dot.axis] % dot.length:
        if not work.can_pad(dot.axis, vector_axis):
            return False
        padded.add(dot.axis)
    windows = [read for read in block.reads if not read.is_plain]
    return tile[vector_axis] % DOT_LANES == 0 and not any(read.axes & padded for read in windows)


def _producer_placements(work: Contraction, tiling: Tiling, producer: Block) -> list[int]:
    """A producer runs before any copy of what it writes."""
    reads = work.block.reads_of(producer)
    packs = {
        pack for read, pack in zip(work.block.reads, tiling.packs, strict=True) if read in reads
    }
    if Placement.UP_FRONT in packs:
        return [Placement.UP_FRONT]
    places: list[int] = [Placement.UP_FRONT, Placement.IN_PANEL]
    if Placement.IN_PANEL in packs:
        return places
    vectors = max(read.footprint(tiling.strip(work.block)) for read in reads) / work.lanes
    if vectors <= work.hardware.vector_registers:
        places.append(Placement.IN_TILE)
    if vectors <= 3 * work.hardware.vector_registers and _can_inline(work, tiling, producer):
        places.append(Placement.INLINED)
    return places


def _can_inline(work: Contraction, tiling: Tiling, producer: Block) -> bool:
    """Padding that loads whole vectors, into registers that the sums leave free."""
    borders, axis = work.border_axes(producer), tiling.vector_axis
    return (
        bool(borders)
        and axis not in borders
        and all(work.streams(read, axis) for read in work.block.reads_of(producer))
        and math.prod(tiling.tile) <= work.hardware.vector_registers * work.lanes / 2
    )


def _register_tile(
    work: Contraction, chooser: Chooser, vector_axis: int, periods: list[int]
) -> list[int]:
    block, registers = work.block, work.hardware.vector_registers
    tile = [1] * len(block.extents)
    tile[vector_axis] = chooser.choose("width", work.widths(vector_axis))
    vectors = ceil_div(tile[vector_axis], work.lanes)
    room = max(1, (registers - vectors - 1) // vectors)
    streamed = [read for read in block.reads if work.streams(read, vector_axis)]
    others = [axis for axis in work.long_axes if axis != vector_axis]
    reusing = [axis for axis in others if any(axis not in read.axes for read in streamed)]
    for order, axis in enumerate((reusing or others)[::-1][:2]):
        counts = work.row_counts(axis, vector_axis, room, order == 0, periods[axis])
        room //= (rows := chooser.choose(f"rows{axis}", counts))
        tile[axis] = rows * periods[axis] if rows > 1 else 1
    return tile


def _row_counts(
    work: Contraction, axis: int, vector_axis: int, room: int, may_pad: bool, period: int
) -> list[int]:
    extent, may_pad = work.block.extents[axis], may_pad and work.can_pad(axis, vector_axis)

    def fits(size: int) -> bool:
        return _padding_is_small(extent, size) if may_pad else extent % size == 0

    return [1, *(rows for rows in range(2, room + 1) if fits(rows * period))]


def _widths(work: Contraction, axis: int) -> list[int]:
    """Whole vectors where possible, padded if need be; otherwise whatever divides the axis."""
    extent, lanes = work.block.extents[axis], work.lanes
    for read in work.block.reads:
        if read.steps.get(axis, 1) > 1:
            extent = math.gcd(extent, read.steps[axis])
    most = min(_MAX_VECTORS, work.hardware.vector_registers // 4)
    whole = [lanes * count for count in range(1, most + 1)]
    widths = {width for width in whole if extent % width == 0}
    if not widths:
        exact = divisors(extent, most * lanes)
        widths = {width for width in exact if 2 * width >= min(lanes, exact[-1])}
    if work.can_pad(axis, axis):
        widths |= {w for w in whole if -extent % w < lanes or _padding_is_small(extent, w)}
    return sorted(widths)


def _padding_is_small(extent: int, size: int) -> bool:
    return -extent % size <= extent / 8


def _unroll_steps(reduced: list[int], panel: list[int], dot: Dot | None) -> list[int]:
    counts = (panel[axis] // _steps_at_once(dot, axis) for axis in reduced)
    extents = [extent for extent in counts if extent > 1] or [1]
    steps = set(divisors(extents[-1], 4))
    window = 1
    for extent in reversed(extents):
        window *= extent
        if extent > 7 or window > _MAX_UNROLLED_WINDOW:
            break
        steps.add(window)
    return sorted(steps)


def _placements(
    work: Contraction, read: Access, vector_axis: int, extents: list[int], dot: Dot | None
) -> list[int]:
    copies: list[int] = [Placement.UP_FRONT]
    if not work.is_constant(read):
        copies.append(Placement.IN_PANEL)
    padded = {axis for axis in read.axes if extents[axis] != work.block.extents[axis]}
    if vector_axis in padded:
        return copies
    if dot and (padded or vector_axis in read.axes or read.stride(dot.axis) != 1):
        return copies
    if not (work.streams(read, vector_axis) and work.can_pack(read, vector_axis)):
        return [Placement.NOWHERE, *copies] if padded and read.is_plain else [Placement.NOWHERE]
    return [Placement.NOWHERE, *copies] if read.stride(vector_axis) == 1 else copies
