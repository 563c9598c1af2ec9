"""Times a model and onnxruntime in turns, on the same cores."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tunefleet.core.measurements import paired_ratio
from tunefleet_workers.measure.runner import contention

Turn = Callable[[], float]

_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 21
_RUNS_A_TURN = 5
_TURN_S = 0.15
_LONG_RUN_S = 1.0
"""Past this, waking the threads and filling the caches are too small a part to show."""
_GPU_RUNS = 51
_ATTEMPTS = 3
_ERRATIC_ABOVE = 3.0


class Timings(NamedTuple):
    ours_s: float
    theirs_s: float | None = None
    is_disturbed: bool = False


def time_both(ours: Turn, theirs: Turn, budget_s: float) -> Timings:
    """Again if other work had the cores. If it always had, the quickest attempt stands."""
    attempts: list[Timings] = []
    while len(attempts) < _ATTEMPTS and all(each.is_disturbed for each in attempts):
        attempts.append(_race(ours, theirs, budget_s))
    return min(attempts, key=lambda each: (each.is_disturbed, each.ours_s + (each.theirs_s or 0)))


def time_alone(run: Turn, budget_s: float) -> Timings:
    """On a GPU or a board, where a time from this CPU would be no comparison."""
    times: list[float] = []
    while len(times) < (_GPU_RUNS if sum(times) < budget_s else _FEWEST_ROUNDS):
        times.append(run())
    return Timings(statistics.median(times))


def turn(run: Callable[[], object]) -> float:
    """The first run wakes the threads and fills the caches."""
    times: list[float] = []
    while len(times) <= _RUNS_A_TURN and (len(times) < 2 or sum(times) < _TURN_S):
        started = time.perf_counter()
        run()
        times.append(time.perf_counter() - started)
        if times[0] > _LONG_RUN_S:
            return times[0]
    return statistics.median(times[1:])


def is_erratic(times_s: Sequence[float]) -> bool:
    return statistics.median(times_s) > _ERRATIC_ABOVE * min(times_s)


def _race(ours: Turn, theirs: Turn, budget_s: float) -> Timings:
    """Our time is theirs times the median ratio of a round, so that drift cancels."""
    rounds: list[tuple[float, float]] = []
    deadline, others = time.monotonic() + budget_s, contention.Contention()
    while len(rounds) < (_MOST_ROUNDS if time.monotonic() < deadline else _FEWEST_ROUNDS):
        rounds.append((ours(), theirs()))
    own_s, other_s = zip(*rounds, strict=True)
    theirs_s = statistics.median(other_s)
    is_disturbed = any(map(is_erratic, (own_s, other_s))) or others.share() > contention.BUSY_ABOVE
    return Timings((paired_ratio(own_s, other_s) or 0) * theirs_s, theirs_s, is_disturbed)
