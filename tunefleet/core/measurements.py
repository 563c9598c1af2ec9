"""What a device found out about a trial."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

Outcome = Literal["ok", "build_error", "build_timeout", "run_error", "run_timeout", "wrong_result"]


@dataclass
class Measured:
    trial_id: int
    outcome: Outcome
    error: str | None = None
    relative_error: float | None = None
    absolute_error: float | None = None
    samples_s: list[float] = field(default_factory=list)
    anchor_samples_s: list[float] = field(default_factory=list)

    @property
    def latency_s(self) -> float | None:
        return statistics.median(self.samples_s) if self.samples_s else None

    @property
    def anchor_ratio(self) -> float | None:
        return paired_ratio(self.samples_s, self.anchor_samples_s)


@dataclass(frozen=True)
class Placing:
    measured: Measured
    latency_s: float | None = None
    spread: float | None = None


@dataclass(frozen=True)
class Race:
    placings: list[Placing]
    is_disturbed: bool = False
    """Other work had the device during every attempt."""
    is_spoilt: bool = False
    """So much so that its times mean nothing."""


def paired_ratio(samples_s: Sequence[float], anchor_samples_s: Sequence[float]) -> float | None:
    """A kernel's time over the anchor's, pair by pair, so that drift between the pairs cancels."""
    ratios = [own / anchor for own, anchor in zip(samples_s, anchor_samples_s, strict=False)]
    return statistics.median(ratios) if ratios else None
