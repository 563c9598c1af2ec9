"""What was tried, and what came of it."""

from datetime import datetime
from typing import Any, Literal

from sqlalchemy import JSON, CheckConstraint, ForeignKey, Index, Text, false
from sqlalchemy.orm import Mapped, mapped_column, relationship

from tunefleet.core.measurements import Outcome
from tunefleet.core.traces import TraceJson
from tunefleet.protocol.queues import BatchKind
from tunefleet_db.columns import Now, RowId
from tunefleet_db.tables.base import Row, one_of, partial_index

Origin = Literal["default", "user", "search"]

TIMEOUTS: tuple[Outcome, ...] = ("build_timeout", "run_timeout")


class Trial(Row):
    """One trace of a task. Its outcome never changes, but it may lose its binary and rank."""

    __tablename__ = "trials"
    __table_args__ = (
        one_of("origin", Origin),
        one_of("outcome", Outcome),
        CheckConstraint("(outcome IS NULL) = (finished_at IS NULL)", name="outcome_has_a_time"),
        CheckConstraint(
            "outcome <> 'ok' OR (latency_s IS NOT NULL AND relative_error IS NOT NULL)",
            name="ok_is_timed_and_verified",
        ),
        CheckConstraint(
            "outcome = 'ok' OR outcome IS NULL OR error IS NOT NULL", "failed_says_why"
        ),
        # A timeout says as much about the job's limits as about the trace, so it may be retried.
        partial_index(
            "trials_never_twice",
            "task_id",
            "trace_hash",
            where="origin <> 'default' AND NOT withdrawn AND "
            "(outcome IS NULL OR outcome NOT IN ('build_timeout', 'run_timeout'))",
            unique=True,
        ),
        partial_index("trials_one_anchor", "task_id", where="is_anchor", unique=True),
        partial_index("trials_defaults", "task_id", where="origin = 'default'"),
        partial_index("trials_with_binaries", "task_id", where="binary_blob IS NOT NULL"),
        partial_index(
            "trials_ranked_with_binaries",
            "task_id",
            where="binary_blob IS NOT NULL AND anchor_ratio IS NOT NULL",
        ),
        partial_index("trials_weakly_verified", "task_id", where="weakly_verified"),
        Index("trials_by_speed", "task_id", "anchor_ratio"),
        Index("trials_by_link", "link_id", "outcome"),
        Index("trials_by_job", "job_id", "id"),
    )

    id: Mapped[int] = mapped_column(RowId, primary_key=True)
    task_id: Mapped[int] = mapped_column(RowId, ForeignKey("tasks.id"))
    job_id: Mapped[str | None] = mapped_column(ForeignKey("jobs.id", ondelete="SET NULL"))
    """The job that paid for it. Nobody pays for the default."""
    link_id: Mapped[int | None] = mapped_column(
        RowId, ForeignKey("job_tasks.id", ondelete="SET NULL")
    )
    batch_id: Mapped[int | None] = mapped_column(
        RowId, ForeignKey("batches.id", ondelete="SET NULL"), index=True
    )
    origin: Mapped[Origin] = mapped_column(Text)
    trace: Mapped[TraceJson] = mapped_column(JSON, deferred=True)
    trace_hash: Mapped[str]
    space: Mapped[str | None]
    decisions: Mapped[dict[str, int]] = mapped_column(JSON, default=dict, deferred=True)
    features: Mapped[dict[str, float]] = mapped_column(JSON, default=dict, deferred=True)
    predicted_s: Mapped[float | None]
    binary_blob: Mapped[str | None] = mapped_column(ForeignKey("blobs.key"), index=True)
    packed: Mapped[list[dict[str, Any]]] = mapped_column(JSON, default=list)
    """The tensors that its binary packs the task's constants into."""
    build_s: Mapped[float | None]
    outcome: Mapped[Outcome | None] = mapped_column(Text)
    """Judged by the tolerance of the job that paid. Other jobs go by the errors below."""
    error: Mapped[str | None]
    relative_error: Mapped[float | None]
    absolute_error: Mapped[float | None]
    latency_s: Mapped[float | None]
    anchor_ratio: Mapped[float | None]
    """Its time over the anchor's, taken side by side."""
    is_anchor: Mapped[bool] = mapped_column(default=False)
    device_id: Mapped[int | None] = mapped_column(RowId, ForeignKey("devices.id"))
    withdrawn: Mapped[bool] = mapped_column(default=False, server_default=false())
    """Its device was faulty, so it has no ratio and its trace may be measured again."""
    weakly_verified: Mapped[bool] = mapped_column(default=False, server_default=false())
    """It passed a check that has since been made stricter, and must pass a race to be served."""
    finished_at: Mapped[datetime | None]

    @property
    def errors(self) -> tuple[float | None, float | None]:
        return self.relative_error, self.absolute_error


class Measurement(Row):
    """Samples of one trial on one device, with the anchor's beside them. Append-only."""

    __tablename__ = "measurements"

    id: Mapped[int] = mapped_column(RowId, primary_key=True)
    trial_id: Mapped[int] = mapped_column(RowId, ForeignKey("trials.id"), index=True)
    device_id: Mapped[int] = mapped_column(RowId, ForeignKey("devices.id"))
    kind: Mapped[BatchKind] = mapped_column(Text)
    samples_s: Mapped[list[float]] = mapped_column(JSON)
    anchor_samples_s: Mapped[list[float]] = mapped_column(JSON)
    created_at: Mapped[datetime] = mapped_column(default=Now())


class Finalist(Row):
    """A trial in a link's final race, with the time that the job reports for it."""

    __tablename__ = "finalists"
    __table_args__ = (CheckConstraint("latency_s IS NULL OR error IS NULL", "timed_or_failed"),)

    link_id: Mapped[int] = mapped_column(
        RowId, ForeignKey("job_tasks.id", ondelete="CASCADE"), primary_key=True
    )
    trial_id: Mapped[int] = mapped_column(
        RowId, ForeignKey("trials.id"), primary_key=True, index=True
    )
    latency_s: Mapped[float | None]
    spread: Mapped[float | None]
    error: Mapped[str | None]
    device_id: Mapped[int | None] = mapped_column(RowId, ForeignKey("devices.id"))

    trial: Mapped[Trial] = relationship(lazy="joined", innerjoin=True)


class RaceResult(Row):
    """What one race found of one trial. It belongs to the task, and outlives the job."""

    __tablename__ = "race_results"
    __table_args__ = (
        CheckConstraint("(latency_s IS NULL) <> (error IS NULL)", "timed_or_failed"),
        partial_index("race_results_failures", "trial_id", where="error IS NOT NULL"),
    )

    id: Mapped[int] = mapped_column(RowId, primary_key=True)
    task_id: Mapped[int] = mapped_column(RowId, ForeignKey("tasks.id"), index=True)
    race: Mapped[int]
    """Counts the task's races."""
    trial_id: Mapped[int] = mapped_column(RowId, ForeignKey("trials.id"), index=True)
    device_id: Mapped[int | None] = mapped_column(RowId, ForeignKey("devices.id"))
    latency_s: Mapped[float | None]
    spread: Mapped[float | None]
    error: Mapped[str | None]
    standing_s: Mapped[float | None]
    """Only in a trial's latest result: its time on the scale of the task's latest race."""

    trial: Mapped[Trial] = relationship(lazy="joined", innerjoin=True)
