"""What `tunefleet compare` asks of the process that races two exports, and what that finds."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel


class Side(BaseModel):
    label: str
    """As the user named it."""
    folder: Path


class CompareOrder(BaseModel):
    first: Side
    second: Side
    fail_slower: float | None
    inputs: Path | None
    plugins: list[Path]


class Raced(BaseModel):
    name: str
    kind: Literal["kernel", "model"]
    first_s: float
    second_s: float
    ratio: float
    """The second's time over the first's: the median of the rounds' ratios."""
    spread: float
    """The interquartile range of those, over their median."""
    rounds: int
    difference: float | None
    """Between their results, as a relative error. Null if no tolerance could cover it."""
    disturbed: bool
    too_slow: bool = False


class Comparison(BaseModel):
    first: str
    second: str
    fail_slower: float | None
    results: list[Raced]
    warnings: list[str]
