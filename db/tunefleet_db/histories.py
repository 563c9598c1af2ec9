"""Reads of all a job's trials at once, as plain rows, since there may be very many."""

from collections.abc import Iterable
from datetime import datetime
from typing import Any, get_args

from sqlalchemy import case, func, select
from sqlalchemy.orm import Session

from tunefleet.kernel import Outcome
from tunefleet_db.models import Link, Measurement, Trial

CAUSE_CHARACTERS = 100
_MOST_CAUSES = 2000
_FAILURES = [outcome for outcome in get_args(Outcome) if outcome != "ok"]


def timeline(session: Session, link: Link) -> Iterable[tuple[datetime, bool, Any, Any]]:
    """When each trial ended, whether it was right, its ratio, and the time predicted for it."""
    columns = Trial.finished_at, Trial.outcome == "ok", Trial.anchor_ratio, Trial.predicted_s
    query = select(*columns).where(Trial.link_id == link.id, Trial.outcome.is_not(None))
    rows: Iterable[Any] = session.connection().execute(query)
    return rows


def failures(session: Session, job_id: str) -> Iterable[tuple[Any, int, str]]:
    """Each outcome and beginning of an error, with its count and one whole text."""
    # Most wrong results differ only in their figures.
    start = func.substr(Trial.error, 1, CAUSE_CHARACTERS)
    cause = case((Trial.error.startswith("its relative error"), ""), else_=start).label("cause")
    failed = select(Trial.outcome, cause, Trial.error).join(Link, Link.id == Trial.link_id)
    rows = failed.where(Link.job_id == job_id, Trial.outcome.in_(_FAILURES)).subquery()
    query = select(rows.c.outcome, func.count(), func.min(rows.c.error))
    query = query.group_by(rows.c.outcome, rows.c.cause).order_by(func.count().desc())
    found: Iterable[Any] = session.execute(query.limit(_MOST_CAUSES))
    return found


def latest_samples(session: Session, trial: Trial) -> Measurement | None:
    query = select(Measurement).filter_by(trial_id=trial.id).order_by(Measurement.id.desc())
    return session.scalar(query.limit(1))
