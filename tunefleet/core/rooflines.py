"""The least time that a CPU's arithmetic and its memory allow a kernel."""

from collections.abc import Collection
from typing import Literal, NamedTuple

from pydantic import BaseModel

from tunefleet.core.hardware import BFLOAT16_DOT

Bound = Literal["arithmetic", "memory"]

LARGEST_READ = 128 << 20
"""No cache is taken to hold so many bytes."""


class Work(BaseModel, frozen=True):
    """What no schedule of a function can do without."""

    products: dict[str, int]
    """Multiply-adds, by the type of their first operand."""
    all_bytes: int
    constant_bytes: int


class Limit(NamedTuple):
    seconds: float
    bound: Bound

    def share_in(self, seconds: float) -> float:
        """The machine may have been slower when the limit was measured."""
        return min(1, self.seconds / seconds)


class Roofline(BaseModel, frozen=True):
    peak_flops: float
    """In float32."""
    read_rates: dict[int, float]
    """Bytes a second, by the size of the buffer."""

    def limit(self, work: Work, features: Collection[str], weight_bytes: int = 0) -> Limit:
        """The constants are read as part of so many bytes, which decide their cache."""
        products = sum(n / _products_at_once(dtype, features) for dtype, n in work.products.items())
        memory_s = max(
            work.all_bytes / self.bytes_per_s(work.all_bytes),
            work.constant_bytes / self.bytes_per_s(weight_bytes),
        )
        return max(Limit(2 * products / self.peak_flops, "arithmetic"), Limit(memory_s, "memory"))

    def bytes_per_s(self, size: int) -> float:
        """That of the next smaller buffer, so that no kernel can beat it."""
        smallest = min(self.read_rates)
        return self.read_rates[max(n for n in self.read_rates if n <= max(size, smallest))]


def _products_at_once(dtype: str, features: Collection[str]) -> float:
    """In the time of one in float32."""
    if dtype in ("uint8", "int8"):
        return 4
    if dtype == "int16" or (dtype == "bfloat16" and BFLOAT16_DOT in features):
        return 2
    return 0.5 if dtype.endswith("64") else 1
