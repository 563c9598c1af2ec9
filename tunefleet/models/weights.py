"""Keeps a model's weights in files. A stored module only names them, as parameters of `main`.

While a module is being worked on they are constants, whose memory is that of a mapped file.
"""

import hashlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import tvm
from tvm import relax

from tunefleet.compiler import bindings
from tunefleet.compiler.host_tensors import ALIGNMENT, as_array, as_tensor, can_share
from tunefleet.core import tensors
from tunefleet.core.model_interface import PlacedWeight
from tunefleet.core.tensors import Array
from tunefleet.formats import mapped_files

_SMALLEST_WEIGHT_BYTES = 1024
"""Smaller constants are mostly shapes and the like, which TVM must be able to read."""
_CHUNK_BYTES = 8 << 20
_ROOM_BYTES = 1 << 37
"""Of addresses, not of memory or disk, so that one mapping serves however the file grows."""


class WeightsFile:
    """Tensors, each stored once, after a stamp that tells this file from any other."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("w+b", buffering=0)
        self._file.truncate(_ROOM_BYTES)
        self._content = mapped_files.map_file(path)
        self._file.truncate(ALIGNMENT)
        self._extents: dict[bytes, tuple[int, int]] = {}
        self.size = ALIGNMENT

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._file:
            self._file.truncate(self.size)
            os.pwrite(self._file.fileno(), self.stamp, 0)

    @property
    def stamp(self) -> bytes:
        return hashlib.sha512(b"".join(self._extents)).digest()

    @property
    def extents(self) -> list[tuple[int, int]]:
        """Where each tensor starts and ends."""
        return list(self._extents.values())

    def constant(self, array: Array) -> Any:
        """With the array's own memory if TVM can use that, or else with a copy in this file."""
        if array.nbytes < _SMALLEST_WEIGHT_BYTES:
            return relax.const(np.array(array, order="C"), str(array.dtype))
        return relax.const(as_tensor(array)) if can_share(array) else self.store(array)

    def store(self, array: Array) -> Any:
        """A constant whose memory is in this file."""
        return _constant_in(self._content, self.place(array))

    def place(self, array: Array) -> PlacedWeight:
        offset = array.ctypes.data - self._content.ctypes.data
        if not (0 <= offset < self.size and can_share(array)):
            offset = self._append(array)
        return PlacedWeight(offset=offset, shape=array.shape, dtype=str(array.dtype))

    def _append(self, array: Array) -> int:
        start, digest = -(-self.size // ALIGNMENT) * ALIGNMENT, hashlib.sha256()
        self._file.truncate(self.size)
        self._file.seek(start)
        for chunk in _chunks_of(array):
            digest.update(chunk.data)
            chunk.tofile(self._file)
        mapped_files.drop_pages()
        extent = self._extents.setdefault(digest.digest(), (start, start + array.nbytes))
        self.size = max(self.size, extent[1])
        return extent[0]


def is_weight(constant: Any) -> bool:
    value = constant.value
    return (
        isinstance(value, tvm.runtime.Tensor) and as_array(value).nbytes >= _SMALLEST_WEIGHT_BYTES
    )


def detach(module: tvm.IRModule, file: WeightsFile) -> tuple[tvm.IRModule, list[PlacedWeight]]:
    """The weights go into the file, and become the last parameters of `main`."""
    parameters: dict[PlacedWeight, Any] = {}

    def named(constant: Any) -> Any:
        if not is_weight(constant):
            return constant
        placed = file.place(as_array(constant.value))
        return parameters.setdefault(placed, relax.Var(f"weight{len(parameters)}", constant.ty))

    module = bindings.replace_constants(module, named, parameters.values)
    return module, list(parameters)


def attach(module: tvm.IRModule, placed: Sequence[PlacedWeight], path: Path) -> tvm.IRModule:
    """Undoes `detach`."""
    if placed:
        main, content = module["main"], mapped_files.map_file(path)
        constants = (_constant_in(content, weight) for weight in placed)
        parameters = list(main.params)[-len(placed) :]
        module["main"] = main.bind_params(dict(zip(parameters, constants, strict=True)))
    return module


def _constant_in(content: Array, weight: PlacedWeight) -> Any:
    element = tensors.numpy_type(weight.dtype)
    return relax.const(as_tensor(np.ndarray(weight.shape, element, content.data, weight.offset)))


def _chunks_of(array: Array) -> Iterator[Array]:
    """Its bytes in order, without a whole copy of one that is transposed."""
    if array.flags.c_contiguous or array.nbytes <= _CHUNK_BYTES:
        yield np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        return
    parts = array if len(array) == 1 else np.array_split(array, 2)
    for part in parts:
        yield from _chunks_of(part)
