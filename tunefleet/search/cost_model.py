"""Predicts a candidate's time from its decisions, without scheduling or lowering it.

A space gives a rough estimate of each candidate. XGBoost learns how far off that estimate is,
which needs far fewer trials than learning the time itself.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tunefleet.search.messages import Observation

ESTIMATE = "log_cycles"
"""The feature that holds the space's own estimate."""

Floats = np.ndarray[Any, np.dtype[np.float64]]
Features = Mapping[str, float]

_MIN_OBSERVATIONS = 4
_RELATED_WEIGHT = 0.3
_ROUNDS = 40
_SLOWEST_THAT_MATTERS = 30.0
_SECONDS_PER_CYCLE = 1 / 3e9
_PARAMETERS = {
    # A timing that another process disturbed is far off, and squared errors would chase it.
    "objective": "reg:absoluteerror",
    "max_depth": 4,
    "eta": 0.15,
    "min_child_weight": 0.5,
    "subsample": 0.8,
    "colsample_bynode": 0.5,
    "max_bin": 64,
    "nthread": 1,
    "verbosity": 0,
}


class CostModel:
    """`related` holds other tasks' observations, one list a task. They count for less."""

    def __init__(
        self,
        observations: Sequence[Observation],
        seed: int,
        related: Sequence[Sequence[Observation]] = (),
    ) -> None:
        self._booster: Any = None
        self._columns: list[str] = []
        self._offset = float(np.log(_SECONDS_PER_CYCLE))
        groups = [(observations, 1.0), *((group, _RELATED_WEIGHT) for group in related)]
        lessons = [_Lesson(g, weight) for g, weight in groups if any(o.latency_s for o in g)]
        if sum(len(lesson.features) for lesson in lessons) >= _MIN_OBSERVATIONS:
            self._offset = lessons[0].offset
            self._train(lessons, seed)

    @property
    def trained(self) -> bool:
        return self._booster is not None

    def predict(self, candidates: Sequence[Features]) -> Floats:
        """The logarithm of each candidate's time in seconds."""
        predicted = _estimates(candidates) + self._offset
        if self.trained and candidates:
            predicted += self._booster.inplace_predict(self._matrix(candidates))
        return predicted

    def _train(self, lessons: Sequence["_Lesson"], seed: int) -> None:
        # Imported here so that a task's first batch does not wait for it.
        import xgboost

        features = [row for lesson in lessons for row in lesson.features]
        self._columns = sorted({name for row in features for name in row})
        data = xgboost.DMatrix(
            self._matrix(features),
            label=np.concatenate([lesson.errors for lesson in lessons]),
            weight=np.concatenate([lesson.weights for lesson in lessons]),
            nthread=1,
        )
        parameters = _PARAMETERS | {"seed": seed % 2**31, "base_score": 0.0}
        self._booster = xgboost.train(parameters, data, _ROUNDS)

    def _matrix(self, rows: Sequence[Features]) -> Floats:
        return np.array([[row.get(name, np.nan) for name in self._columns] for row in rows], float)


class _Lesson:
    """One task's errors of the estimate, about their own mean, so that tasks can be mixed."""

    def __init__(self, observations: Sequence[Observation], weight: float) -> None:
        self.features = [observation.point.features for observation in observations]
        fastest_s = min(o.latency_s for o in observations if o.latency_s)
        # How slow a hopeless candidate is does not matter, and a failure counts as hopeless.
        ceiling = _SLOWEST_THAT_MATTERS * fastest_s
        seconds = np.array([min(o.latency_s or ceiling, ceiling) for o in observations])
        errors = np.log(seconds) - _estimates(self.features)
        self.weights = weight * np.sqrt(fastest_s / seconds)
        self.offset = float(np.average(errors, weights=self.weights))
        self.errors = errors - self.offset


def _estimates(rows: Sequence[Features]) -> Floats:
    return np.array([row[ESTIMATE] for row in rows], float)
