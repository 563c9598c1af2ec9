"""The work that is handed to workers."""

from datetime import datetime
from typing import Literal

from sqlalchemy import CheckConstraint, ForeignKey, Text, false
from sqlalchemy.orm import Mapped, mapped_column, relationship

from tunefleet.protocol.queues import BatchKind
from tunefleet_db.columns import Now, RowId
from tunefleet_db.tables.base import Row, one_of, partial_index
from tunefleet_db.tables.fleet import Stage
from tunefleet_db.tables.jobs import Link

BatchState = Literal["waiting", "sent", "claimed", "done", "cancelled"]


class Batch(Row):
    """What a worker leases. It goes through the build stage, then the measure stage."""

    __tablename__ = "batches"
    __table_args__ = (
        one_of("kind", BatchKind),
        one_of("stage", Stage),
        one_of("state", BatchState),
        CheckConstraint(
            "(state = 'claimed') = (worker_id IS NOT NULL AND lease_expires_at IS NOT NULL)",
            name="claim_has_a_lease",
        ),
        CheckConstraint("state <> 'sent' OR sent_at IS NOT NULL", name="sent_has_a_time"),
        CheckConstraint(
            "(state IN ('done', 'cancelled')) = (finished_at IS NOT NULL)", name="ended_has_a_time"
        ),
        partial_index("batches_open", "id", where="finished_at IS NULL"),
        partial_index("batches_claimed", "worker_id", where="worker_id IS NOT NULL"),
    )

    id: Mapped[int] = mapped_column(RowId, primary_key=True)
    link_id: Mapped[int] = mapped_column(
        RowId, ForeignKey("job_tasks.id", ondelete="CASCADE"), index=True
    )
    kind: Mapped[BatchKind] = mapped_column(Text)
    among_rivals: Mapped[bool] = mapped_column(default=False, server_default=false())
    """A race between the winners of its link's alternatives."""
    size: Mapped[int]
    stage: Mapped[Stage] = mapped_column(Text, default="build")
    state: Mapped[BatchState] = mapped_column(Text, default="waiting")
    attempt: Mapped[int] = mapped_column(default=0)
    """Counts claims. Only the worker that holds the latest may write."""
    losses: Mapped[int] = mapped_column(default=0)
    """Claims that ended without a result."""
    worker_id: Mapped[str | None]
    lease_expires_at: Mapped[datetime | None]
    binary_blob: Mapped[str | None] = mapped_column(ForeignKey("blobs.key"), index=True)
    """A reference batch's widened function, between its stages."""
    created_at: Mapped[datetime] = mapped_column(default=Now())
    sent_at: Mapped[datetime | None]
    claimed_at: Mapped[datetime | None]
    finished_at: Mapped[datetime | None]

    link: Mapped[Link] = relationship()

    @property
    def queue(self) -> str:
        return self.link.task.queue(self.stage)
