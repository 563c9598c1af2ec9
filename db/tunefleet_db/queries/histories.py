"""Reads of all a job's trials at once, as plain rows, since there may be very many."""

from collections.abc import Iterable
from typing import Any, get_args

from sqlalchemy import Double, case, func, select
from sqlalchemy.orm import Session

from tunefleet.core.measurements import Outcome
from tunefleet_db.tables import Link, Measurement, Trial

CAUSE_CHARACTERS = 100
_JULIAN_DAY_OF_1970 = 2440587.5
_FAILURES = [outcome for outcome in get_args(Outcome) if outcome != "ok"]


def timeline(session: Session, link: Link) -> list[tuple[float, float, float, float]]:
    """Each trial's end in seconds since 1970, its ratio, its predicted time and its time.

    The last three are 0 where there is none, and the ratio is -1 for a trial that failed.
    """
    ended: Any
    if session.get_bind().dialect.name == "sqlite":
        ended = (func.julianday(Trial.finished_at, type_=Double) - _JULIAN_DAY_OF_1970) * 86400
    else:
        ended = func.date_part("epoch", Trial.finished_at, type_=Double)
    ratio = case((Trial.outcome == "ok", func.coalesce(Trial.anchor_ratio, 0)), else_=-1)
    query = select(
        ended, ratio, *(func.coalesce(s, 0) for s in (Trial.predicted_s, Trial.latency_s))
    )
    query = query.where(Trial.link_id == link.id, Trial.outcome.is_not(None))
    return list(map(tuple, session.connection().execute(query).all()))


def failures(session: Session, job_id: str) -> Iterable[tuple[Any, int, str]]:
    """Each outcome and beginning of an error, with its count and one whole text."""
    # Most wrong results differ only in their figures.
    start = func.substr(Trial.error, 1, CAUSE_CHARACTERS)
    cause = case((Trial.error.startswith("its relative error"), ""), else_=start).label("cause")
    failed = select(Trial.outcome, cause, Trial.error).join(Link, Link.id == Trial.link_id)
    rows = failed.where(Link.job_id == job_id, Trial.outcome.in_(_FAILURES)).subquery()
    query = select(rows.c.outcome, func.count(), func.min(rows.c.error))
    found: Iterable[Any] = session.connection().execute(
        query.group_by(rows.c.outcome, rows.c.cause)
    )
    return found


def latest_samples(session: Session, trial: Trial) -> Measurement | None:
    query = select(Measurement).filter_by(trial_id=trial.id).order_by(Measurement.id.desc())
    return session.scalar(query.limit(1))
