"""The verified traces that the cluster serves without a job, and so by the default tolerance."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from sqlalchemy import or_, select
from sqlalchemy.orm import Session, contains_eager

from tunefleet_db.queries import standings, trials
from tunefleet_db.queries.record_words import Words
from tunefleet_db.queries.standings import Standing, Terms
from tunefleet_db.tables import DeviceClass, Link, Task, Trial, Workload

_TASKS_AT_ONCE, _ALL_RANKED = 200, 200


@dataclass(frozen=True)
class Wanted:
    device: str | None = None
    """A class, or a kind."""
    search: str | None = None
    """As `record_words` reads it."""
    family: str | None = None
    plugin_set: str | None = None
    shapes: str | None = None


class Times(NamedTuple):
    """What is shown for a kernel, wherever it is shown."""

    latency_s: float
    default_latency_s: float | None
    spread: float | None


def find(
    session: Session, wanted: Wanted, count: int, before: int | None, limit: int
) -> list[tuple[Task, list[Standing]]]:
    tasks = matching(session, wanted, before)
    found: list[tuple[Task, list[Standing]]] = []
    while some := list(islice(tasks, limit - len(found))):
        ranked = standings.of_tasks(session, [task.id for task in some], Terms(), count + 1)
        found += [(task, best) for task in some if (best := _tuned(ranked[task.id])[:count])]
    return found


def matching(session: Session, wanted: Wanted, before: int | None = None) -> Iterator[Task]:
    """Newest first."""
    words = Words(session, wanted.search or "")
    for task in _tasks(session, wanted, before):
        if wanted.shapes in (None, task.workload.signature.shapes) and words.match(task):
            yield task


def times_of(session: Session, trial: Trial) -> Times:
    ranked = standings.of_tasks(session, [trial.task_id], Terms(), _ALL_RANKED)[trial.task_id]
    own = next((s for s in ranked if s.trial is trial), Standing(trial, trial.latency_s or 0))
    return times_among(own, ranked, trials.default_of(session, trial.task_id))


def times_among(own: Standing, ranked: Sequence[Standing], default: Trial | None) -> Times:
    """A default that has raced has a time on the same scale, which is the better one."""
    defaults = (s.latency_s for s in (own, *ranked) if s.trial.origin == "default")
    return Times(own.latency_s, next(defaults, default.latency_s if default else None), own.spread)


def _tuned(ranked: list[Standing]) -> list[Standing]:
    """A default that has not raced is a record only if it leads some trial."""
    tuned = [s for s in ranked if s.spread is not None or s.trial.origin != "default"]
    return ranked if tuned and tuned[0] is not ranked[0] else tuned


def name_of(session: Session, task: Task) -> str:
    """Without the suffix that its name needed among the others of a dump."""
    if (link := latest_link(session, task)) is None:
        return task.name or f"task_{task.id}"
    stem, _, suffix = link.name.rpartition("_")
    return stem if stem == task.name and suffix.isdigit() else link.name


def latest_link(session: Session, task: Task) -> Link | None:
    return session.scalar(select(Link).filter_by(task_id=task.id).order_by(Link.id.desc()).limit(1))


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
