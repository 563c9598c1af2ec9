"""What a built model takes, gives and reads, as its session sees it."""

from typing import Any

from pydantic import BaseModel


class Port(BaseModel, frozen=True):
    """An input or an output. A sequence has no shape, and a size that varies is None."""

    name: str
    shape: tuple[int | None, ...] | None
    dtype: str


class PlacedWeight(BaseModel, frozen=True):
    offset: int
    """In its file of weights."""
    shape: tuple[int, ...]
    dtype: str


class Interface(BaseModel, frozen=True):
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    weights: tuple[PlacedWeight, ...]
    weights_bytes: int
    stamp: bytes
    """What the file of weights starts with."""
    metadata: dict[str, Any]
