"""Keeps a model's weights in files, where they are worked on without being read into memory."""

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Self

import numpy as np

from tunefleet.compiler.host_tensors import ALIGNMENT, can_share
from tunefleet.core import tensors
from tunefleet.core.model_program import Program
from tunefleet.core.tensors import Array
from tunefleet.formats import mapped_files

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

    def keep(self, array: Array) -> Array:
        """An equal array, whose memory is in this file."""
        return np.ndarray(array.shape, array.dtype, self._content.data, self.place(array))

    def place(self, array: Array) -> int:
        """Its offset."""
        offset = array.ctypes.data - self._content.ctypes.data
        return offset if 0 <= offset < self.size and can_share(array) else self._append(array)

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


def constants_of(program: Program, path: Path) -> dict[int, Array]:
    """By tensor."""
    content = mapped_files.map_file(path)
    return {
        number: np.ndarray(
            [*map(program.usual, x.shape)], tensors.numpy_type(x.dtype), content.data, x.offset
        )
        for number, x in enumerate(program.tensors)
        if x.offset is not None
    }


def _chunks_of(array: Array) -> Iterator[Array]:
    """Its bytes in order, without a whole copy of one that is transposed."""
    if array.flags.c_contiguous or array.nbytes <= _CHUNK_BYTES:
        yield np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        return
    parts = array if len(array) == 1 else np.array_split(array, 2)
    for part in parts:
        yield from _chunks_of(part)
