"""The open batches, counted. A large fleet has thousands, and only a few move at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from sqlalchemy import bindparam, func, select
from sqlalchemy.orm import Session

from tunefleet.protocol.queues import BatchKind
from tunefleet_db.tables import Batch, BatchState, Link, Stage

_KEY = Batch.link_id, Batch.kind, Batch.among_rivals, Batch.stage, Batch.state
_IS_OPEN = Batch.finished_at.is_(None)
_GROUPS = (
    select(*_KEY, func.count(), func.sum(Batch.size))
    .add_columns(func.min(Batch.id), func.max(Batch.id), func.min(Batch.sent_at))
    .where(_IS_OPEN)
    .group_by(*_KEY)
    .order_by(func.min(Batch.id))
)
_MEMBERS = (
    select(Batch)
    .where(_IS_OPEN, *(column == bindparam(column.key) for column in _KEY))
    .order_by(Batch.id)
    .limit(bindparam("limit"))
)
_SENT_BEFORE = _MEMBERS.where(Batch.sent_at < bindparam("before"))


@dataclass(frozen=True, eq=False)
class Group:
    """A link's open batches of one kind, which are at the same point of their way."""

    link: Link
    kind: BatchKind
    among_rivals: bool
    stage: Stage
    state: BatchState
    count: int
    size: int
    first_id: int
    last_id: int
    first_sent_at: datetime | None

    @property
    def queue(self) -> str:
        return self.link.task.queue(self.stage)


def open_groups(session: Session) -> list[Group]:
    """The oldest first."""
    rows = session.connection().execute(_GROUPS).all()
    return [Group(session.get_one(Link, link_id), *rest) for link_id, *rest in rows]


def oldest(
    session: Session, group: Group, limit: int, sent_before: datetime | None = None
) -> Sequence[Batch]:
    key = group.link.id, group.kind, group.among_rivals, group.stage, group.state
    terms = {column.key: value for column, value in zip(_KEY, key, strict=True)}
    query = _SENT_BEFORE if sent_before else _MEMBERS
    return session.scalars(query, terms | {"limit": limit, "before": sent_before}).all()
