"""Follows the least and greatest value of everything in a function, to see what may go wrong."""

import math
import operator
from collections.abc import Callable, Mapping
from functools import cache
from itertools import count, product
from typing import Any

import ml_dtypes
import numpy as np
import tvm
from tvm import s_tir, tirx

from tunefleet.compiler.ir import find_all
from tunefleet.core import dtypes, tensors

Interval = tuple[Any, Any]
Hazard = tuple[int, Interval | None]
"""A place in the function, with the values there if it matters how far out they are."""

_ARITHMETIC: dict[type, Callable[[Any, Any], Any]] = {
    tirx.Add: operator.add,
    tirx.Sub: operator.sub,
    tirx.Mul: operator.mul,
    tirx.Min: min,
    tirx.Max: max,
}
_DIVISIONS, _REMAINDERS = (tirx.Div, tirx.FloorDiv), (tirx.Mod, tirx.FloorMod)
_SHIFTS, _BITWISE = (tirx.LShift, tirx.RShift), (tirx.BitwiseAnd, tirx.BitwiseOr, tirx.BitwiseXor)
_TESTS = (tirx.EQ, tirx.NE, tirx.LT, tirx.LE, tirx.GT, tirx.GE, tirx.And, tirx.Or)
_ROUNDINGS = ("round", "nearbyint", "floor", "ceil", "trunc", "likely")
_BIT_COUNTS = ("popcount", "clz")
_MODEST_FLOAT = 256


class Unbounded(Exception):
    """The function has a part whose values cannot be followed, such as a `while` loop."""


def hazards(function: tirx.PrimFunc, inputs: Mapping[int, Interval]) -> set[Hazard]:
    """Overflows, indices and shifts out of range, and loops' lengths. Inputs go by position."""
    walk = _Walk({function.params[position]: values for position, values in inputs.items()})
    walk.statement(function.body)
    if walk.has_read_ahead:
        walk.statement(function.body)
    return walk.found


