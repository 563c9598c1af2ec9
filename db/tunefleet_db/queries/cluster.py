"""What holds for the whole cluster: its version, and whether a scheduler is running.

A version is TVM's and the schema's. Workers of every release compare the whole text with their
own, so those that a migration has left behind stand by.
"""

from datetime import timedelta
from typing import Any

from sqlalchemy import ColumnElement, SQLColumnExpression, exists, or_, select, update
from sqlalchemy.orm import Session

from tunefleet_db.columns import Now, now
from tunefleet_db.tables import Cluster

_NOTED_EVERY = timedelta(seconds=5)
_MISSED_AFTER = 3 * _NOTED_EVERY
_BETWEEN = " with schema "
VERSION = select(Cluster.tvm_version)


def version_of(tvm: str, revision: str) -> str:
    return f"{tvm}{_BETWEEN}{revision}"


def version(session: Session) -> str | None:
    return session.connection().scalar(VERSION)


def tvm_version(session: Session) -> str | None:
    return (whole := version(session)) and whole.partition(_BETWEEN)[0]


def accepts(own: SQLColumnExpression[Any]) -> ColumnElement[bool]:
    """True as well where either version is unknown."""
    return ~exists().where(Cluster.tvm_version != own)


def version_fault(own: str | None, wanted: str | None) -> str | None:
    if own is None or wanted is None or own == wanted:
        return None
    own_tvm, wanted_tvm = (each.partition(_BETWEEN)[0] for each in (own, wanted))
    if own_tvm == wanted_tvm:
        return "it is of another release than the cluster; install the same tunefleet on both"
    return (
        f"it has TVM {own_tvm} and the cluster has {wanted_tvm}; install the same tunefleet on both"
    )


def set_version(session: Session, whole: str | None) -> None:
    session.execute(update(Cluster).values(tvm_version=whole))


def note_scheduler(session: Session) -> None:
    seen_at = Cluster.scheduler_seen_at
    is_due = or_(seen_at.is_(None), seen_at < now(session) - _NOTED_EVERY)
    session.execute(update(Cluster).where(is_due).values(scheduler_seen_at=Now()))


def has_scheduler(session: Session) -> bool:
    seen_at = session.scalar(select(Cluster.scheduler_seen_at))
    return seen_at is not None and seen_at > now(session) - _MISSED_AFTER
