"""Which candidates to try next. A strategy sees only plain values, so it can be replayed."""

import itertools
import math
import random
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from tunefleet.search.cost_model import CostModel
from tunefleet.search.features import Features, Floats
from tunefleet.search.messages import Observation, Point
from tunefleet.search.prior import Prior

_SHORTLIST = 256


class Located(Protocol):
    """A candidate, or a point that stands for one."""

    @property
    def decisions(self) -> Mapping[str, int]: ...

    @property
    def features(self) -> Features: ...


@dataclass(frozen=True)
class Knowledge:
    """Of one task, in one space."""

    observations: Sequence[Observation] = ()
    pending: Sequence[Point] = ()
    related: Sequence[Sequence[Observation]] = ()
    prior: Prior = Prior()  # noqa: RUF009


class Strategy(Protocol):
    """It is made anew for each batch, from all that is known."""

    @property
    def predicts_seconds(self) -> bool: ...

    def scores(self, candidates: Sequence[Located]) -> Floats:
        """Lower is better. The search breeds its candidates toward low scores."""

    def order(
        self, candidates: Sequence[Located], scores: Floats, nearby: Collection[int], /
    ) -> Iterator[int]:
        """Their positions, in the order to try them. The `nearby` are one step from a leader."""


StrategyMaker = Callable[[Knowledge, random.Random], Strategy]


class Learner:
    """Scores by the logarithm of the cost model's time. It takes turns among ways of choosing."""

    def __init__(self, known: Knowledge, rng: random.Random) -> None:
        self._pending, self._rng = known.pending, rng
        self._model = CostModel(known.observations, known.prior, known.related)
        self.predicts_seconds = self._model.trained
        # The less the scores can be trusted, the more variety is worth.
        self._penalty = 0.1 if self._model.trained or known.prior.corrections else 0.4

    def scores(self, candidates: Sequence[Located]) -> Floats:
        return self._model.predict([candidate.features for candidate in candidates])

    def order(
        self, candidates: Sequence[Located], scores: Floats, nearby: Collection[int]
    ) -> Iterator[int]:
        ranked: list[int] = np.argsort(scores, kind="stable").tolist()
        shortlist = ranked[:_SHORTLIST]
        picks = self._varied([candidates[n].decisions for n in shortlist], scores[shortlist])
        varied, steps = (shortlist[n] for n in picks), (n for n in ranked if n in nearby)
        promising = ranked[: max(_SHORTLIST, len(ranked) // 4)]
        lucky = iter(self._rng.sample(promising, len(promising)))
        turns = (varied, steps, varied, steps, varied, steps, varied, lucky)
        drawn = (next(source, None) for _ in range(_SHORTLIST) for source in turns)
        return (n for n in itertools.chain(drawn, ranked) if n is not None)

    def _varied(self, shortlist: Sequence[Mapping[str, int]], scores: Floats) -> Iterator[int]:
        """The best first, but each pick counts against those like it: they would teach little."""
        names = list({name for decisions in shortlist for name in decisions})
        table = np.array([_in_order(decisions, names) for decisions in shortlist])
        likeness = np.zeros(len(shortlist))
        picked: Sequence[Mapping[str, int]] = [point.decisions for point in self._pending]
        for _ in shortlist:
            for decisions in picked:
                shared = (table == _in_order(decisions, names)).sum(axis=1)
                likeness = np.maximum(likeness, shared / max(1, len(decisions)))
            best = int(np.argmin(scores + self._penalty * likeness))
            scores[best] = math.inf
            picked = [shortlist[best]]
            yield best


def _in_order(decisions: Mapping[str, int], names: list[str]) -> list[float]:
    """One that was not made equals no other."""
    return [decisions.get(name, math.nan) for name in names]
