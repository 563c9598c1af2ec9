"""Decides which of a job's tasks gets the next trials, and how many."""

import math
from collections.abc import Sequence
from typing import NamedTuple

LARGEST_BATCH = 16
MOST_BATCHES = 8
"""From one child. Reading the rows and training take as long for many batches as for one."""

TRIALS_PER_CHILD = MOST_BATCHES * LARGEST_BATCH

_FIRST_BATCH = 4
"""Small, so that the first result and the anchor come soon."""
_SMALLEST_LATER_BATCH = 8


class Claimant(NamedTuple):
    """A task that could be searched now."""

    trials: int
    weight: float = 1
    flop_count: int = 0
    """It matters only before the first trial."""
    operator: int = 0
    """Equal for rival implementations."""
    has_a_tried_rival: bool = False
    gain: float = 0
    """What its next batch promises. It matters only once all have had trials."""


class Allotment(NamedTuple):
    position: int
    trials: int
    batch_size: int


def allot(
    claimants: Sequence[Claimant],
    remaining: int,
    most_batches: int,
    largest: int = LARGEST_BATCH,
    children: int = 1,
) -> Allotment:
    """Out of so many `remaining` trials. Every task gets a small batch before any gets more."""
    if untried := [n for n, each in enumerate(claimants) if not each.trials]:
        count = min(_FIRST_BATCH, math.ceil(remaining / len(untried)))
        return Allotment(_next_to_try(claimants, untried), count, count)
    position = max(range(len(claimants)), key=lambda n: claimants[n].gain)
    trials = claimants[position].trials
    size = min(max(_SMALLEST_LATER_BATCH, trials // 4), largest)
    # No search more than doubles a task's trials, or takes others' share of a small budget.
    affordable = min(trials, remaining // len(claimants)) // size
    batches = max(1, min(most_batches, affordable, children * TRIALS_PER_CHILD // size))
    return Allotment(position, min(size * batches, remaining), size)


def largest_batch(trials: int, budget: int | None, devices: int) -> int:
    """For a job that has so many trials. Small batches reach many idle devices sooner, and if
    they grow meanwhile, the devices do not all come back at once."""
    to_go_round = LARGEST_BATCH if budget is None else math.ceil(budget / devices)
    return min(_FIRST_BATCH + 2 * trials // devices, to_go_round, LARGEST_BATCH)


def _next_to_try(claimants: Sequence[Claimant], untried: Sequence[int]) -> int:
    """Every operator's leanest implementation comes before any of its rivals; heavy ones first."""

    def urgency(position: int) -> tuple[bool, bool, float]:
        each = claimants[position]
        return each.weight > 0, not each.has_a_tried_rival, each.weight * each.flop_count

    by_work = sorted(untried, key=lambda n: claimants[n].flop_count, reverse=True)
    return max({claimants[n].operator: n for n in by_work}.values(), key=urgency)
