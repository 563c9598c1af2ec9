"""Files mapped as arrays, whose pages this process can give back once it has read them."""

import mmap
import weakref
from pathlib import Path

import numpy as np

from tunefleet.core.tensors import Array

_MAPPINGS: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


def map_file(path: Path) -> Array:
    """Its bytes. They are writable only because DLPack shares nothing else."""
    with path.open("r+b") as file:
        _MAPPINGS.add(mapping := mmap.mmap(file.fileno(), 0))
    return np.frombuffer(mapping, np.uint8)


def drop_pages() -> None:
    """The arrays stay valid, and are read from their files again when they are next used."""
    for mapping in _MAPPINGS:
        mapping.madvise(mmap.MADV_DONTNEED)
