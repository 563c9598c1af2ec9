"""Decisions, and the one way in which a schedule space asks for them.

A space is a function that calls `Chooser.choose` for each decision, with the options that its
earlier decisions leave. Sampling, mutating and refitting to another shape then differ only in
which decisions the chooser is told to keep.
"""

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Protocol

from tvm import s_tir

from tunefleet.search.features import STAGE_CYCLES

Decisions = dict[str, int]


class Chooser:
    def __init__(self, rng: random.Random, kept: Mapping[str, int] | None = None) -> None:
        self.decisions: Decisions = {}
        self.options: dict[str, Sequence[int]] = {}
        self.prefix = ""
        self.forced: Mapping[str, int] = {}
        """These are not asked at all, in any stage."""
        self._rng = rng
        self._kept = kept or {}

    @classmethod
    def repeating(cls, decisions: Mapping[str, int]) -> "Chooser":
        return cls(random.Random(0), decisions)

    def choose(self, name: str, options: Sequence[int]) -> int:
        """The option nearest to the kept decision, or a random one."""
        if len(options) == 1:
            return options[0]
        if name in self.forced:
            return self.forced[name]
        name = self.prefix + name
        value = self._kept.get(name)
        if value is None:
            value = self._rng.choice(options)
        elif value not in options:
            wanted = value
            value = min(options, key=lambda option: abs(math.log((option + 1) / (wanted + 1))))
        self.decisions[name] = value
        self.options[name] = options
        return value

    def flag(self, name: str, possible: bool = True) -> bool:
        return possible and self.choose(name, (0, 1)) == 1


class Plan(Protocol):
    """One way to schedule a part of a function."""

    def describe(self) -> tuple[float, dict[str, float]]:
        """A rough count of cycles, and the features that the cost model refines it with."""

    def apply(self, schedule: s_tir.Schedule) -> object: ...


class Stage(Protocol):
    """A part of a function that is scheduled on its own."""

    def decide(self, chooser: Chooser) -> Plan: ...


@dataclass
class Candidate:
    """A point of a space, ranked without being scheduled or lowered."""

    decisions: Decisions
    options: dict[str, Sequence[int]]
    cycles: float
    features: dict[str, float]
    plans: list[Plan] = field(default_factory=list)

    @cached_property
    def key(self) -> tuple[tuple[str, int], ...]:
        return decisions_key(self.decisions)


class Space(Protocol):
    name: str

    def candidate(self, chooser: Chooser) -> Candidate: ...

    def schedule(self, candidate: Candidate) -> s_tir.Schedule:
        """Raises if TVM refuses these decisions."""


def decide_stages(stages: Sequence[Stage], chooser: Chooser, sketch: int) -> Candidate:
    candidate = Candidate(chooser.decisions, chooser.options, 0.0, {"sketch": sketch})
    for position, stage in enumerate(stages):
        chooser.prefix = f"{sketch}.{position}."
        plan = stage.decide(chooser)
        cycles, features = plan.describe()
        features[STAGE_CYCLES] = math.log(max(cycles, 1))
        candidate.plans.append(plan)
        candidate.cycles += cycles
        if position:
            features = {f"{name}.{position}": value for name, value in features.items()}
        candidate.features |= features
    return candidate


def decisions_key(decisions: Mapping[str, int]) -> tuple[tuple[str, int], ...]:
    return tuple(sorted(decisions.items()))


@cache
def divisors(number: int, limit: int | None = None) -> tuple[int, ...]:
    small = [d for d in range(1, math.isqrt(number) + 1) if number % d == 0]
    every = sorted({*small, *(number // d for d in small)})
    return tuple(d for d in every if limit is None or d <= limit)


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def imbalance(jobs: int, cores: int) -> float:
    """How much longer the busiest core works than it would with an even share."""
    return ceil_div(jobs, cores) * cores / jobs
