"""A matmul or a convolution of bytes on AVX2, with the weights of `core.byte_runs`:

some rows (parallel) > a band of columns > its strips, and then its results > a tile
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from tunefleet.core.byte_runs import RUN, STRIP, RunWeights
from tunefleet.ranged import boxes
from tunefleet.ranged.boxes import Span
from tunefleet.ranged.code import Value, number
from tunefleet.ranged.indices import ZERO, Index, product_of
from tunefleet.ranged.memory import Lanes, dense, temporary
from tunefleet.ranged.panels import Panels, plain_panels
from tunefleet.ranged.rows import vector_points, write_elements
from tunefleet.ranged.writers.byte_passes import Row
from tunefleet.ranged.writers.byte_strips import TILE_ROWS, WHOLE_RUN, Strips
from tunefleet.ranged.writers.job import Job
from tunefleet.ranged.writers.products import Product

_FEW_TILES, _MANY_TILES = 32, 80
_BAND = 4 * STRIP
"""Rounding a result to bytes is a long chain of slow instructions, which only others can hide."""


def write_byte_product(job: Job) -> None:
    _Writer(job).write()


class _Writer:
    def __init__(self, job: Job) -> None:
        product = self._product = Product(job)
        self._values, self._code = job.values, job.values.code
        self._hardware, self._blocks = job.hardware, job.program.blocks
        *_, words, reaches, totals, _ = map(job.values.stored, job.program.parameters.values())
        self._weights = RunWeights(words, reaches, totals)
        self._columns, self._terms = product.columns, product.terms
        self._depth = math.prod(extent.high for extent in self._terms)
        self._runs = math.ceil(self._depth / RUN)
        self._is_matrix = product.is_in_memory and len(self._terms) == 1 and self._depth % RUN == 0

    def write(self) -> None:
        code = self._code
        self._round_image()
        for columns, rows in self._panels().each(code, [self._columns, self._product.rows]):
            strips = Strips(code, self._weights, self._runs, rows)
            strips.take(self._reader if self._is_matrix else self._gather(rows))
            shape = [rows.room, Index.of(_BAND)]
            room = temporary(code, "int32", product_of(shape), dense(shape), is_padded=True)
            for (band,) in boxes.pieces(code, [columns], [_BAND], [0]):
                sums = replace(room, place=dense(shape, [rows.start, band.start]))
                for (strip,) in boxes.pieces(code, [band], [STRIP], [0]):
                    strips.write(sums, strip.start)
                self._product.write_results(sums, rows, band, _BAND)

    def _panels(self) -> Panels:
        """Weights that stay in a core's cache meet a few rows at a time, and others many."""
        room, cores = self._hardware.l2_bytes // 2, self._hardware.cores
        stay = self._depth * self._columns.high <= room
        fitting = max(1, room // (self._depth * TILE_ROWS))
        tiles = (
            self._columns.ceil_div(_BAND).high,
            min(fitting, _FEW_TILES if stay else _MANY_TILES),
        )
        return Panels((_BAND, TILE_ROWS), tiles, (1, 0) if stay else (0, 1), cores)

    def _round_image(self) -> None:
        """A window would otherwise round each pixel many times."""
        for block in self._blocks[: self._blocks.index(self._product.sums)]:
            if block.output is not self._product.operand:
                shape = block.output.shape
                image = temporary(self._code, block.output.dtype, product_of(shape), dense(shape))
                self._values = self._values.with_sources({block.output: image})
                tile = [*[1] * (block.rank - 1), shape[-1].high]
                for panel in plain_panels(tile, self._hardware.cores).each(self._code, shape):
                    write_elements(self._values, block, panel, RUN)

    def _reader(self, row: Index) -> Row:
        own = self._product.axes_of(row)
        return lambda run: self._bytes(own, [run * RUN + WHOLE_RUN.position], WHOLE_RUN)

    def _gather(self, rows: Span) -> Callable[[Index], Row]:
        """Each row ends with zeros, up to a whole run."""
        code, box, depth = self._code, boxes.whole(self._terms), self._runs * RUN
        place = dense([rows.room, Index.of(depth)], [rows.start, ZERO])
        matrix = temporary(code, "uint8", rows.room * depth, place)
        for (row,) in boxes.points(code, [rows]):
            if depth > self._depth:
                last = [row, WHOLE_RUN.position + (depth - RUN)]
                matrix.store(code, last, number(0, "uint8"), WHOLE_RUN)
            own = self._product.axes_of(row)
            for at, lanes in vector_points(code, box, len(box) - 1, RUN):
                matrix.store(
                    code, [row, dense(self._terms)(at)], self._bytes(own, at, lanes), lanes
                )
        return lambda row: (
            lambda run: matrix.load(code, [row, run * RUN + WHOLE_RUN.position], WHOLE_RUN)
        )

    def _bytes(self, row: Sequence[Index], terms: Sequence[Index], lanes: Lanes) -> Value:
        return self._values.value(self._product.input, self._product.point(row, terms), lanes)
