"""Multiplies differences between bytes by a strip of weights, with AVX2's sums of 16 bits.

A run whose differences are small enough takes one pass. Any other takes two, one for each
hexadecimal digit. So the input decides the speed, but never the result.
"""

from collections.abc import Callable, Sequence
from functools import partial

from tunefleet.compiler.patches import few_bits_dot, small_byte_sums
from tunefleet.core.byte_runs import LANES, QUAD, RUN, STRIP, VECTORS, RunWeights
from tunefleet.ranged.code import Code, Value, number, vector_type
from tunefleet.ranged.evaluation import operation
from tunefleet.ranged.indices import ZERO, Index, product_of
from tunefleet.ranged.lookahead import Cursor
from tunefleet.ranged.memory import Lanes, Register, Stored, dense, reinterpreted, temporary
from tunefleet.ranged.rows import folded

Row = Callable[[Index], Value]
"""Gives the bytes of a run."""

FETCHES_IN_A_PASS = 4
WORDS, _ONE = Lanes(LANES), Lanes()
_DIGIT = 16


class Passes:
    """For each group of rows, a list. A pass has a factor, and small bytes for each row."""

    def __init__(
        self, code: Code, weights: RunWeights[Stored], runs: Index, groups: Index, rows: int
    ) -> None:
        self._code, self._weights, self._runs = code, weights, runs
        each = partial(table, code, "int32", groups, runs * 2)
        self._bytes, self._starts = each(Index.of(rows), Index.of(LANES)), each(Index.of(rows))
        self._factors, self._run_of, self._counts = each(), each(), table(code, "int32", groups)

    def plan(self, group: Index, rows: Sequence[Row], centre_at: Row) -> None:
        code = self._code
        count = Register(code, number(0, "int32"), 1)
        for run in code.loop(self._runs):
            centre, own = centre_at(run), [row(run) for row in rows]
            add = partial(self._add, group, count, run)
            for is_near in code.branches(self._are_near(own, centre, run).expression):
                if is_near:
                    add([operation("Sub", "uint8", x, centre) for x in own], 1)
                    continue
                wide, base = [x.cast("int16") for x in own], number(_DIGIT, "int16")
                apart = [operation("Sub", "int16", x, centre.cast("int16")) for x in wide]
                for kind, factor in (("Div", _DIGIT), ("Mod", 1)):
                    add([operation(kind, "int16", x, base).cast("int8") for x in apart], factor)
        self._counts.store(code, [group], count.get(), _ONE)

    def multiply(
        self,
        group: Index,
        strip: Index,
        target: Stored,
        rows: Sequence[Index],
        first_sums: Sequence[Value],
        ahead: Cursor | None = None,
    ) -> None:
        """Between passes the sums are in memory, since their halves take the registers."""
        code, words = self._code, vector_type("int32", LANES)
        places = [[[row, at] for at in vectors_of(strip)] for row in rows]
        for row in places:
            for at, first in zip(row, first_sums, strict=True):
                target.store(code, at, first, WORDS)
        for n in code.loop(self._entry(self._counts, [group], self._runs.high * 2)):
            halves = self._sum_in_halves([group, n], strip, len(rows), ahead)
            factors = self._factors.load(code, [group, n], _ONE).spread(LANES)
            for row, registers in zip(places, halves, strict=True):
                for at, register in zip(row, registers, strict=True):
                    more = code.call(
                        small_byte_sums.WIDENED, words, register.get().expression, factors
                    )
                    both = target.load(code, at, WORDS), Value(more, "int32", LANES)
                    target.store(code, at, operation("Add", "int32", *both), WORDS)

    def _sum_in_halves(
        self, own: list[Index], strip: Index, rows: int, ahead: Cursor | None
    ) -> list[list[Register]]:
        code, run = self._code, self._entry(self._run_of, own, self._runs.high - 1)
        starts = [self._starts.load(code, [*own, Index.of(row)], _ONE) for row in range(rows)]
        halves = [[Register(code, start, LANES) for _ in range(VECTORS)] for start in starts]
        for quad in range(RUN // QUAD):
            if ahead and quad % (RUN // QUAD // FETCHES_IN_A_PASS) == 0:
                ahead.advance()
            places = ([strip, run * (RUN // QUAD) + quad, at] for at in vectors_of(ZERO))
            weights = [self._weights.words.load(code, at, WORDS) for at in places]
            for row, registers in enumerate(halves):
                word = self._bytes.load(code, [*own, Index.of(row), Index.of(quad)], _ONE)
                for register, vector in zip(registers, weights, strict=True):
                    operands = (x.spread(LANES) for x in (register.get(), vector, word))
                    total = code.call(
                        few_bits_dot.IN_HALVES, vector_type("int32", LANES), *operands
                    )
                    register.set(Value(total, "int32", LANES))
        return halves

    def _are_near(self, rows: Sequence[Value], centre: Value, run: Index) -> Value:
        code = self._code
        measure = partial(code.call, small_byte_sums.DISTANCES, "uint16x2")
        each = [Value(measure(x.spread(RUN), centre.spread(RUN)), "uint16", 2) for x in rows]
        farthest = folded(code, "Max", each).cast("int32")
        return operation("LE", "bool", farthest, self._weights.reaches.load(code, [run], _ONE))

    def _add(
        self, group: Index, count: Register, run: Index, rows: Sequence[Value], factor: int
    ) -> None:
        code = self._code
        own = [group, code.variable(count.get(), 0, self._runs.high * 2 - 1)]
        for n, row in enumerate(rows):
            small = code.name(Value(row.spread(RUN), row.dtype, RUN))
            at = [*own, Index.of(n)]
            self._bytes.store(
                code, [*at, WORDS.position], reinterpreted(small, "int32", LANES), WORDS
            )
            start = code.call(small_byte_sums.STARTS, "int32", small.expression)
            self._starts.store(code, at, Value(start, "int32"), _ONE)
        self._factors.store(code, own, number(factor << 16 | factor, "int32"), _ONE)
        self._run_of.store(code, own, code.index(run), _ONE)
        count.set(operation("Add", "int32", count.get(), number(1, "int32")))

    def _entry(self, table: Stored, at: Sequence[Index], most: int) -> Index:
        return self._code.variable(table.load(self._code, at, _ONE), 0, most)


def table(code: Code, dtype: str, *shape: Index) -> Stored:
    return temporary(code, dtype, product_of(shape), dense(shape))


def vectors_of(strip: Index) -> list[Index]:
    return [strip * STRIP + n * LANES + WORDS.position for n in range(VECTORS)]
