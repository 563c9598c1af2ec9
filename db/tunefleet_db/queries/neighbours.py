"""What a new task can learn from the tuned tasks that resemble it."""

from collections.abc import Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session, contains_eager

from tunefleet_db.columns import unindexed
from tunefleet_db.queries.trials import LESSONS, Lesson, as_lessons
from tunefleet_db.tables import RaceResult, Task, Trial, Workload

_LESSONS_EACH = 128
_CANDIDATES = 200

_RANKED = LESSONS.where(Trial.anchor_ratio.is_not(None))
_RACED = (
    _RANKED.join(RaceResult)
    .where(RaceResult.standing_s.is_not(None))
    .order_by(RaceResult.standing_s)
)
_FASTEST = _RANKED.order_by(Trial.anchor_ratio).limit(_LESSONS_EACH // 2)
_EARLIEST = _RANKED.order_by(unindexed(Trial.id)).limit(_LESSONS_EACH // 2)
"""They are the most varied, and show what is slow."""


def relatives(session: Session, task: Task) -> Sequence[Task]:
    """The latest tasks of the same class and family that have results."""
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
    return session.scalars(query.order_by(Task.id.desc()).limit(_CANDIDATES)).all()


def lessons(session: Session, task: Task) -> list[Lesson]:
    """Those of its searched trials that have raced, and then the others, each fastest first."""
    found: dict[int, Lesson] = {}
    for query in (_RACED, _FASTEST, _EARLIEST):
        for lesson in as_lessons(session.connection().execute(query, {"task": task.id})):
            found.setdefault(lesson.id, lesson)
    return list(found.values())
