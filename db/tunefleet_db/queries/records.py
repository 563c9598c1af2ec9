"""The verified traces that the cluster serves without a job, and so by the default tolerance."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from sqlalchemy import or_, select
from sqlalchemy.orm import Session, contains_eager

from tunefleet_db.queries import standings
from tunefleet_db.queries.standings import Standing, Terms
from tunefleet_db.tables import DeviceClass, Link, Task, Workload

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
    matching = (
        task
        for task in _tasks(session, wanted, before)
        if wanted.shapes in (None, task.workload.signature.shapes)
        and _has_words(session, task, wanted.search or "")
    )
    found: list[tuple[Task, list[Standing]]] = []
    while some := list(islice(matching, limit - len(found))):
        ranked = standings.of_tasks(session, [task.id for task in some], Terms(), count + 1)
        found += [(task, best) for task in some if (best := _tuned(ranked[task.id])[:count])]
    return found


def _tuned(ranked: list[Standing]) -> list[Standing]:
    """A default that has not raced is a record only if it leads some trial."""
    tuned = [s for s in ranked if s.spread is not None or s.trial.origin != "default"]
    return ranked if tuned and tuned[0] is not ranked[0] else tuned


def name_of(session: Session, task: Task) -> str:
    return link.name if (link := latest_link(session, task)) else task.name or f"task_{task.id}"


def latest_link(session: Session, task: Task) -> Link | None:
    return session.scalar(select(Link).filter_by(task_id=task.id).order_by(Link.id.desc()).limit(1))


def _has_words(session: Session, task: Task, search: str) -> bool:
    if not (words := search.lower().replace("×", "x").split()):
        return True
    signature = task.workload.signature
    names = session.scalars(select(Link.name).filter_by(task_id=task.id).distinct())
    types = (argument.dtype for argument in signature.arguments)
    text = " ".join([*names, task.name or "", task.class_name, signature.shapes, *types]).lower()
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
