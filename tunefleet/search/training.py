"""Trains a prior's trees on many tasks' trials, and judges them on tasks that they never saw."""

import json
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np
import xgboost

from tunefleet.search.cost_model import Lesson
from tunefleet.search.features import SCHEMAS, STAGE_CYCLES, Floats, stages_of
from tunefleet.search.messages import Observation, Retrained
from tunefleet.search.prior import Prior, Trees

Tasks = Sequence[Sequence[Observation]]

_FEWEST_TRIALS, _FEWEST_TASKS = 8, 8
_HELD_OUT_EVERY = 3
_CLEARLY_BETTER = 0.02
_ROUNDS_FOR_A_FLEET = 80
_LARGEST_PULL = 0.3
"""Of one trial, in the logarithm of its time. A disturbed timing would otherwise be chased."""
_PARAMETERS = {
    "max_depth": 7,
    "eta": 0.08,
    "min_child_weight": 3,
    "lambda": 5,
    "subsample": 0.8,
    "colsample_bynode": 0.3,
    "base_score": 0.0,
    "nthread": 1,
    "verbosity": 0,
}


def train(tasks: Tasks, base: Prior, rounds: int) -> Trees:
    """Each task has an offset of its own, since only the order within a task is of any use."""
    lessons = [Lesson(task, base) for task in tasks]
    schema = SCHEMAS[tasks[0][0].point.space]
    # A candidate of several stages teaches about its longest.
    rows = np.array([max(stages_of(x, schema)) for each in lessons for x in each.features])
    errors, weights = (
        np.concatenate([getattr(x, n) for x in lessons]) for n in ("errors", "weights")
    )
    owners = np.repeat(range(len(lessons)), [len(lesson.features) for lesson in lessons])

    def slopes(predicted: Floats, _: object) -> tuple[Floats, Floats]:
        gaps = predicted - errors
        gaps -= (np.bincount(owners, weights * gaps) / np.bincount(owners, weights))[owners]
        return weights * np.clip(gaps, -_LARGEST_PULL, _LARGEST_PULL), weights

    booster = xgboost.train(_PARAMETERS, xgboost.DMatrix(rows, nthread=1), rounds, obj=slopes)
    model = json.loads(booster.save_raw("json"))
    return _as_arrays(schema, model["learner"]["gradient_booster"]["model"]["trees"])


def retrain(tasks: Tasks) -> Retrained | None:
    """A fleet's own trees, on top of the shipped prior. None if there is too little to judge by."""
    usable = [[*filter(_teaches, task)] for task in tasks]
    if len(usable := [task for task in usable if len(task) >= _FEWEST_TRIALS]) < _FEWEST_TASKS:
        return None
    held_out, shipped = usable[::_HELD_OUT_EVERY], Prior.shipped(space := usable[0][0].point.space)
    del usable[::_HELD_OUT_EVERY]
    trees = train(usable, shipped, _ROUNDS_FOR_A_FLEET).to_bytes()
    own, prior, estimate = (
        fmean(rank_correlation(each, task) for task in held_out)
        for each in (Prior.shipped(space, trees), shipped, Prior())
    )
    return Retrained(trees if own > prior + _CLEARLY_BETTER else None, own, prior, estimate)


def _teaches(observation: Observation) -> bool:
    point = observation.point
    return bool(observation.latency_s) and point.space in SCHEMAS and STAGE_CYCLES in point.features


def rank_correlation(prior: Prior, task: Sequence[Observation]) -> float:
    """Spearman's, or 0 if either side has one value throughout."""
    sides = prior.log_cycles([o.point.features for o in task]), [o.latency_s for o in task]
    ranks = [_ranks(np.array(side)) for side in sides]
    return float(np.corrcoef(ranks)[0, 1]) if all(map(np.ptp, ranks)) else 0


def _ranks(values: Floats) -> Any:
    """Ties share one."""
    ordered = np.sort(values)
    return np.searchsorted(ordered, values, "left") + np.searchsorted(ordered, values, "right")


def _as_arrays(schema: tuple[str, ...], trees: Sequence[dict[str, Any]]) -> Trees:
    def joined(name: str) -> Any:
        return np.concatenate([tree[name] for tree in trees])

    sizes = [len(tree["left_children"]) for tree in trees]
    roots = np.cumsum([0, *sizes[:-1]])
    own = np.stack([joined("left_children"), joined("right_children")], axis=1)
    is_leaf, numbers = own[:, 0] < 0, joined("split_conditions").astype("float32")
    itself, first = np.arange(len(own))[:, None], np.repeat(roots, sizes)[:, None]
    return Trees(
        schema=schema,
        roots=roots.astype("int32"),
        features=joined("split_indices").astype("int32"),
        thresholds=np.where(is_leaf, 0, numbers),
        children=np.where(is_leaf[:, None], itself, first + own).astype("int32"),
        values=np.where(is_leaf, numbers, 0),
    )
