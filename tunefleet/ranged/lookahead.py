"""Fetches weights into the cache some time before they are multiplied."""

from tvm import tirx

from tunefleet.compiler.patches import prefetching
from tunefleet.ranged.code import Code, Value
from tunefleet.ranged.evaluation import operation
from tunefleet.ranged.indices import Index
from tunefleet.ranged.memory import Register, Stored


def prefetch(code: Code, stored: Stored, offset: Value) -> None:
    """The line at so many bytes from its start, which may be past its end."""
    origin = tirx.address_of(tirx.BufferLoad(stored.buffer, [0]))
    code.add(tirx.Evaluate(code.call(prefetching.INTO_L2, "int32", origin, offset.expression)))


class Cursor:
    """Goes through a tile's share of the next strip, a little at each step of its reduction."""

    def __init__(self, code: Code, stored: Stored, first: Index, step: Index) -> None:
        self._code, self._stored, self._step = code, stored, code.index(step)
        self._at = Register(code, code.index(first), 1)

    def advance(self) -> None:
        prefetch(self._code, self._stored, self._at.get())
        self._at.set(operation("Add", "int64", self._at.get(), self._step))
