"""Breeds a space's candidates for a strategy: many at random, and steps around the leaders."""

import itertools
import math
import random
from collections.abc import Iterable, Iterator

import numpy as np

from tunefleet.search.choices import Candidate, Chooser, Decisions, Space, decisions_key
from tunefleet.search.features import ESTIMATE
from tunefleet.search.messages import Point
from tunefleet.search.strategy import Knowledge, Strategy

_FIRST_GENERATIONS, _LATER_GENERATIONS = (300, 200, 200, 200), (100, 120, 120)
"""Their sizes. The first is drawn at random, which matters less once there are leaders."""
_PARENTS = 32
_LEADERS = 3
_REFITS_PER_NEIGHBOUR = 2


def with_estimate(candidate: Candidate) -> Candidate:
    candidate.features[ESTIMATE] = math.log(max(candidate.cycles, 1))
    return candidate


def point_of(space: Space, candidate: Candidate) -> Point:
    """In plain numbers: unpickling one of a space's enums would import TVM into the scheduler."""
    decisions = {name: int(value) for name, value in candidate.decisions.items()}
    features = {name: round(float(value), 4) for name, value in candidate.features.items()}
    return Point(space.name, decisions, features)


class Evolution:
    def __init__(
        self, space: Space, known: Knowledge, strategy: Strategy, rng: random.Random
    ) -> None:
        self._space, self._known, self._strategy, self._rng = space, known, strategy, rng
        points = [*known.pending, *(o.point for o in known.observations)]
        self._seen = {decisions_key(point.decisions) for point in points}
        self._pool: list[Candidate] = []
        self._scores: list[float] = []

    def picks(self) -> Iterator[tuple[Candidate, float]]:
        """Untried candidates with their scores, in the order to try them."""
        measured = [o for o in self._known.observations if o.latency_s is not None]
        measured.sort(key=lambda observation: observation.latency_s or 0)
        leaders = [self._candidate(o.point.decisions) for o in measured[:_LEADERS]]
        nearby = self._add(step for leader in leaders for step in self._single_steps(leader))
        winners = (o for group in self._known.related for o in group[:_REFITS_PER_NEIGHBOUR])
        refitted = self._add(self._candidate(o.point.decisions) for o in winners if not measured)
        self._evolve([*leaders, *(self._pool[n] for n in refitted)])
        ordered, given = self._strategy.order(self._pool, np.array(self._scores), nearby), set()
        for n in itertools.chain(sorted(refitted, key=self._scores.__getitem__), ordered):
            if n not in given:
                given.add(n)
                yield self._pool[n], self._scores[n]

    def _candidate(self, kept: Decisions | None = None) -> Candidate:
        return with_estimate(self._space.candidate(Chooser(self._rng, kept)))

    def _single_steps(self, parent: Candidate) -> Iterator[Candidate]:
        for name, options in parent.options.items():
            for option in options:
                if option != parent.decisions[name]:
                    yield self._candidate(parent.decisions | {name: option})

    def _mutant(self, parent: Candidate) -> Candidate:
        names = list(parent.decisions)
        changed = self._rng.sample(names, min(len(names), self._rng.choice((1, 1, 2, 3))))
        return self._candidate({n: v for n, v in parent.decisions.items() if n not in changed})

    def _evolve(self, leaders: list[Candidate]) -> None:
        samples, *generations = _LATER_GENERATIONS if leaders else _FIRST_GENERATIONS
        self._add(self._candidate() for _ in range(samples))
        for size in generations:
            best = np.argsort(self._scores, kind="stable")[:_PARENTS]
            if parents := [*leaders, *(self._pool[n] for n in best)]:
                self._add(self._mutant(self._rng.choice(parents)) for _ in range(size))

    def _add(self, candidates: Iterable[Candidate]) -> range:
        """Scores those that are new, and returns their positions in the pool."""
        fresh = {each.key: each for each in candidates if each.key not in self._seen}
        self._seen.update(fresh)
        self._scores += self._strategy.scores([*fresh.values()]).tolist()
        self._pool += fresh.values()
        return range(len(self._pool) - len(fresh), len(self._pool))
