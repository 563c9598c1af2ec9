"""Where a tensor's elements lie, and vector loads and stores that touch only the live lanes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import tirx

from tunefleet.compiler.patches import masked_vectors
from tunefleet.ranged.code import Code, Value, number, vector_type
from tunefleet.ranged.indices import ZERO, Index, lane_of, product_of

Place = Callable[[Sequence[Index]], Index]

_STORED_AS = {"bool": "int8", "bfloat16": "uint16"}


@dataclass(frozen=True)
class Lanes:
    count: int = 1
    mask: Value | None = None
    """Which lanes are live, if not all. At least one always is."""

    @classmethod
    def first(cls, code: Code, live: Index, count: int) -> "Lanes":
        """As many as `live` says, which is 1 or more."""
        if count == 1 or live.low >= count:
            return cls(count)
        limit = live.min(count).max(0) - 1 - Index.of(lane_of(count))
        return cls(count, code.holds(limit, count))

    @property
    def position(self) -> Index:
        return Index.of(lane_of(self.count)) if self.count > 1 else ZERO


@dataclass(eq=False)
class Stored:
    buffer: Any
    """It is flat."""
    dtype: str
    place: Place
    is_padded: bool = False
    """Whether it has room for the lanes that are not live."""
    is_used: bool = False

    def flat(self) -> "Stored":
        """The same memory, with one index."""
        return Stored(self.buffer, self.dtype, lambda at: at[0])

    def load(self, code: Code, at: Sequence[Index], lanes: Lanes, as_stored: bool = False) -> Value:
        self.is_used, position = True, self.place(at).recombined()
        lanes = self._lanes(lanes) if position.varies else Lanes()
        if known := code.recall(key := (self, position.name, lanes, as_stored, code.stores)):
            return known
        dtype, indices = storage_type(self.dtype), _plain_indices(code, position, lanes)
        if indices is not None:
            value = Value(tirx.BufferLoad(self.buffer, indices), dtype, lanes.count)
        else:
            call, arguments = self._masked(code, masked_vectors.load, position, lanes)
            bits = f"uint{8 * item_bytes(dtype)}"
            loaded = code.call(call, vector_type(bits, lanes.count), *arguments)
            value = reinterpreted(Value(loaded, bits, lanes.count), dtype)
        return code.name(value if as_stored else from_storage(value, self.dtype), key)

    def store(self, code: Code, at: Sequence[Index], value: Value, lanes: Lanes) -> None:
        self.is_used, position = True, self.place(at).recombined()
        lanes = self._lanes(lanes)
        value = to_storage(code, value, self.dtype)
        if (indices := _plain_indices(code, position, lanes)) is not None:
            code.add(tirx.BufferStore(self.buffer, value.spread(lanes.count), indices))
        else:
            call, arguments = self._masked(code, masked_vectors.store, position, lanes)
            bits = reinterpreted(value, f"uint{8 * item_bytes(self.dtype)}").spread(lanes.count)
            code.add(tirx.Evaluate(code.call(call, "int32", *arguments, bits)))
        code.stores += 1

    def _lanes(self, lanes: Lanes) -> Lanes:
        return Lanes(lanes.count) if self.is_padded else lanes

    def _masked(
        self,
        code: Code,
        define: Callable[[int, int, bool], masked_vectors.Definition],
        position: Index,
        lanes: Lanes,
    ) -> tuple[masked_vectors.Definition, list[Any]]:
        first, stride = position.split(lane_of(lanes.count))
        is_scattered = first.varies or stride != 1
        function = define(8 * item_bytes(self.dtype), lanes.count, is_scattered)
        at = code.index(position if is_scattered else first, lanes.count).cast("int64")
        base = tirx.address_of(tirx.BufferLoad(self.buffer, [0]))
        mask = (lanes.mask or number(True, "bool")).spread(lanes.count)
        return function, [base, at.spread(lanes.count if is_scattered else 1), mask]


class Register:
    """A value that changes, such as a sum."""

    def __init__(self, code: Code, start: Value, lanes: int) -> None:
        self._code, self._dtype, self._lanes = code, start.dtype, lanes
        self._buffer = code.allocate(Index.of(lanes), storage_type(start.dtype), 1)
        zero = tirx.const(0)
        self._at = [zero if lanes == 1 else tirx.Ramp(zero, tirx.const(1), lanes)]
        self.set(start)

    def get(self) -> Value:
        loaded = tirx.BufferLoad(self._buffer, self._at)
        return Value(loaded, storage_type(self._dtype), self._lanes).cast(self._dtype)

    def set(self, value: Value) -> None:
        self._code.add(self.assignment(value))

    def assignment(self, value: Value) -> Any:
        stored = value.cast(storage_type(self._dtype)).spread(self._lanes)
        return tirx.BufferStore(self._buffer, stored, self._at)


def storage_type(dtype: str) -> str:
    return _STORED_AS.get(dtype, dtype)


def working_type(dtype: str) -> str:
    """As in TVM, bfloat16 is computed in float32."""
    return "float32" if dtype == "bfloat16" else dtype


def item_bytes(dtype: str) -> int:
    return int(tvm.DataType(storage_type(dtype)).bits) // 8


def dense(shape: Sequence[Index], origin: Sequence[Index] | None = None) -> Place:
    """Row by row, from the element at `origin`."""
    pitches = [product_of(shape[n + 1 :]) for n in range(len(shape))]

    def place(at: Sequence[Index]) -> Index:
        return sum((index * pitch for index, pitch in zip(at, pitches, strict=True)), ZERO)

    first = place(origin) if origin else ZERO
    return lambda at: place(at) - first


def unravelled(position: Index, shape: Sequence[Index]) -> list[Index]:
    """The index that `dense` puts at a position."""
    at = []
    for size in reversed(shape[1:]):
        at.append(position % size)
        position //= size
    return [position, *reversed(at)][: len(shape)]


def temporary(
    code: Code, dtype: str, count: Index, place: Place, is_padded: bool = False
) -> Stored:
    buffer = code.allocate(count, storage_type(dtype), item_bytes(dtype))
    return Stored(buffer, dtype, place, is_padded)


def view(code: Code, parameter: Any, shape: Sequence[Index], place: Place | None = None) -> Stored:
    dtype, count = str(parameter.dtype), code.index(product_of(shape)).expression
    flat = tirx.decl_buffer((count,), storage_type(dtype), f"{parameter.name}_flat", layout=None)
    code.add(tirx.DeclBuffer(flat, data=parameter.data))
    return Stored(flat, dtype, place or dense(shape))


def reinterpreted(value: Value, dtype: str, lanes: int | None = None) -> Value:
    if dtype == value.dtype:
        return value
    lanes = lanes or value.lanes
    return Value(tirx.reinterpret(vector_type(dtype, lanes), value.expression), dtype, lanes)


def rounded(code: Code, value: Value, dtype: str) -> Value:
    """A cast, whose result has the working type."""
    value = value.cast(working_type(dtype))
    return from_storage(to_storage(code, value, dtype), dtype) if dtype == "bfloat16" else value


def _plain_indices(code: Code, position: Index, lanes: Lanes) -> list[Any] | None:
    """None unless every lane is live and they are evenly spaced."""
    if lanes.count == 1:
        return [code.index(position).expression]
    first, stride = position.split(lane_of(lanes.count))
    if lanes.mask or first.varies or stride.varies:
        return None
    return [tirx.Ramp(code.index(first).expression, code.index(stride).expression, lanes.count)]


def from_storage(value: Value, dtype: str) -> Value:
    if dtype != "bfloat16":
        return value.cast(dtype)
    high = tirx.LShift(value.cast("uint32").expression, number(16, "uint32").spread(value.lanes))
    return reinterpreted(Value(high, "uint32", value.lanes), "float32")


def upper_half(value: Value) -> Value:
    """Of a float32's bits."""
    bits, shift = reinterpreted(value, "uint32"), number(16, "uint32").spread(value.lanes)
    return Value(tirx.RShift(bits.expression, shift), "uint32", value.lanes).cast("uint16")


def to_storage(code: Code, value: Value, dtype: str) -> Value:
    """A value that has the type's form in memory stays as it is."""
    if dtype != "bfloat16" or value.dtype == storage_type(dtype):
        return value.cast(storage_type(dtype))
    bits = code.name(reinterpreted(value, "uint32")).expression
    one, half, shift = (number(n, "uint32").spread(value.lanes) for n in (1, 0x7FFF, 16))
    to_even = tirx.Add(tirx.BitwiseAnd(tirx.RShift(bits, shift), one), half)
    return Value(tirx.RShift(tirx.Add(bits, to_even), shift), "uint32", value.lanes).cast("uint16")
