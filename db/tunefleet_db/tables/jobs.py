"""Users' requests, and what each of them links to."""

from datetime import datetime
from typing import Literal

from sqlalchemy import JSON, CheckConstraint, ForeignKey, Text, UniqueConstraint, false
from sqlalchemy.orm import Mapped, mapped_column, relationship

from tunefleet.core import isas
from tunefleet.core.conditions import Tolerance
from tunefleet.core.model_plan import Draft, Plan, Recipe
from tunefleet.core.signatures import Signature
from tunefleet.core.traces import TraceJson
from tunefleet.protocol.access import ADMIN_NAME
from tunefleet.protocol.spec import JobSpec
from tunefleet.protocol.views import JobState, StopReason
from tunefleet_db.columns import Document, Now, RowId
from tunefleet_db.tables.base import Row, one_of, partial_index
from tunefleet_db.tables.fleet import DeviceClass, Stage
from tunefleet_db.tables.tasks import Task

LinkState = Literal["searching", "stopped", "racing", "done", "failed"]
ModelState = Literal["tuning", "starting", "building", "checked", "failed"]
"""`checked` once it has a library to serve. Only older releases stored the two before that."""


class Job(Row):
    __tablename__ = "jobs"
    __table_args__ = (
        one_of("state", JobState),
        one_of("stop_reason", StopReason),
        CheckConstraint(
            "trials_reserved >= 0 AND (trial_budget IS NULL OR trials_reserved <= trial_budget)",
            name="budget_is_a_ceiling",
        ),
        CheckConstraint(
            "(state IN ('queued', 'running')) = (finished_at IS NULL)", name="ended_has_a_time"
        ),
        CheckConstraint("(state = 'failed') = (error_code IS NOT NULL)", name="failed_says_why"),
        partial_index("jobs_active", "number", where="finished_at IS NULL"),
    )

    number: Mapped[int] = mapped_column(RowId, primary_key=True)
    """The order of submission."""
    id: Mapped[str] = mapped_column(unique=True)
    name: Mapped[str]
    token_name: Mapped[str] = mapped_column(server_default=ADMIN_NAME)
    spec: Mapped[JobSpec] = mapped_column(Document(JobSpec), deferred=True)
    idempotency_key: Mapped[str | None] = mapped_column(unique=True)
    task_set: Mapped[str] = mapped_column(index=True)
    """Equal for jobs that ask the same question, whatever their budgets."""
    priority: Mapped[int]
    trial_budget: Mapped[int | None]
    seconds: Mapped[float | None]
    rtol: Mapped[float | None]
    atol: Mapped[float]
    build_timeout_s: Mapped[float]
    run_timeout_s: Mapped[float]
    batch_size: Mapped[int | None]
    checking: Mapped[bool] = mapped_column(default=False, server_default=false())
    """Its plugins have yet to pass their check, and nothing else is done meanwhile."""
    state: Mapped[JobState] = mapped_column(Text, default="queued")
    stop_reason: Mapped[StopReason | None] = mapped_column(Text)
    trials_reserved: Mapped[int] = mapped_column(default=0)
    trials_reused: Mapped[int] = mapped_column(default=0)
    warnings: Mapped[list[str]] = mapped_column(JSON, default=list)
    error_code: Mapped[str | None]
    error_message: Mapped[str | None]
    created_at: Mapped[datetime] = mapped_column(default=Now())
    started_at: Mapped[datetime | None]
    served_at: Mapped[datetime | None]
    """When one of its batches was last sent."""
    finished_at: Mapped[datetime | None]

    links: Mapped[list["Link"]] = relationship(back_populates="job", order_by="Link.id")
    model: Mapped["Model | None"] = relationship(back_populates="job")
    plugins: Mapped[list["JobPlugin"]] = relationship(order_by="JobPlugin.position")

    @property
    def carrier(self) -> "Link":
        """A job's tasks share one class, so any link can carry a batch that is the whole job's."""
        return self.links[0]

    @property
    def class_name(self) -> str:
        return self.carrier.task.class_name

    @property
    def offered_class(self) -> str:
        """The class whose devices it runs on, which an `isa` does not change."""
        return isas.offered_class(self.class_name)

    @property
    def device_class(self) -> DeviceClass:
        return self.carrier.task.device_class

    def tolerance_for(self, task: Task) -> Tolerance:
        rtol = task.default_rtol if self.rtol is None else self.rtol
        return Tolerance(rtol=rtol or 0, atol=self.atol)

    def queue(self, stage: Stage) -> str:
        return self.carrier.task.queue(stage)

    @property
    def turn(self) -> float:
        """Lowest for the job that has waited longest, and for one that has had nothing yet."""
        return self.served_at.timestamp() if self.served_at else 0


class JobPlugin(Row):
    __tablename__ = "job_plugins"

    job_id: Mapped[str] = mapped_column(ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True)
    position: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str]
    blob: Mapped[str] = mapped_column(ForeignKey("blobs.key"), index=True)


