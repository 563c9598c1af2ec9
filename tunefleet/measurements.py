"""What a device found out about a trial."""

import statistics
from dataclasses import dataclass, field

from tunefleet.kernel import Outcome, paired_ratio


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
