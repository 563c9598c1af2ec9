"""Predicts a candidate's time from its decisions, without scheduling or lowering it.

A space gives a rough estimate of each candidate, and the prior corrects it. A Gaussian process
learns how far off that still is for the task at hand, which takes far fewer trials than learning
the time itself.
"""

from collections.abc import Sequence

import numpy as np

from tunefleet.search.features import Features, Floats
from tunefleet.search.messages import Observation
from tunefleet.search.prior import Prior

_FEWEST_OBSERVATIONS = 4
_MOST_OWN, _MOST_RELATED = 256, 48
"""Of a task's trials. The work grows with the cube of their number."""
_RELATED_LIKENESS = 0.5
_SLOWEST_THAT_MATTERS = 30.0
_SECONDS_PER_CYCLE = 1 / 3e9
_LEAST_SPREAD = 0.3
"""So that a feature that has hardly varied yet does not set all candidates far apart."""
_NOISE = 0.05
"""The variance of a leader's timing, over that of the prior's error."""


class Lesson:
    """One task's errors of the prior, about their own mean, so that tasks can be mixed."""

    def __init__(self, observations: Sequence[Observation], prior: Prior) -> None:
        self.features = [observation.point.features for observation in observations]
        fastest_s = min(o.latency_s for o in observations if o.latency_s)
        # How slow a hopeless candidate is does not matter, and a failure counts as hopeless.
        ceiling = _SLOWEST_THAT_MATTERS * fastest_s
        seconds = np.array([min(o.latency_s or ceiling, ceiling) for o in observations])
        errors = np.log(seconds) - prior.log_cycles(self.features)
        self.weights = fastest_s / seconds
        self.offset = float(np.average(errors, weights=self.weights))
        self.errors = errors - self.offset


class CostModel:
    """`related` holds other tasks' observations, one list a task. They count for less."""

    def __init__(
        self,
        observations: Sequence[Observation],
        prior: Prior,
        related: Sequence[Sequence[Observation]] = (),
    ) -> None:
        self._prior, self._offset = prior, float(np.log(_SECONDS_PER_CYCLE))
        groups = [_telling(observations, _MOST_OWN), *(_telling(g, _MOST_RELATED) for g in related)]
        lessons = {n: Lesson(g, prior) for n, g in enumerate(groups) if any(o.latency_s for o in g)}
        self.trained = sum(len(x.features) for x in lessons.values()) >= _FEWEST_OBSERVATIONS
        if self.trained:
            self._train(lessons)

    def predict(self, candidates: Sequence[Features]) -> Floats:
        """The logarithm of each candidate's time in seconds."""
        predicted = self._prior.log_cycles(candidates) + self._offset
        if self.trained and candidates:
            predicted += self._likeness(self._places(candidates) * self._scales) @ self._pulls
        return predicted

    def _train(self, lessons: dict[int, Lesson]) -> None:
        features = [row for lesson in lessons.values() for row in lesson.features]
        self._offset = next(iter(lessons.values())).offset
        self._columns = sorted({name for row in features for name in row})
        places = self._places(features)
        self._scales = 1 / (places.std(axis=0) + _LEAST_SPREAD)
        self._known = places * self._scales
        tasks = np.repeat([*lessons], [len(lesson.features) for lesson in lessons.values()])
        errors, weights = (
            np.concatenate([getattr(lesson, name) for lesson in lessons.values()])
            for name in ("errors", "weights")
        )
        shared = np.where(tasks[:, None] == tasks, 1, _RELATED_LIKENESS)
        covariance = self._likeness(self._known) * shared + np.diag(_NOISE / weights**2)
        self._pulls = np.linalg.solve(covariance, errors) * np.where(tasks, _RELATED_LIKENESS, 1)

    def _places(self, rows: Sequence[Features]) -> Floats:
        """On a scale that is logarithmic but for small values."""
        values = np.array([[row.get(name, 0) for name in self._columns] for row in rows], float)
        return np.asarray(np.arcsinh(4 * values))

    def _likeness(self, places: Floats) -> Floats:
        squares = (places**2).sum(1)[:, None] + (self._known**2).sum(1) - 2 * places @ self._known.T
        return np.asarray(np.exp(-np.sqrt(np.maximum(squares, 0) / len(self._columns))))


def _telling(observations: Sequence[Observation], most: int) -> list[Observation]:
    """The fastest, and as many that are spread evenly over the others."""
    ranked = sorted(observations, key=lambda o: o.latency_s or np.inf)
    others = ranked[most // 2 :]
    return ranked[: most // 2] + others[:: max(1, -(-len(others) // (most // 2)))]
