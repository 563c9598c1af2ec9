"""Tells the search all that the rows know of a task, in plain values."""

import math
from collections.abc import Sequence

from sqlalchemy.orm import Session

from tunefleet.core.conditions import Tolerance
from tunefleet.core.ranking import anchors_time
from tunefleet.core.signatures import Signature
from tunefleet.search.messages import Observation, Point, SearchRequest
from tunefleet_db.queries import neighbours, priors, trials
from tunefleet_db.queries.trials import Lesson
from tunefleet_db.tables import Job, Link, Task

_NEIGHBOURS = 3
_ENOUGH_OF_ITS_OWN = 128
"""Past this many trials, related tasks teach a task too little to be worth reading."""


def search_request(session: Session, link: Link, count: int) -> SearchRequest:
    return task_request(session, link.task, link.job, count)


def task_request(session: Session, task: Task, job: Job, count: int) -> SearchRequest:
    """Everything that the search knows about a task, from rows alone."""
    history = trials.history(session, task.id, job.id)
    finished = [trial for trial in history if trial.outcome is not None]
    nearest = _nearest_tasks(session, task) if len(finished) < _ENOUGH_OF_ITS_OWN else []
    return SearchRequest(
        module_json=task.workload.module_json,
        hardware=task.device_class.hardware,
        constants=task.conditions.constants,
        count=count,
        seed=job.spec.seed,
        observations=_observe(finished, job.tolerance_for(task)),
        pending=[_point(trial) for trial in history if trial.outcome is None],
        known_traces=trials.known_traces(session, task.id, job.id),
        related=[observations_of(session, task) for task in nearest],
        fleets_trees=priors.trees_of(session, task.class_name),
    )


def observations_of(session: Session, task: Task) -> list[Observation]:
    """What it can teach other tasks."""
    return _observe(neighbours.lessons(session, task), Tolerance(rtol=task.default_rtol or 0))


def _nearest_tasks(session: Session, task: Task) -> list[Task]:
    family, ours = neighbours.relatives(session, task), task.workload.signature
    return sorted(family, key=lambda other: _distance(ours, other.workload.signature))[:_NEIGHBOURS]


def _distance(ours: Signature, theirs: Signature) -> float:
    pairs = zip(ours.arguments, theirs.arguments, strict=True)
    sizes = (pair for a, b in pairs for pair in zip(a.shape, b.shape, strict=True))
    return sum(abs(math.log(a / b)) for a, b in sizes)


def _observe(finished: Sequence[Lesson], tolerance: Tolerance) -> list[Observation]:
    scale = anchors_time((trial.latency_s, trial.anchor_ratio) for trial in finished)

    def latency_of(trial: Lesson) -> float | None:
        is_right = tolerance.accepts(trial.relative_error, trial.absolute_error)
        return trial.anchor_ratio * scale if is_right and trial.anchor_ratio is not None else None

    return [Observation(_point(trial), latency_of(trial)) for trial in finished]


def _point(trial: Lesson) -> Point:
    return Point(trial.space, trial.decisions, trial.features)