class Link(Row):
    """A job's use of a task: what the job calls it, how much it weighs, and how far it has got."""

    __tablename__ = "job_tasks"
    __table_args__ = (
        UniqueConstraint("job_id", "name"),
        one_of("state", LinkState),
        CheckConstraint("state <> 'failed' OR error IS NOT NULL", name="failed_says_why"),
    )

    id: Mapped[int] = mapped_column(RowId, primary_key=True)
    job_id: Mapped[str] = mapped_column(ForeignKey("jobs.id", ondelete="CASCADE"))
    task_id: Mapped[int] = mapped_column(RowId, ForeignKey("tasks.id"), index=True)
    name: Mapped[str]
    weight: Mapped[float]
    alternatives: Mapped[int]
    """Links of one job with the same number are implementations of one operator."""
    kernel: Mapped[str | None]
    """Its function's name in the job's model, if it comes from there."""
    argument_names: Mapped[list[str]] = mapped_column(JSON)
    own_traces: Mapped[list[TraceJson]] = mapped_column(JSON, deferred=True)
    state: Mapped[LinkState] = mapped_column(Text, default="searching")
    stop_reason: Mapped[StopReason | Literal["search_failed"] | None] = mapped_column(Text)
    error: Mapped[str | None]
    trial_budget: Mapped[int | None]
    trials_reserved: Mapped[int] = mapped_column(default=0)
    disturbed: Mapped[bool] = mapped_column(default=False, server_default=false())
    """Other work had the device during each attempt at its final race."""
    playoff_s: Mapped[float | None]
    """For a model's kernel: its best trial's time, taken side by side with its rivals'."""

    job: Mapped[Job] = relationship(back_populates="links")
    task: Mapped[Task] = relationship(lazy="joined", innerjoin=True)

    @property
    def tolerance(self) -> Tolerance:
        return self.job.tolerance_for(self.task)

    @property
    def rivals(self) -> list["Link"]:
        """The implementations of its operator, with itself among them."""
        return [link for link in self.job.links if link.alternatives == self.alternatives]

    def affordable(self, trials: int) -> int:
        """As many of them as its own ceiling leaves room for."""
        room = trials if self.trial_budget is None else self.trial_budget - self.trials_reserved
        return min(trials, room)


class Model(Row):
    """A job's model: lowered when it is submitted, and built before and after its search."""

    __tablename__ = "models"
    __table_args__ = (
        one_of("state", ModelState),
        CheckConstraint("(state = 'checked') = (latency_s IS NOT NULL)", name="checked_is_timed"),
        CheckConstraint("state <> 'failed' OR error IS NOT NULL", name="failed_says_why"),
    )

    job_id: Mapped[str] = mapped_column(ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True)
    onnx_blob: Mapped[str] = mapped_column(ForeignKey("blobs.key"), index=True)
    inputs_blob: Mapped[str] = mapped_column(ForeignKey("blobs.key"), index=True)
    module_blob: Mapped[str] = mapped_column(ForeignKey("blobs.key"), index=True)
    library_blob: Mapped[str | None] = mapped_column(ForeignKey("blobs.key"), index=True)
    """An older release's `model.so`. Today's is among the `files`."""
    signature: Mapped[Signature] = mapped_column(Document(Signature), deferred=True)
    """Its inputs."""
    plan: Mapped[Plan] = mapped_column(Document(Plan), deferred=True)
    recipe: Mapped[Recipe | None] = mapped_column(Document(Recipe), nullable=False, deferred=True)
    """That of the library that is served. JSON's null until there is one."""
    draft: Mapped[Draft | None] = mapped_column(
        Document(Draft), nullable=False, deferred=True, server_default="null"
    )
    """The library that is being built or checked, or that has just failed."""
    notes: Mapped[list[str]] = mapped_column(JSON, default=list, server_default="[]")
    """What the check of the served library has to say."""
    phases_s: Mapped[dict[str, float]] = mapped_column(JSON, default=dict, server_default="{}")
    state: Mapped[ModelState] = mapped_column(Text, default="tuning")
    error: Mapped[str | None]
    latency_s: Mapped[float | None]
    onnxruntime_latency_s: Mapped[float | None]
    relative_error: Mapped[float | None]
    disturbed: Mapped[bool] = mapped_column(default=False, server_default=false())
    """Other work had the device during each attempt to time it."""
    job: Mapped[Job] = relationship(back_populates="model")
    files: Mapped[list["ModelFile"]] = relationship(
        cascade="all, delete-orphan", passive_deletes=True, order_by="ModelFile.name"
    )

    @property
    def is_ranged_function(self) -> bool:
        """If so, its module is a `RangedFunction`, which stands in for the ONNX file too."""
        return self.onnx_blob == self.module_blob

    @property
    def links(self) -> dict[str, Link]:
        """By kernel."""
        return {link.kernel: link for link in self.job.links if link.kernel}


class ModelFile(Row):
    __tablename__ = "model_files"

    job_id: Mapped[str] = mapped_column(
        ForeignKey("models.job_id", ondelete="CASCADE"), primary_key=True
    )
    name: Mapped[str] = mapped_column(primary_key=True)
    blob: Mapped[str] = mapped_column(ForeignKey("blobs.key"), index=True)
