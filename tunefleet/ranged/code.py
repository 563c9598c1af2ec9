"""Writes TIR statements one after another, naming each value once.

Loops and branches are generators, so that `for i in code.loop(n):` writes its body once, or not
at all if that can never run.
"""

import itertools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

from tvm import tirx

from tunefleet.compiler.patches import masked_vectors
from tunefleet.compiler.patches.prefetching import CACHE_LINE
from tunefleet.ranged.indices import ZERO, Atom, Index, lane_of

_STACK_BYTES = 32 << 10
_LARGEST_SPELT_OUT = 8
_INDEX_TYPES = ("int32", "int64", "uint32", "uint64")
_EXTREMES = {"min": tirx.Min, "max": tirx.Max}


@dataclass(frozen=True, eq=False)
class Value:
    expression: Any
    dtype: str
    lanes: int = 1
    size: int = 1
    """Of an index's expression, with every name in it spelt out."""

    def spread(self, lanes: int) -> Any:
        return self.expression if lanes == self.lanes else tirx.Broadcast(self.expression, lanes)

    def cast(self, dtype: str) -> "Value":
        if dtype == self.dtype:
            return self
        if (
            isinstance(self.expression, tirx.IntImm)
            and dtype in _INDEX_TYPES
            and 0 <= self.expression.value < 2**31
        ):
            return number(self.expression.value, dtype)
        converted = tirx.Cast(vector_type(dtype, self.lanes), self.expression)
        return replace(self, expression=converted, dtype=dtype)


@dataclass
class Scope:
    is_barrier: bool
    """Nothing is hoisted out of it."""
    statements: list[Any] = field(default_factory=list)
    known: dict[Hashable, Value] = field(default_factory=dict)

    def as_statement(self) -> Any:
        if len(self.statements) > 1:
            return tirx.SeqStmt(self.statements)
        return self.statements[0] if self.statements else tirx.Evaluate(0)


def vector_type(dtype: str, lanes: int) -> str:
    return dtype if lanes == 1 else f"{dtype}x{lanes}"


def number(value: float, dtype: str) -> Value:
    return Value(tirx.const(value, dtype), dtype)


