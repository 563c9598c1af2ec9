"""What holds for the whole cluster: its TVM version, and whether a scheduler is running."""

from datetime import timedelta

from sqlalchemy import ColumnElement, exists, or_, select, update
from sqlalchemy.orm import Session

from tunefleet_db.columns import Now, now
from tunefleet_db.tables import Cluster

_NOTED_EVERY = timedelta(seconds=5)
_MISSED_AFTER = 3 * _NOTED_EVERY
_TVM_VERSION = select(Cluster.tvm_version)


def tvm_version(session: Session) -> str | None:
    return session.connection().scalar(_TVM_VERSION)


def accepts_tvm(version: ColumnElement[str]) -> ColumnElement[bool]:
    """True as well where either version is unknown."""
    return ~exists().where(Cluster.tvm_version != version)


def set_tvm_version(session: Session, version: str) -> None:
    session.execute(update(Cluster).values(tvm_version=version))


def note_scheduler(session: Session) -> None:
    seen_at = Cluster.scheduler_seen_at
    is_due = or_(seen_at.is_(None), seen_at < now(session) - _NOTED_EVERY)
    session.execute(update(Cluster).where(is_due).values(scheduler_seen_at=Now()))


def has_scheduler(session: Session) -> bool:
    seen_at = session.scalar(select(Cluster.scheduler_seen_at))
    return seen_at is not None and seen_at > now(session) - _MISSED_AFTER
