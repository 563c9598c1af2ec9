"""Winograd's convolution of a large image, whose transforms never leave a core's own caches:

a few tiles (parallel) > their points > a strip of output channels > its products, its pixels
"""

from collections.abc import Sequence
from dataclasses import replace

from tunefleet.compiler.patches.prefetching import CACHE_LINE
from tunefleet.core.model_plan import WEIGHTS
from tunefleet.ranged import boxes
from tunefleet.ranged.boxes import Span
from tunefleet.ranged.evaluation import Evaluator
from tunefleet.ranged.functions import Packed
from tunefleet.ranged.indices import Index
from tunefleet.ranged.memory import Lanes, Stored, dense, item_bytes, temporary, unravelled
from tunefleet.ranged.panels import Panels
from tunefleet.ranged.program import Block
from tunefleet.ranged.stages import Pack, Strips, Tiles
from tunefleet.ranged.tiles import TileWriter
from tunefleet.ranged.writers.job import Job
from tunefleet.search.choices import ceil_div

_TILE = 4
_SPAN = _TILE + 2
_FEWEST_TILES_AT_ONCE, _MOST_TILES_AT_ONCE = 16, 32
_MOST_ROWS = 8


def write_winograd(job: Job) -> None:
    _Convolution(job).write()


class _Convolution:
    def __init__(self, job: Job) -> None:
        named = {block.name: block for block in job.program.blocks}
        self._points, self._products, self._rows, self._result = (
            named[name] for name in ("points", "conv", "rows", "y")
        )
        self._values, self._code, hardware = job.values, job.values.code, job.hardware
        self._lanes, self._depth = hardware.vector_bits // 32, self._points.extents[-1]
        size = item_bytes(self._points.output.dtype)
        self._point_lanes, self._in_pairs = hardware.vector_bits // (8 * size), size == 2
        # A product of pairs takes a register of its own on the way to its sum.
        rows, self._width = self._register_tile(hardware.vector_registers - self._in_pairs)
        fitting = hardware.l2_bytes // 2 // (size * _SPAN**2 * self._depth.high)
        at_once = min(max(fitting, _FEWEST_TILES_AT_ONCE), _MOST_TILES_AT_ONCE)
        counts = ceil_div(at_once, rows), self._result.extents[-1].high
        self._panels = Panels((rows, self._width), counts, (0, 1), hardware.cores)
        weights, strips = (
            job.program.parameters[WEIGHTS],
            Strips(3, self._width, self._lanes, 2 if self._in_pairs else None),
        )
        self._values = replace(self._values, copies={weights: job.pack(Packed(weights, strips))})
        order = 1, 2, 3, 0
        self._stage = Tiles(
            block=self._products,
            epilogue=None,
            panels=Panels((rows, 1, 1, self._width), (1,) * len(order), order, 0),
            tile_order=order,
            vector_axis=3,
            lanes=self._lanes,
            row_axis=0,
            blocking=None,
            unroll=4,
            dot_axis=4 if self._in_pairs else None,
            packs=(Pack(weights, strips, None),),
            producers=(),
            prefetch="rest of the strip",
        )

    def _register_tile(self, registers: int) -> tuple[int, int]:
        """Its rows and its columns. The fewest vectors are left over from the widest one."""
        vectors = ceil_div(self._result.extents[-1].high, self._lanes)
        options = [n for n in ((2, 3) if registers < 32 else (4, 3, 2)) if n <= vectors] or [1]
        count = min(options, key=lambda n: vectors % n)
        return min(_MOST_ROWS, (registers - count - 1) // count), count * self._lanes

    def write(self) -> None:
        code, whole = self._code, Span.whole(Index.of(_SPAN))
        extents = self._points.extents[0], self._result.extents[-1]
        for tiles, channels in self._panels.each(code, extents):
            points = self._matrices(self._points, tiles, Span.whole(self._depth), self._point_lanes)
            for (number,) in boxes.points(code, [tiles]):
                self._transform_tile(number, points)
            for (strip,) in boxes.pieces(code, [channels], [self._width], [0]):
                products = self._matrices(self._products, tiles, strip, self._lanes)
                values = self._values.with_sources(
                    {self._points.output: points, self._products.output: products}
                )
                box = [tiles, whole, whole, strip, Span.whole(self._depth)]
                TileWriter(self._stage, frozenset()).write_panel(values, box, None)
                for (number,) in boxes.points(code, [tiles]):
                    for channel, lanes in boxes.vectors(code, strip, self._lanes):
                        self._write_pixels(values, number, channel, lanes)

    def _matrices(self, block: Block, tiles: Span, channels: Span, lanes: int) -> Stored:
        """One for each point, with a row for each tile."""
        pitch = channels.room.ceil_div(lanes) * lanes
        # One line more, since the matrices would otherwise share the cache's sets.
        size = tiles.room * pitch + CACHE_LINE // item_bytes(block.output.dtype)

        def place(at: Sequence[Index]) -> Index:
            number, i, j, channel = at
            return (
                size * (i * _SPAN + j) + (number - tiles.start) * pitch + channel - channels.start
            )

        return temporary(self._code, block.output.dtype, size * _SPAN**2, place, is_padded=True)

    def _transform_tile(self, number: Index, points: Stored) -> None:
        code, steps = self._code, [*map(Index.of, range(_SPAN))]
        for channel, lanes in boxes.vectors(code, Span.whole(self._depth), self._point_lanes):
            places = [[number, i, j, channel] for i in steps for j in steps]
            # All before any store, so that they share their loads and their halves.
            found = [self._values.element(self._points, at, lanes) for at in places]
            for at, value in zip(places, found, strict=True):
                points.store(code, at, value, lanes)

    def _write_pixels(self, values: Evaluator, number: Index, channel: Index, lanes: Lanes) -> None:
        code, (batches, height, width, _) = self._code, self._result.extents
        grid = batches, height.ceil_div(_TILE), self._rows.extents[2]
        batch, row, column = (
            code.settle(index, 0, size.high - 1)
            for index, size in zip(unravelled(number, grid), grid, strict=True)
        )
        within = dense([Index.of(n) for n in (_TILE, _SPAN, lanes.count)])

        def place(at: Sequence[Index]) -> Index:
            return within([at[1] - row * _TILE, at[3], lanes.position])

        count = Index.of(_TILE * _SPAN * lanes.count)
        rows = temporary(code, self._rows.output.dtype, count, place, True)
        places = [
            [batch, row * _TILE + y, column, Index.of(j), channel]
            for j in range(_SPAN)
            for y in range(_TILE)
        ]
        for start in range(0, len(places), _TILE):
            own = places[start : start + _TILE]
            for at, value in zip(
                own, [values.element(self._rows, at, lanes) for at in own], strict=True
            ):
                rows.store(code, at, value, lanes)
        values, target = (
            values.with_sources({self._rows.output: rows}),
            values.stored(self._result.output),
        )
        for y in code.loop(code.settle((height - row * _TILE).min(_TILE), 1, _TILE)):
            for x in range(_TILE):
                at = [batch, row * _TILE + y, column * _TILE + x, channel]
                for _ in code.when([width - 1 - at[2]] * (width % _TILE != 0)):
                    target.store(code, at, values.element(self._result, at, lanes), lanes)
