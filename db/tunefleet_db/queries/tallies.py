"""Counters that only grow, whichever service counts and whatever rows are deleted later.

On PostgreSQL, writers that shared a counter's row would commit one after another. So each adds a
row to the journal, and a scheduler folds those into the counters.
"""

import json
from collections import defaultdict
from collections.abc import Iterable
from typing import Literal, get_args

from sqlalchemy import ColumnElement, bindparam, delete, insert, select
from sqlalchemy.orm import Session

from tunefleet.formats import fast_json
from tunefleet_db import bulk
from tunefleet_db.prepared import Prepared
from tunefleet_db.tables import JournalEntry, Tally

Name = Literal[
    "trials",
    "stage_runs",
    "stage_s",
    "queue_waits",
    "queue_wait_s",
    "device_s",
    "lease_expiries",
    "job_s",
]
JobStage = Literal["search", "queue", "build", "measure", "reference", "race", "export", "check"]
Labels = tuple[str, ...]
_Amounts = dict[tuple[Name, Labels], float]

_ENTER = Prepared(insert(JournalEntry).inline().values(tallies=bindparam("amounts")))
_FOLDED = select(Tally.name, Tally.labels, Tally.value)
_UNFOLDED = select(JournalEntry.tallies)
_FREE = select(JournalEntry.id).with_for_update(skip_locked=True).correlate(None)
_TAKE = Prepared(
    delete(JournalEntry).where(JournalEntry.id.in_(_FREE)).returning(JournalEntry.tallies)
)


def add(session: Session, name: Name, *labels: str, amount: float = 1) -> None:
    """It counts if, and when, the transaction commits."""
    session.info.setdefault("tallies", defaultdict(float))[name, labels] += amount


def add_stage(session: Session, stage: str, class_name: str, seconds: float) -> None:
    add(session, "stage_runs", stage, class_name)
    add(session, "stage_s", stage, class_name, amount=seconds)


def add_to_job(session: Session, job_id: str, stage: JobStage, seconds: float) -> None:
    add(session, "job_s", job_id, stage, amount=seconds)


def totals(session: Session) -> dict[Name, dict[Labels, float]]:
    """All but those of jobs, which are many."""
    names = [name for name in get_args(Name) if name != "job_s"]
    found = _totals(session, Tally.name.in_(names))
    return {name: found[name] for name in names}


def of_job(session: Session, job_id: str) -> dict[str, float]:
    """Seconds, by stage."""
    found = _totals(session, _is_of(job_id))["job_s"]
    return {stage: seconds for (job, stage), seconds in found.items() if job == job_id}


def forget_job(session: Session, job_id: str) -> None:
    """These alone go with their rows, since nothing sums them."""
    fold(session)
    session.execute(delete(Tally).where(_is_of(job_id)))


def store(session: Session, is_news: bool) -> None:
    """At the end of a write. Schedulers watch the journal, so news gets an entry in any case."""
    pending: _Amounts = session.info.pop("tallies", {})
    if session.get_bind().dialect.name == "sqlite":
        _add_to_counters(session, pending)
    elif pending or is_news:
        _ENTER.run(session, amounts=as_entry(pending))


def as_entry(amounts: _Amounts) -> str:
    """Of the journal."""
    return fast_json.dumps([[*key, amount] for key, amount in amounts.items()])


def fold(session: Session) -> None:
    _add_to_counters(session, _summed(entry for (entry,) in _TAKE.rows(session)))


def _is_of(job_id: str) -> ColumnElement[bool]:
    labels = [json.dumps([job_id, stage]) for stage in get_args(JobStage)]
    return (Tally.name == "job_s") & Tally.labels.in_(labels)


def _totals(session: Session, folded: ColumnElement[bool]) -> dict[Name, dict[Labels, float]]:
    connection = session.connection()
    amounts = _summed(connection.scalars(_UNFOLDED).all())
    for row in connection.execute(_FOLDED.where(folded)).all():
        amounts[row.name, tuple(fast_json.loads(row.labels))] += row.value
    by_name: dict[Name, dict[Labels, float]] = {name: {} for name in get_args(Name)}
    for (name, labels), total in sorted(amounts.items()):
        by_name[name][labels] = total
    return by_name


def _summed(entries: Iterable[str]) -> _Amounts:
    amounts: _Amounts = defaultdict(float)
    for entry in entries:
        for name, labels, amount in fast_json.loads(entry):
            amounts[name, tuple(labels)] += amount
    return amounts


def _add_to_counters(session: Session, amounts: _Amounts) -> None:
    """In order, so that two schedulers cannot deadlock."""
    rows = [
        {"name": name, "labels": json.dumps(labels), "value": amount}
        for (name, labels), amount in sorted(amounts.items())
    ]
    bulk.insert_rows(session, Tally, rows, _add_up)


def _add_up(insert: bulk.Insert) -> bulk.Insert:
    total = {"value": Tally.value + insert.excluded.value}
    return insert.on_conflict_do_update(index_elements=[Tally.name, Tally.labels], set_=total)
