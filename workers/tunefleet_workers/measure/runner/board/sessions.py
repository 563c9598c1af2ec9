"""A model's session library on a board, driven through the structures of `tunefleet.h`."""

import ctypes
import math
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tunefleet.core import model_files
from tunefleet.core.tensors import Array
from tunefleet_runtime import native
from tunefleet_runtime.observing import AtLandmark, Timed
from tunefleet_workers.measure.runner.board.link import Link

_TENSORS, _TENSOR = struct.Struct("<i4xq"), struct.Struct("<qqi4xqq")
_MODEL, _CLOCK = struct.Struct("<7q"), struct.Struct("<3q")
_PART_BYTES = 4 << 20


class _Tensor(NamedTuple):
    name: str
    dtype: bytes
    shape: tuple[int, ...] | None
    data: int


class BoardModel:
    def __init__(self, board: Link, folder: Path, threads: int) -> None:
        self._board, self._threads = board, threads
        self._library, weights = (
            self._send(folder / name)
            for name in (model_files.SESSION_LIBRARY, model_files.SESSION_WEIGHTS)
        )
        entries = self._unpack(_MODEL, board.call("symbol", self._library, "tunefleet_model_v1"))
        self._open, self._run, self._release, self._close, _, _, ports = entries
        self._outputs = self._tensors_at(ports)
        self._weights = self._place(weights.encode())
        self._failure = self._place(bytes(ctypes.sizeof(native.Failure)))
        self._opened = 0
        self.reopen()

    def reopen(self) -> None:
        if self._opened:
            self._board.call("call", self._close, self._opened)
        terms = self._weights, self._threads, self._failure
        self._opened = self._require(self._board.call("call", self._open, *terms))

    def run(self, feed: Mapping[str, Array]) -> list[Any]:
        with self._inputs(feed) as inputs:
            return self._results(self._call(inputs))

    @contextmanager
    def timer(self, feed: Mapping[str, Array]) -> Iterator[Callable[[], float]]:
        """Each call is one run, on the board's clock."""
        with self._inputs(feed) as inputs:
            yield lambda: self._seconds_of(self._call(inputs))

    def run_observed(self, feed: Mapping[str, Array], at_landmark: AtLandmark) -> list[Any]:
        with self._inputs(feed) as inputs:
            self._board.call("begin_observed", self._run, self._opened, inputs, 0, self._failure)
            raised: Exception | None = None
            while True:
                landmark, address = struct.unpack("<2q", self._board.call("go_on"))
                if landmark < 0:
                    break
                if raised is None:
                    shown = self._tensors_at(address)[0]
                    try:
                        at_landmark(landmark, array := self._array(shown))
                    except Exception as error:
                        # The run must end before another can begin.
                        raised = error
                    else:
                        self._write(shown.data, array.tobytes())
            if raised is not None:
                raise raised
            return self._results(address)

    def run_timed(self, feed: Mapping[str, Array], steps: Sequence[int]) -> Timed:
        clock = self._board.call("symbol", self._library, "tunefleet_clock")
        *sizes, run = self._unpack(_CLOCK, clock)
        step_count, value_count = (self._unpack(struct.Struct("<i"), size)[0] for size in sizes)
        counts = np.full(step_count, -1, "int64")
        counts[[*steps]] = 0
        arrays = np.zeros_like(counts), counts, np.zeros(value_count, "int64")
        with self._inputs(feed) as inputs, ExitStack() as held:
            places = [self._place(array.tobytes(), held) for array in arrays]
            table = self._place(_CLOCK.pack(*places), held)
            outputs = self._board.call("call", run, self._opened, table, inputs, self._failure)
            seconds = self._seconds_of(outputs)
            nanoseconds, counts, integers = (
                np.frombuffer(self._read(place, array.nbytes), "int64")
                for place, array in zip(places, arrays, strict=True)
            )
        return Timed(seconds, nanoseconds[[*steps]] / 1e9, counts[[*steps]], integers)

    def _call(self, inputs: int) -> int:
        return int(self._board.call("call", self._run, self._opened, inputs, 0, self._failure))

    def _seconds_of(self, outputs: int) -> float:
        seconds = int(self._board.call("nanoseconds")) / 1e9
        self._board.call("call", self._release, self._require(outputs))
        return seconds

    def _results(self, address: int) -> list[Any]:
        found = [(x.name, self._array(x)) for x in self._tensors_at(self._require(address))]
        self._board.call("call", self._release, address)
        return [
            [array for name, array in found if name == port.name]
            if port.shape is None
            else dict(found)[port.name]
            for port in self._outputs
        ]

    @contextmanager
    def _inputs(self, feed: Mapping[str, Array]) -> Iterator[int]:
        with ExitStack() as held:
            items = b""
            for name, array in feed.items():
                shape = np.array(array.shape, "int64").tobytes()
                parts = name.encode(), array.dtype.name.encode(), shape, array.tobytes()
                at = [self._place(part, held) for part in parts]
                items += _TENSOR.pack(*at[:2], array.ndim, *at[2:])
            yield self._place(_TENSORS.pack(len(feed), self._place(items, held)), held)

    def _tensors_at(self, address: int) -> list[_Tensor]:
        count, items = self._unpack(_TENSORS, address)
        return [
            _Tensor(
                bytes(self._board.call("peek_text", name)).decode(),
                bytes(self._board.call("peek_text", dtype)),
                None if rank < 0 else self._unpack(struct.Struct(f"<{rank}q"), shape),
                data,
            )
            for name, dtype, rank, shape, data in _TENSOR.iter_unpack(
                self._read(items, count * _TENSOR.size)
            )
        ]

    def _array(self, tensor: _Tensor) -> Array:
        element, shape = native.element_type(tensor.dtype), tensor.shape or ()
        content = self._read(tensor.data, math.prod(shape) * element.itemsize)
        return np.ndarray(shape, element, content)

    def _require(self, address: int) -> int:
        if not address:
            failure = self._read(self._failure, ctypes.sizeof(native.Failure))
            raise native.Failure.from_buffer(failure).exception()
        return address

    def _send(self, path: Path) -> str:
        with path.open("rb") as file:
            return self._board.send(file, path.suffix)[1]

    def _place(self, content: bytes, held: ExitStack | None = None) -> int:
        """A zero follows it, so that it can be a string."""
        address = int(self._board.call("allocate", len(content)))
        if held is not None:
            held.push(lambda kind, *_: None if kind else self._board.call("free", address))
        self._write(address, content)
        return address

    def _write(self, address: int, content: bytes) -> None:
        for at in range(0, len(content), _PART_BYTES):
            self._board.call("poke", address + at, bytearray(content[at : at + _PART_BYTES]))

    def _read(self, address: int, size: int) -> bytearray:
        spans = ((address + at, min(_PART_BYTES, size - at)) for at in range(0, size, _PART_BYTES))
        return bytearray().join(self._board.call("peek", *span) for span in spans)

    def _unpack(self, layout: struct.Struct, address: int) -> tuple[int, ...]:
        return layout.unpack(self._read(address, layout.size))
