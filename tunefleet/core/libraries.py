"""A compiled kernel, and the names of its entries."""

from typing import NamedTuple

from tunefleet.core.signatures import Argument

PACK_ENTRY, PACKED_ENTRY = "pack", "main_packed"
WIDENED_ENTRY, SUBMITTED_ENTRY = "widened", "as_submitted"
"""The entries of a reference library for a task whose default cannot stand in for it."""


class Usage(NamedTuple):
    """What one thread of a GPU's kernel takes, and its block's static shared memory."""

    registers: int
    spilled_bytes: int
    shared_bytes: int


class Library(NamedTuple):
    """A shared library. With packed tensors, it has `pack` and `main_packed` beside `main`."""

    content: bytes
    packed: tuple[Argument, ...] = ()
    usage: tuple[Usage, ...] = ()
    """Of each kernel that it launches on a GPU, if it has just been built."""
