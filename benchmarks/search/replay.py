"""Runs strategies on recorded pools, where a trial is a look-up."""

import itertools
import math
import random
import statistics
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from benchmarks.report import table
from benchmarks.search.pools import Pool
from tunefleet.search.allocation import Claimant, allot
from tunefleet.search.features import Floats
from tunefleet.search.messages import Observation
from tunefleet.search.prior import Prior
from tunefleet.search.strategy import Knowledge, Learner, Located, Strategy, StrategyMaker
from tunefleet.search.training import rank_correlation, train

ROUNDS = 250
_CLOSE_ENOUGH = 1.03
_SEEDS = 5
_LEADERS = 3
_EARLY = 1, 4, 12


class Shuffled:
    predicts_seconds = False

    def __init__(self, _: Knowledge, rng: random.Random) -> None:
        self._rng = rng

    def scores(self, candidates: Sequence[Located]) -> Floats:
        return np.array([self._rng.random() for _ in candidates])

    def order(self, _: Sequence[Located], scores: Floats, __: Collection[int]) -> Iterator[int]:
        return map(int, np.argsort(scores))


class Unlearning(Shuffled):
    """Goes down the prior's ranking, whatever it finds."""

    def __init__(self, known: Knowledge, rng: random.Random) -> None:
        self._prior, self._rng = known.prior, rng

    def scores(self, candidates: Sequence[Located]) -> Floats:
        ties = 1e-9 * super().scores(candidates)
        return self._prior.log_cycles([each.features for each in candidates]) + ties


STRATEGIES: dict[str, tuple[StrategyMaker, bool]] = {
    "Random order": (Shuffled, False),
    "The estimate alone": (Unlearning, False),
    "Learning from scratch": (Learner, False),
    "The prior alone": (Unlearning, True),
    "Learning from the prior": (Learner, True),
}
"""With whether each starts from the prior."""


def replay(pool: Pool, maker: StrategyMaker, prior: Prior, seed: int) -> list[float]:
    """After each trial, the best time so far over the pool's best. Batches are a job's."""
    rng, known = random.Random(f"{pool.name} {seed}"), Knowledge(prior=prior)
    left = rng.sample(pool.observations, len(pool.observations))
    while left:
        count = allot([Claimant(len(known.observations))], len(left), 1).trials
        chosen = _next_batch(maker(known, rng), known, left, count)
        known = replace(known, observations=[*known.observations, *(left[n] for n in chosen)])
        left = [each for n, each in enumerate(left) if n not in chosen]
    best = [*itertools.accumulate((o.latency_s or math.inf for o in known.observations), min)]
    return [seconds / best[-1] for seconds in best]


def _next_batch(
    strategy: Strategy, known: Knowledge, left: Sequence[Observation], count: int
) -> list[int]:
    leaders = sorted(known.observations, key=lambda o: o.latency_s or math.inf)[:_LEADERS]
    points, chosen = [each.point for each in left], dict[int, None]()
    nearby = {
        n
        for n, point in enumerate(points)
        if any(len(point.decisions.items() - o.point.decisions.items()) == 1 for o in leaders)
    }
    order = strategy.order(points, strategy.scores(points), nearby)
    while len(chosen) < count:
        chosen[next(order)] = None
    return [*chosen]


def priors_without_each_kind(pools: Sequence[Pool]) -> dict[str, Prior]:
    return {
        kind: Prior((train([p.observations for p in pools if p.kind != kind], Prior(), ROUNDS),))
        for kind in dict.fromkeys(pool.kind for pool in pools)
    }


def ablation(pools: Sequence[Pool], priors: Mapping[str, Prior]) -> str:
    """`priors` has the one to use for each kind."""
    lines = []
    for name, (maker, has_prior) in STRATEGIES.items():
        starts = [(pool, priors[pool.kind] if has_prior else Prior()) for pool in pools]
        runs = [
            replay(pool, maker, prior, seed) for pool, prior in starts for seed in range(_SEEDS)
        ]
        needed = [1 + sum(behind > _CLOSE_ENOUGH for behind in run) for run in runs]
        early = (statistics.geometric_mean(run[:n][-1] for run in runs) for n in _EARLY)
        score = statistics.fmean(rank_correlation(p, pool.observations) for pool, p in starts)
        cells = [f"{statistics.fmean(needed):.1f}", f"{statistics.median(needed):.0f}"]
        cells += [*(f"{behind:.3f}" for behind in early), f"{score:.2f}" * (maker is Unlearning)]
        lines.append([name, *cells])
    headers = ["Strategy", "Trials needed, mean", "Median", *(f"After {n}" for n in _EARLY)]
    return table([*headers, "Rank correlation"], lines)
