"""Times a candidate in alternation with the anchor, so that no disturbance makes it look fast."""

import math
import statistics
import time
from dataclasses import dataclass, field
from typing import Protocol

from tunefleet.core.measurements import paired_ratio

SAMPLE_S = 0.001
TRIAL_BUDGET_S = 0.25
_ROUNDS_AND_MARGINS = ((1, 1.5), (2, 1.1), (3, 1.04), (5, 0.0))
"""After so many rounds, a candidate goes on only while within this factor of the leader."""
_FEWEST_TO_CONFIRM, _MOST_TO_CONFIRM = 2, 5
_DRIFT_AT_MOST = 3.0
"""Of the anchor from its fastest time. A machine drifts by 2."""
_JITTER_AT_MOST = 1.5
"""Of the anchor within one trial."""


class Timed(Protocol):
    def sample(self, at_least_s: float) -> float: ...


class Anchor:
    def __init__(self, kernel: Timed, stored_s: float | None) -> None:
        self._kernel = kernel
        self.fastest_s = self.usual_s = stored_s or math.inf
        """The second is its latest undisturbed time."""

    def sample(self) -> float:
        seconds = self._kernel.sample(SAMPLE_S)
        self.fastest_s = min(self.fastest_s, seconds)
        if seconds <= _DRIFT_AT_MOST * self.fastest_s:
            self.usual_s = seconds
        return seconds


@dataclass
class Samples:
    own_s: list[float] = field(default_factory=list)
    anchor_s: list[float] = field(default_factory=list)

    def take(self, kernel: Timed, anchor: Anchor | None) -> None:
        self.own_s.append(kernel.sample(SAMPLE_S))
        if anchor:
            self.anchor_s.append(anchor.sample())

    def undisturbed(self, anchor: Anchor | None) -> "Samples":
        """Without the pairs whose anchor was slow. If all were, its usual time stands in."""
        if anchor is None:
            return self
        limit_s = min(_JITTER_AT_MOST * min(self.anchor_s), _DRIFT_AT_MOST * anchor.fastest_s)
        kept = [n for n, seconds in enumerate(self.anchor_s) if seconds <= limit_s]
        if not kept:
            return Samples([min(self.own_s)], [anchor.usual_s])
        return Samples([self.own_s[n] for n in kept], [self.anchor_s[n] for n in kept])

    @property
    def figure(self) -> float:
        """Its ratio to the anchor or, where there is none, its time."""
        return paired_ratio(self.own_s, self.anchor_s) or statistics.median(self.own_s)


def time_candidate(kernel: Timed, anchor: Anchor | None, leader: float) -> Samples:
    """`leader` is the figure to beat. One that beats it is judged on fresh samples alone,
    since those that made it look best are likely to be lucky."""
    found = _while_promising(kernel, anchor, leader)
    if anchor is None or found.figure >= leader:
        return found
    fresh, deadline = Samples(), time.monotonic() + TRIAL_BUDGET_S
    while len(fresh.own_s) < (
        _MOST_TO_CONFIRM if time.monotonic() < deadline else _FEWEST_TO_CONFIRM
    ):
        fresh.take(kernel, anchor)
    return fresh.undisturbed(anchor)


def _while_promising(kernel: Timed, anchor: Anchor | None, leader: float) -> Samples:
    samples, deadline = Samples(), time.monotonic() + TRIAL_BUDGET_S
    for rounds, margin in _ROUNDS_AND_MARGINS:
        while len(samples.own_s) < rounds:
            samples.take(kernel, anchor)
            if time.monotonic() > deadline:
                return samples.undisturbed(anchor)
        if samples.undisturbed(anchor).figure / leader > margin:
            break
    return samples.undisturbed(anchor)