class Code:
    def __init__(self, has_bfloat16: bool = False) -> None:
        self.has_bfloat16 = has_bfloat16
        self.scopes = [Scope(is_barrier=True)]
        self.imports: set[str] = set()
        """Definitions in LLVM IR."""
        self.stores = 0
        """How many were written. A value that was loaded before the last one is loaded again."""
        self._serial = itertools.count()

    def add(self, statement: Any) -> None:
        self.scopes[-1].statements.append(statement)

    def call(self, function: masked_vectors.Definition, dtype: str, *arguments: Any) -> Any:
        """Of a function in LLVM IR, which is inlined."""
        name, definition = function
        self.imports.add(definition)
        return tirx.call_extern(dtype, name, *arguments)

    def recall(self, key: Hashable) -> Value | None:
        for scope in reversed(self.scopes):
            if key in scope.known:
                return scope.known[key]
        return None

    def name(self, value: Value, key: Hashable = None, depth: int | None = None) -> Value:
        """With a depth, it is computed as far out as that allows."""
        at = len(self.scopes) - 1
        while depth is not None and at > depth and not self.scopes[at].is_barrier:
            at -= 1
        if not isinstance(value.expression, tirx.Var | tirx.IntImm | tirx.FloatImm):
            variable = tirx.Var(f"v{next(self._serial)}", vector_type(value.dtype, value.lanes))
            expression = value.expression
            if value.dtype == "bool" and value.lanes > 1:
                expression = self.call(
                    masked_vectors.same_mask(value.lanes),
                    vector_type("bool", value.lanes),
                    expression,
                )
            size = value.size
            if size > _LARGEST_SPELT_OUT and value.lanes == 1:
                expression, size = self._through_memory(value, self.scopes[at]), 1
            self.scopes[at].statements.append(tirx.Bind(variable, expression))
            value = Value(variable, value.dtype, value.lanes, size)
        self.scopes[at].known[key] = value
        return value

    def _through_memory(self, value: Value, scope: Scope) -> Any:
        """TVM spells out each name in an index, doubling it at every step. LLVM undoes this."""
        cell = tirx.decl_buffer((1,), value.dtype, f"t{next(self._serial)}", layout=None)
        scope.statements.append(tirx.AllocBuffer(cell, {"disable_lower_builtin": tirx.const(True)}))
        scope.statements.append(tirx.BufferStore(cell, value.expression, [0]))
        return tirx.BufferLoad(cell, [0])

    def variable(self, value: Value, low: int, high: int) -> Index:
        """An integer that the kernel has computed or loaded, as an index."""
        atom = Atom(f"i{next(self._serial)}", low, high, len(self.scopes) - 1, value.lanes > 1)
        self.name(value.cast(_type_for(Index.of(atom))), atom.name)
        return Index.of(atom)

    def settle(self, index: Index, low: int, high: int) -> Index:
        """The same as one variable, with bounds that the caller knows better."""
        low, high = max(low, index.low), min(high, index.high)
        return Index.of(low) if low >= high else self.variable(self.index(index), low, high)

    def index(self, index: Index, lanes: int = 1) -> Value:
        """A scalar in int64, unless it varies between the lanes."""
        if (constant := index.number) is not None:
            return Value(tirx.IntImm("int64", constant), "int64")
        if known := self.recall(index.name):
            return known
        return self.name(self._compute(index, lanes), index.name, index.depth)

    def holds(self, index: Index, lanes: int = 1) -> Value:
        """Whether it is at least 0."""
        if index.low >= 0 or index.high < 0:
            return number(index.low >= 0, "bool")
        if known := self.recall(key := ("holds", index.name)):
            return known
        value = self.index(index, lanes)
        test = tirx.GE(value.expression, number(0, value.dtype).spread(value.lanes))
        return self.name(Value(test, "bool", value.lanes), key, index.depth)

    def allocate(self, count: Index, dtype: str, item_bytes: int) -> Any:
        """A flat buffer that lasts until the end of this scope."""
        is_small = count.high * item_bytes <= _STACK_BYTES
        size = self.index(Index.of(max(count.high, 1)) if is_small else count.max(1)).expression
        buffer = tirx.decl_buffer((size,), dtype, f"t{next(self._serial)}", layout=None)
        annotations = {"disable_lower_builtin": tirx.const(True)} if is_small else {}
        if not is_small or count.high * item_bytes <= CACHE_LINE:
            self.add(tirx.AllocBuffer(buffer, annotations))
            return buffer
        # On the stack, only a buffer of vectors is aligned for them.
        lines = (-(-count.high * item_bytes // CACHE_LINE),)
        room = tirx.decl_buffer(lines, f"uint8x{CACHE_LINE}", f"{buffer.name}_room", layout=None)
        self.add(tirx.AllocBuffer(room, annotations))
        self.add(tirx.DeclBuffer(buffer, data=room.data))
        return buffer

    @contextmanager
    def scope(self, is_barrier: bool = False) -> Iterator[Scope]:
        self.scopes.append(Scope(is_barrier))
        yield self.scopes[-1]
        self.scopes.pop()

    def loop(self, count: Index, parallel: bool = False) -> Iterator[Index]:
        if count.high <= 0:
            return
        if count == 1:
            yield ZERO
            return
        extent, counter = self.index(count).expression, tirx.Var(f"n{next(self._serial)}", "int64")
        with self.scope(is_barrier=parallel) as body:
            yield self.variable(Value(counter, "int64"), 0, count.high - 1)
        kind = tirx.ForKind.PARALLEL if parallel else tirx.ForKind.SERIAL
        self.add(tirx.For(counter, tirx.IntImm("int64", 0), extent, kind, body.as_statement()))

    def loops(self, counts: Sequence[Index]) -> Iterator[tuple[Index, ...]]:
        if not counts:
            yield ()
            return
        for first in self.loop(counts[0]):
            for rest in self.loops(counts[1:]):
                yield first, *rest

    def cases(self, conditions: Iterable[Index]) -> Iterator[bool]:
        """Gives True in the branch where all of them are at least 0, and False in the other."""
        undecided = [each for each in conditions if each.low < 0]
        if not undecided or any(each.high < 0 for each in undecided):
            yield not undecided
            return
        yield from self.branches(reduce(tirx.And, (self.holds(c).expression for c in undecided)))

    def branches(self, test: Any) -> Iterator[bool]:
        bodies = []
        for holds in (True, False):
            with self.scope(is_barrier=True) as body:
                yield holds
            bodies.append(body.as_statement())
        self.add(tirx.IfThenElse(test, *bodies))

    def when(self, conditions: Iterable[Index]) -> Iterator[bool]:
        return filter(None, self.cases(conditions))

    def _compute(self, index: Index, lanes: int) -> Value:
        """Sums start with what changes least often, so that most of each can be hoisted."""
        *_, last = sorted(index.terms, key=lambda p: (not p, *_rank(Index({p: 1}))))
        factor = index.terms[last]
        if len(index.terms) > 1:
            part = Index({last: factor})
            return self._apply(tirx.Add, index, index - part, part, lanes)
        if factor != 1:
            return self._apply(tirx.Mul, index, Index({last: 1}), Index.of(factor), lanes)
        if len(last) > 1:
            atom = max(last, key=lambda each: _rank(Index.of(each)))
            return self._apply(tirx.Mul, index, index.split(atom)[1], Index.of(atom), lanes)
        (atom,) = last
        if atom.operation is None:
            assert atom == lane_of(lanes), f"{atom.name} has no value here"
            return Value(tirx.Ramp(tirx.const(0), tirx.const(1), lanes), "int32", lanes)
        left, right = atom.operands
        if atom.operation in _EXTREMES:
            return self._apply(_EXTREMES[atom.operation], index, left, right, lanes)
        is_div, right = atom.operation == "div", right.max(1)
        if left.low < 0:
            return self._apply(
                tirx.FloorDiv if is_div else tirx.FloorMod, index, left, right, lanes
            )
        narrow = "uint32" if max(left.high, right.high) < 2**32 else "uint64"
        return self._apply(tirx.Div if is_div else tirx.Mod, index, left, right, lanes, narrow)

    def _apply(
        self, node: Any, result: Index, left: Index, right: Index, lanes: int, dtype: str = ""
    ) -> Value:
        lanes = lanes if result.varies else 1
        is_narrow = lanes > 1 and all(map(_fits_int32, (result, left, right)))
        dtype = dtype or ("int32" if is_narrow else "int64")
        operands = [_as_type(self.index(each, lanes), dtype) for each in (left, right)]
        expression = node(*(each.spread(lanes) for each in operands))
        return Value(expression, dtype, lanes, sum(x.size for x in operands)).cast(
            _type_for(result)
        )


def _as_type(index: Value, dtype: str) -> Value:
    """TVM's bounds are looser than ours, and it fails to make a negative one unsigned."""
    if dtype.startswith("uint") and not isinstance(index.expression, tirx.IntImm):
        zero = number(0, index.dtype).spread(index.lanes)
        index = replace(index, expression=tirx.Max(index.expression, zero))
    return index.cast(dtype)


def _rank(index: Index) -> tuple[bool, int, str]:
    return index.varies, index.depth, index.name


def _fits_int32(index: Index) -> bool:
    return index.low >= -(2**31) and index.high < 2**31


def _type_for(index: Index) -> str:
    return "int32" if index.varies and _fits_int32(index) else "int64"
