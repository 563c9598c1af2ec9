"""What a kernel takes and gives."""

import math
from typing import Literal

from pydantic import BaseModel

from tunefleet.core import dtypes


class Argument(BaseModel, frozen=True):
    # Pickled plugins name it, and their records are found by the hash of the pickle.
    __module__ = "tunefleet.kernel"

    name: str
    shape: tuple[int, ...]
    dtype: str
    role: Literal["input", "output", "inout"]
    index_limit: int | None = None
    """Set where the function indexes another buffer with these values: that buffer's extent."""
    tolerance: float | None = None
    """Set for a plugin's type."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * dtypes.item_size(self.dtype)


class Signature(BaseModel, frozen=True):
    arguments: tuple[Argument, ...]
    flop_count: int

    @property
    def nbytes(self) -> int:
        return sum(argument.nbytes for argument in self.arguments)

    @property
    def shapes(self) -> str:
        return ",".join("x".join(map(str, argument.shape)) for argument in self.arguments)