class _Walk:
    """Takes both sides of every branch, and each loop's body once."""

    def __init__(self, held: dict[Any, Interval]) -> None:
        self.found: set[Hazard] = set()
        self.has_read_ahead = False
        """It read a buffer that only a later statement of the same loop writes."""
        self._held, self._inputs = held, set(held)
        self._views: dict[Any, Any] = {}
        self._places = count()
        self._repeats = 1
        """How often the statement in hand may update one element."""

    def statement(self, node: Any) -> None:
        repeats = self._repeats
        if isinstance(node, tirx.SeqStmt):
            for part in node.seq:
                self.statement(part)
        elif isinstance(node, tirx.For):
            first, extent = self._fixed(node.min), self._fixed(node.extent)
            self._held[node.loop_var] = first[0], first[1] + max(extent[1], 1) - 1
            self._repeats *= max(extent[1], 1)
            self.statement(node.body)
        elif isinstance(node, s_tir.SBlockRealize):
            self._block(node)
        elif isinstance(node, tirx.BufferStore):
            self._store(node)
        elif isinstance(node, tirx.IfThenElse):
            self.value(node.condition)
            for branch in (node.then_case, node.else_case):
                self.statement(branch)
        elif isinstance(node, tirx.Bind):
            self._held[node.var] = self.value(node.value)
        elif isinstance(node, tirx.Evaluate):
            self.value(node.value)
        elif isinstance(node, tirx.AttrStmt):
            self.statement(node.body)
        elif node is not None and not isinstance(node, tirx.AllocBuffer):
            raise Unbounded
        self._repeats = repeats

    def value(self, node: Any) -> Interval:
        kind = type(node)
        if kind in (tirx.IntImm, tirx.FloatImm):
            return _wrapped((node.value, node.value), _type_of(node))
        if isinstance(node, tirx.Var) and node in self._held:
            return self._held[node]
        if isinstance(node, tvm.ir.TensorLoad):
            self._index(node.source, node.indices)
            self.has_read_ahead |= self._owner(node.source) not in self._held
            return self._held.get(self._owner(node.source), (0, 0))
        if isinstance(node, tvm.ir.Call):
            return self._call(node)
        if kind in (*_ARITHMETIC, *_DIVISIONS, *_REMAINDERS, *_SHIFTS, *_BITWISE, *_TESTS):
            return self._binary(node, self.value(node.a), self.value(node.b))
        if kind is tirx.Cast:
            return self._cast(node)
        if kind is tirx.Select:
            return self._choice(node.condition, node.true_value, node.false_value)
        if kind in (tirx.Not, tirx.BitwiseNot):
            self.value(node.a)
            return _limits(_type_of(node))
        if kind is tirx.Broadcast:
            return self.value(node.value)
        if kind is tirx.Ramp:
            base = self.value(node.base)
            reach = _corners(operator.mul, self.value(node.stride), (0, int(node.lanes) - 1))
            return _corners(operator.add, base, reach)
        raise Unbounded

    def _block(self, realize: Any) -> None:
        block = realize.block
        for iterator, given in zip(block.iter_vars, realize.iter_values, strict=True):
            self._held[iterator.var] = self.value(given)
        for view in block.match_buffers:
            self._views[view.buffer] = self._owner(view.source.source)
            self._index(view.source.source, [span.min for span in view.source.region])
        if block.iter_vars:
            along = (i for i in block.iter_vars if i.iter_type != tirx.IterVar.DataPar)
            self._repeats = math.prod(self.value(i.dom.extent)[1] for i in along)
        self.statement(block.init)
        self.statement(block.body)

    def _store(self, store: Any) -> None:
        """A sum is taken to grow, at each repeat, by as much as at its second."""
        owner = self._owner(store.buffer)
        self._index(store.buffer, store.indices)
        values = self.value(store.value)
        once = self._held[owner] = _hull(values, self._held.get(owner, values))
        self._inputs.discard(owner)
        loads = find_all(store.value, tvm.ir.TensorLoad)
        if any(self._owner(load.source).same_as(owner) for load in loads):
            twice = _hull(self.value(store.value), once)
            grown = [a + (b - a) * (self._repeats - 1) for a, b in zip(once, twice, strict=True)]
            self._held[owner] = self._fitted((grown[0], grown[1]), _scalar(store.buffer.dtype))

    def _binary(self, node: Any, a: Interval, b: Interval) -> Interval:
        kind, dtype = type(node), _type_of(node)
        if kind in _ARITHMETIC:
            return self._fitted(_corners(_ARITHMETIC[kind], a, b), dtype)
        if kind in _TESTS or (dtype not in dtypes.INTEGERS and b[0] <= 0 <= b[1]):
            return _limits(dtype)
        if kind in _DIVISIONS:
            divide = operator.floordiv if dtype in dtypes.INTEGERS else operator.truediv
            divisors = [d for d in (*b, -1, 1) if d and b[0] <= d <= b[1]] or [1]
            quotients = [divide(x, d) for x in a for d in divisors]
            # A division that truncates rounds a negative quotient up.
            up = kind is tirx.Div and max(quotients) < 0
            return self._fitted((min(quotients), max(quotients) + up), dtype)
        if kind in _REMAINDERS:
            most = max(map(abs, b)) - (dtype in dtypes.INTEGERS)
            is_natural = b[0] >= 0 and (kind is tirx.FloorMod or a[0] >= 0)
            return 0 if is_natural else -most, most
        if dtype not in dtypes.INTEGERS:
            return _limits(dtype)
        if kind in _SHIFTS:
            counts = 0, np.iinfo(dtype).bits - 1
            self._require(b, counts)
            low, high = (min(max(end, 0), counts[1]) for end in b)
            shift = operator.lshift if kind is tirx.LShift else operator.rshift
            return _wrapped(_corners(shift, a, (low, high)), dtype)
        masks = [high for low, high in (a, b) if low >= 0]
        if kind is tirx.BitwiseAnd and masks:
            return 0, min(masks)
        span = 1 << max((~end if end < 0 else end).bit_length() for end in (*a, *b))
        return 0 if len(masks) == 2 else -span, span - 1

    def _cast(self, node: Any) -> Interval:
        values, dtype, source = self.value(node.value), _type_of(node), node.value
        if dtype in dtypes.INTEGERS:
            values = math.floor(values[0]), math.ceil(values[1])
        is_word = isinstance(source, (*_SHIFTS, *_BITWISE, tirx.Cast)) or (
            isinstance(source, tvm.ir.TensorLoad) and self._owner(source.source) in self._inputs
        )
        # Cutting a word down takes some of its bits, whereas cutting a result down loses them.
        takes_bits = is_word and dtype in dtypes.INTEGERS and _type_of(source) in dtypes.INTEGERS
        return (
            _wrapped(values, dtype)
            if takes_bits or dtype == "bool"
            else self._fitted(values, dtype)
        )

    def _call(self, call: Any) -> Interval:
        name, dtype = str(getattr(call.op, "name", "")).rpartition(".")[2], _type_of(call)
        if name == "if_then_else":
            return self._choice(*call.args)
        if name == "address_of":
            raise Unbounded
        if any(isinstance(each, tirx.Var) and tirx.is_buffer_var(each) for each in call.args):
            raise Unbounded
        numbers = [each for each in call.args if isinstance(each.ty, tvm.ir.PrimType)]
        given = [self.value(each) for each in numbers]
        if name in _ROUNDINGS:
            return math.floor(given[0][0]), math.ceil(given[0][1])
        if name in _BIT_COUNTS:
            return 0, 64
        if (
            name == "reinterpret"
            and dtype in dtypes.FLOATS
            and _type_of(numbers[-1]) in dtypes.INTEGERS
        ):
            # Random bits would be NaNs, and floats too large to add.
            modest = np.array(_MODEST_FLOAT, tensors.numpy_type(dtype))
            if self._require(given[-1], (0, int(modest.view(f"u{modest.itemsize}")))):
                return 0, _MODEST_FLOAT
        return _limits(dtype)

    def _choice(self, condition: Any, yes: Any, no: Any) -> Interval:
        self.value(condition)
        return _hull(self.value(yes), self.value(no))

    def _index(self, buffer: Any, indices: Any) -> None:
        for index, size in zip(indices, buffer.shape, strict=True):
            self._require(self.value(index), (0, self.value(size)[0] - 1))

    def _fixed(self, node: Any) -> Interval:
        self.found.add((next(self._places), values := self.value(node)))
        return values

    def _require(self, values: Interval, allowed: Interval) -> bool:
        place, holds = next(self._places), _is_within(values, allowed)
        if not holds:
            self.found.add((place, values))
        return holds

    def _fitted(self, values: Interval, dtype: str) -> Interval:
        place = next(self._places)
        if not _is_within(values, _limits(dtype)):
            self.found.add((place, None))
        return _wrapped(values, dtype)

    def _owner(self, buffer: Any) -> Any:
        return self._views.get(buffer, buffer)


def _type_of(node: Any) -> str:
    return _scalar(getattr(node.ty, "dtype", ""))


def _scalar(dtype: object) -> str:
    return str(dtype).rstrip("0123456789").removesuffix("x") if "x" in str(dtype) else str(dtype)


@cache
def _limits(dtype: str) -> Interval:
    if dtype in dtypes.INTEGERS:
        return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    if dtype == "bool":
        return 0, 1
    largest = float(
        ml_dtypes.finfo(tensors.numpy_type(dtype if dtype in dtypes.FLOATS else "float64")).max
    )
    return -largest, largest


def _is_within(values: Interval, allowed: Interval) -> bool:
    return bool(allowed[0] <= values[0] and values[1] <= allowed[1])


def _wrapped(values: Interval, dtype: str) -> Interval:
    return values if _is_within(values, _limits(dtype)) else _limits(dtype)


def _hull(a: Interval, b: Interval) -> Interval:
    return min(a[0], b[0]), max(a[1], b[1])


def _corners(operation: Callable[[Any, Any], Any], a: Interval, b: Interval) -> Interval:
    results = [operation(x, y) for x, y in product(a, b)]
    return min(results), max(results)
