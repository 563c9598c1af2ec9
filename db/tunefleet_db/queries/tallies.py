"""Counters that only grow, whichever service counts and whatever rows are deleted later."""

import json
from collections import defaultdict
from operator import itemgetter
from typing import Literal, get_args

from sqlalchemy import ColumnElement, delete, select
from sqlalchemy.orm import Session

from tunefleet_db import bulk
from tunefleet_db.tables import Tally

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


def add(session: Session, name: Name, *labels: str, amount: float = 1) -> None:
    """It counts if, and when, the transaction commits."""
    session.info.setdefault("tallies", defaultdict(float))[name, labels] += amount


def add_stage(session: Session, stage: str, class_name: str, seconds: float) -> None:
    add(session, "stage_runs", stage, class_name)
    add(session, "stage_s", stage, class_name, amount=seconds)


def add_to_job(session: Session, job_id: str, stage: JobStage, seconds: float) -> None:
    add(session, "job_s", job_id, stage, amount=seconds)


def of_job(session: Session, job_id: str) -> dict[str, float]:
    """Seconds, by stage."""
    rows = session.scalars(select(Tally).where(_is_of(job_id)))
    return {json.loads(row.labels)[1]: row.value for row in rows}


def forget_job(session: Session, job_id: str) -> None:
    """These alone go with their rows, since nothing sums them."""
    session.execute(delete(Tally).where(_is_of(job_id)))


def _is_of(job_id: str) -> ColumnElement[bool]:
    labels = [json.dumps([job_id, stage]) for stage in get_args(JobStage)]
    return (Tally.name == "job_s") & Tally.labels.in_(labels)


def store(session: Session) -> None:
    """Every worker writes these rows. Locked last and in order, they cannot cause a deadlock."""
    if not (pending := session.info.pop("tallies", None)):
        return
    session.flush()
    rows = [
        {"name": name, "labels": json.dumps(labels), "value": amount}
        for (name, labels), amount in pending.items()
    ]
    bulk.insert_rows(session, Tally, sorted(rows, key=itemgetter("name", "labels")), _add_up)


def _add_up(insert: bulk.Insert) -> bulk.Insert:
    total = {"value": Tally.value + insert.excluded.value}
    return insert.on_conflict_do_update(index_elements=[Tally.name, Tally.labels], set_=total)


def totals(session: Session, name: Name) -> dict[Labels, float]:
    rows = session.scalars(select(Tally).filter_by(name=name).order_by(Tally.labels))
    return {tuple(json.loads(row.labels)): row.value for row in rows}
