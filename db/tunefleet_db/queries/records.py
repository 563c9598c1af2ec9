"""The verified traces that the cluster serves without a job, and so by the default tolerance."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from sqlalchemy import func, or_, select
from sqlalchemy.orm import Session, contains_eager

from tunefleet.core import dtypes
from tunefleet.core.conditions import Tolerance
from tunefleet_db.queries import trials
from tunefleet_db.queries.trials import Standing
from tunefleet_db.tables import DeviceClass, Finalist, Link, Task, Trial, Workload

_TASKS_AT_ONCE = 200


@dataclass(frozen=True)
class Wanted:
    device: str | None = None
    """A class, or a kind."""
    search: str | None = None
    """Words, each of which is part of one of the task's names, its class, a shape or a type."""
    family: str | None = None
    plugin_set: str | None = None
    shapes: str | None = None


def find(
    session: Session, wanted: Wanted, count: int, before: int | None, limit: int
) -> list[tuple[Task, list[Standing]]]:
    pairs = (
        (task, served(session, task, count))
        for task in _tasks(session, wanted, before)
        if wanted.shapes in (None, task.workload.signature.shapes)
        and _has_words(session, task, wanted.search or "")
    )
    return list(islice((pair for pair in pairs if pair[1]), limit))


def served(session: Session, task: Task, count: int) -> list[Standing]:
    """Fastest first: the finalists of its latest race, or its leaders if it has had none."""
    tolerance = _default_tolerance(task)
    timed = select(Finalist).join(Trial).where(Trial.task_id == task.id, Finalist.latency_s > 0)
    latest = session.scalar(timed.with_only_columns(func.max(Finalist.link_id)))
    raced = session.scalars(timed.where(Finalist.link_id == latest).order_by(Finalist.latency_s))
    found = [
        Standing(finalist.trial, finalist.latency_s or 0, finalist.spread)
        for finalist in raced
        if tolerance.accepts(*finalist.trial.errors) and not finalist.trial.withdrawn
    ]
    if not found and (anchor := trials.anchor_of(session, task.id)):
        for trial in trials.fastest_within(session, task.id, tolerance, count):
            found.append(Standing(trial, (trial.anchor_ratio or 0) * (anchor.latency_s or 0)))
    return found[:count]


def name_of(session: Session, task: Task) -> str:
    return link.name if (link := latest_link(session, task)) else f"task_{task.id}"


def latest_link(session: Session, task: Task) -> Link | None:
    return session.scalar(select(Link).filter_by(task_id=task.id).order_by(Link.id.desc()).limit(1))


def _has_words(session: Session, task: Task, search: str) -> bool:
    if not (words := search.lower().replace("×", "x").split()):
        return True
    signature = task.workload.signature
    names = session.scalars(select(Link.name).filter_by(task_id=task.id).distinct())
    types = (argument.dtype for argument in signature.arguments)
    text = " ".join([*names, task.class_name, signature.shapes, *types]).lower()
    return all(word in text for word in words)


def _tasks(session: Session, wanted: Wanted, before: int | None) -> Iterator[Task]:
    query = select(Task).join(Workload).join(DeviceClass).options(contains_eager(Task.workload))
    if wanted.device:
        device = wanted.device.lower()
        query = query.where(or_(DeviceClass.name == device, DeviceClass.kind == device))
    if wanted.family is not None:
        query = query.where(Workload.family == wanted.family)
    if wanted.plugin_set is not None:
        query = query.where(Workload.plugin_set == wanted.plugin_set)
    query = query.order_by(Task.id.desc()).limit(_TASKS_AT_ONCE)
    while found := session.scalars(
        query if before is None else query.where(Task.id < before)
    ).all():
        yield from found
        before = found[-1].id


def _default_tolerance(task: Task) -> Tolerance:
    """The task's own goes with its reference, which may have been freed."""
    outputs = (each for each in task.workload.signature.arguments if each.role != "input")
    by_type = (
        dtypes.FLOATS[each.dtype].tolerance if each.dtype in dtypes.FLOATS else each.tolerance or 0
        for each in outputs
    )
    return Tolerance(rtol=max(by_type) if task.default_rtol is None else task.default_rtol)
