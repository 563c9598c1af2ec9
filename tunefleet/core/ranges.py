"""Ranges of sizes, which one result serves."""

import random
from typing import Self

from pydantic import BaseModel, Field, model_validator

FEW_ROWS = 8
"""With fewer, a matmul waits for its weights, and wants other tiles than it does with many."""


class SizeRange(BaseModel, frozen=True, extra="forbid"):
    """It includes both ends."""

    min: int = Field(ge=0, lt=2**31)
    max: int = Field(ge=0, lt=2**31)

    @model_validator(mode="after")
    def _rises(self) -> Self:
        if self.min > self.max:
            raise ValueError(f"the range {self} is empty; give the smaller size first")
        return self

    def __str__(self) -> str:
        return f"{self.min}..{self.max}"

    @property
    def usual(self) -> int:
        """The size to tune for: near the middle, and a multiple of a vector if there is room."""
        middle = max((self.min + self.max + 1) // 2, 1)
        step = min(1 << max((self.max - self.min) // 8, 1).bit_length() - 1, 64)
        return min(-(-middle // step) * step, self.max)

    @property
    def least(self) -> int:
        """The least size that leaves something to compute."""
        return min(max(self.min, 1), self.max)

    def odd_size(self, rng: random.Random, share: int) -> int:
        """One that no tile divides, from the first such share of the way to the usual size."""
        return min(
            rng.randint(self.least, self.least + (self.usual - self.least) // share) | 1, self.max
        )
