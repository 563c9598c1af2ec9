"""What a new task can learn from the tuned tasks that resemble it."""

import math

from sqlalchemy import func, select
from sqlalchemy.orm import Session, contains_eager, undefer

from tunefleet.kernel import Signature
from tunefleet_db.models import Finalist, Task, Trial, Workload

_NEIGHBOURS = 3
_LESSONS_EACH = 128
_CANDIDATES = 200


def nearest_tasks(session: Session, task: Task) -> list[Task]:
    """Tasks of the same class and family that have results, nearest in shape first."""
    query = (
        select(Task)
        .join(Workload)
        .options(contains_eager(Task.workload))
        .where(Workload.family == task.workload.family, Task.class_name == task.class_name)
        .where(
            Task.id != task.id,
            select(Trial.id).where(Trial.task_id == Task.id, Trial.is_anchor).exists(),
        )
    )
    family = session.scalars(query.order_by(Task.id.desc()).limit(_CANDIDATES))
    ours = task.workload.signature
    return sorted(family, key=lambda other: _distance(ours, other.workload.signature))[:_NEIGHBOURS]


def lessons(session: Session, task: Task) -> list[Trial]:
    """Its latest race's finalists in their order, then its other searched trials, fastest first."""
    searched = (
        select(Trial)
        .where(Trial.task_id == task.id, Trial.space.is_not(None), Trial.anchor_ratio.is_not(None))
        .options(undefer(Trial.decisions), undefer(Trial.features))
    )
    raced = select(func.max(Finalist.link_id)).join(Trial).where(Trial.task_id == task.id)
    finalists = searched.join(Finalist).where(
        Finalist.link_id == session.scalar(raced), Finalist.latency_s.is_not(None)
    )
    found = [
        *session.scalars(finalists.order_by(Finalist.latency_s)),
        *session.scalars(searched.order_by(Trial.anchor_ratio).limit(_LESSONS_EACH // 2)),
        # The earliest trials are the most varied, and show what is slow.
        *session.scalars(searched.order_by(Trial.id).limit(_LESSONS_EACH // 2)),
    ]
    return list(dict.fromkeys(found))


def _distance(ours: Signature, theirs: Signature) -> float:
    pairs = zip(ours.arguments, theirs.arguments, strict=True)
    sizes = (pair for a, b in pairs for pair in zip(a.shape, b.shape, strict=True))
    return sum(abs(math.log(a / b)) for a, b in sizes)
