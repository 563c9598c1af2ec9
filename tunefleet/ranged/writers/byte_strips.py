"""The sums of some rows of bytes with a strip of weights, on AVX2.

Small inputs are multiplied twice as fast as others. So the rows' mean is multiplied once, and then
only their differences from it, which in a real network are nearly always small.
"""

from collections.abc import Callable
from functools import partial, reduce

from tunefleet.compiler.patches.prefetching import CACHE_LINE
from tunefleet.core.byte_runs import RUN, STRIP, RunWeights
from tunefleet.ranged.boxes import Span
from tunefleet.ranged.code import Code, Value, number
from tunefleet.ranged.evaluation import operation
from tunefleet.ranged.indices import ZERO, Index
from tunefleet.ranged.lookahead import Cursor
from tunefleet.ranged.memory import Lanes, Stored, temporary
from tunefleet.ranged.rows import folded
from tunefleet.ranged.writers.byte_passes import (
    FETCHES_IN_A_PASS,
    WORDS,
    Passes,
    Row,
    table,
    vectors_of,
)

TILE_ROWS, WHOLE_RUN = 4, Lanes(RUN)
_SAMPLED_ROWS = 8


class Strips:
    def __init__(self, code: Code, weights: RunWeights[Stored], runs: int, rows: Span) -> None:
        self._code, self._weights, self._runs, self._rows = code, weights, Index.of(runs), rows
        self._tile_count, self._rest = rows.count // TILE_ROWS, rows.count % TILE_ROWS
        self._tiles = Passes(code, weights, self._runs, rows.room // TILE_ROWS, TILE_ROWS)
        # The rows that fill no tile, and then the mean.
        self._singles = Passes(code, weights, self._runs, lone := Index.of(self._rest.high + 1), 1)
        self._levels = table(code, "uint8", lone)

    def take(self, row_at: Callable[[Index], Row]) -> None:
        code, rows = self._code, self._rows
        for _ in code.when([self._tile_count - 1]):
            self._plan_single(self._rest, mean := self._mean_of(row_at))
            for tile in code.loop(self._tile_count):
                self._tiles.plan(tile, [*map(row_at, self._rows_of(tile))], mean)
        for n in code.loop(self._rest):
            self._plan_single(n, row_at(rows.start + self._tile_count * TILE_ROWS + n))

    def write(self, target: Stored, column: Index) -> None:
        """Meanwhile, each tile fetches its share of the next strip."""
        code, tiles, strip = self._code, self._tile_count, column // STRIP
        for _ in code.when([tiles - 1]):
            own = temporary(code, "int32", Index.of(STRIP), lambda at: at[1] - column)
            self._multiply_single(self._rest, strip, own, ZERO)
            of_mean = [own.load(code, [ZERO, at], WORDS) for at in vectors_of(strip)]
            share = Index.of(RUN * STRIP // FETCHES_IN_A_PASS).ceil_div(tiles.max(1))
            for tile in code.loop(tiles):
                first = ((strip + 1) * RUN * STRIP + tile * share * FETCHES_IN_A_PASS) * self._runs
                ahead = Cursor(code, self._weights.words, first, share.min(CACHE_LINE))
                self._tiles.multiply(tile, strip, target, self._rows_of(tile), of_mean, ahead)
        for n in code.loop(self._rest):
            self._multiply_single(n, strip, target, self._rows.start + tiles * TILE_ROWS + n)

    def _plan_single(self, n: Index, row: Row) -> None:
        """Its centre is one number, the mean of its first run."""
        code = self._code
        first = Value(row(ZERO).cast("uint16").spread(RUN), "uint16", RUN)
        mean = operation("FloorDiv", "uint16", folded(code, "Add", [first]), number(RUN, "uint16"))
        self._levels.store(code, [n], level := code.name(mean.cast("uint8")), Lanes())
        self._singles.plan(n, [row], lambda _: level)

    def _multiply_single(self, n: Index, strip: Index, target: Stored, row: Index) -> None:
        code = self._code
        level = self._levels.load(code, [n], Lanes()).cast("int32")
        totals = (self._weights.totals.load(code, [at], WORDS) for at in vectors_of(strip))
        of_level = [operation("Mul", "int32", total, level) for total in totals]
        self._singles.multiply(n, strip, target, [row], of_level)

    def _rows_of(self, tile: Index) -> list[Index]:
        return [self._rows.start + tile * TILE_ROWS + n for n in range(TILE_ROWS)]

    def _mean_of(self, row_at: Callable[[Index], Row]) -> Row:
        code, span, count = self._code, self._rows, number(_SAMPLED_ROWS, "uint16")
        rows = [row_at(span.start + span.count * n // _SAMPLED_ROWS) for n in range(_SAMPLED_ROWS)]
        mean = table(code, "uint8", self._runs, Index.of(RUN))
        for run in code.loop(self._runs):
            own = (row(run).cast("uint16") for row in rows)
            total = reduce(partial(operation, "Add", "uint16"), own)
            at = [run, WHOLE_RUN.position]
            mean.store(code, at, operation("FloorDiv", "uint16", total, count), WHOLE_RUN)
        return lambda run: mean.load(code, [run, WHOLE_RUN.position], WHOLE_RUN)
