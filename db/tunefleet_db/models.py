"""The rows. Constraints guard the state machine; each is named for what it protects."""

from datetime import datetime
from typing import Any, Literal, get_args

from sqlalchemy import (
    JSON,
    BigInteger,
    CheckConstraint,
    Double,
    ForeignKey,
    Index,
    LargeBinary,
    MetaData,
    Text,
    UniqueConstraint,
    false,
    text,
)
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, relationship

from tunefleet.access import ADMIN_NAME, Scope
from tunefleet.kernel import Conditions, Hardware, Outcome, Signature, Tolerance, TraceJson
from tunefleet.model_plan import Plan, Recipe
from tunefleet.queues import BatchKind
from tunefleet.spec import JobSpec
from tunefleet.views import JobState, StopReason
from tunefleet_db.columns import Document, Now, RowId, Timestamp

Stage = Literal["build", "measure"]
BatchState = Literal["waiting", "sent", "claimed", "done", "cancelled"]
LinkState = Literal["searching", "stopped", "racing", "done", "failed"]
Origin = Literal["default", "user", "search"]
ModelState = Literal["tuning", "starting", "building", "checked", "failed"]
"""`starting` is while its untried kernels are given their first schedules."""

TIMEOUTS: tuple[Outcome, ...] = ("build_timeout", "run_timeout")


class Row(DeclarativeBase):
    type_annotation_map = {str: Text, float: Double, datetime: Timestamp}  # noqa: RUF012
    metadata = MetaData(
        naming_convention={
            "pk": "%(table_name)s_pkey",
            "fk": "%(table_name)s_%(column_0_name)s_fkey",
            "ix": "%(table_name)s_by_%(column_0_name)s",
            "uq": "%(table_name)s_unique_%(column_0_name)s",
            "ck": "%(table_name)s_%(constraint_name)s",
        }
    )


def _one_of(column: str, values: Any) -> CheckConstraint:
    listed = ", ".join(repr(value) for value in get_args(values))
    return CheckConstraint(f"{column} IN ({listed})", name=f"{column}_is_known")


def _partial_index(name: str, *columns: str, where: str, unique: bool = False) -> Index:
    condition = text(where)
    return Index(name, *columns, unique=unique, postgresql_where=condition, sqlite_where=condition)


class Blob(Row):
    """An upload, binary or reference, so that machines need share no disk."""

    __tablename__ = "blobs"

    key: Mapped[str] = mapped_column(primary_key=True)
    uploaded: Mapped[bool]
    """An upload is kept while nothing refers to it, since a job may yet name it."""
    content: Mapped[bytes] = mapped_column(LargeBinary, deferred=True)
    """Its first bytes. The rest, if any, are in its parts."""
    size: Mapped[int] = mapped_column(BigInteger, server_default="0")
    created_at: Mapped[datetime] = mapped_column(default=Now())


class BlobPart(Row):
    """One value would have to be in memory whole, and PostgreSQL's end at 1 GB."""

    __tablename__ = "blob_parts"

    key: Mapped[str] = mapped_column(ForeignKey("blobs.key", ondelete="CASCADE"), primary_key=True)
    number: Mapped[int] = mapped_column(primary_key=True)
    content: Mapped[bytes] = mapped_column(LargeBinary)


class Workload(Row):
    """One TIR function, as first seen. Traces name its blocks, so they replay on this module."""

    __tablename__ = "workloads"
    __table_args__ = (UniqueConstraint("structural_hash", "tvm_version", "plugin_set", "ordinal"),)

    id: Mapped[int] = mapped_column(RowId, primary_key=True)
    structural_hash: Mapped[str]
    tvm_version: Mapped[str]
    plugin_set: Mapped[str] = mapped_column(default="")
    ordinal: Mapped[int]
    """Tells apart unequal functions with one hash."""
    family: Mapped[str] = mapped_column(index=True)
    """Equal for functions with one outline, such as two shapes of an operator."""
    module_json: Mapped[str] = mapped_column(deferred=True)
    signature: Mapped[Signature] = mapped_column(Document(Signature))
    created_at: Mapped[datetime] = mapped_column(default=Now())


class DeviceClass(Row):
    """The devices whose timings are interchangeable."""

    __tablename__ = "device_classes"

    name: Mapped[str] = mapped_column(primary_key=True)
    kind: Mapped[str]
    described: Mapped[Hardware | None] = mapped_column(
        "hardware", Document(Hardware), nullable=False
    )
    """JSON's null while the class has only been declared. Its first worker fills this in."""

    @property
    def hardware(self) -> Hardware:
        if self.described is None:
            raise LookupError(f"class {self.name} has never had a worker")
        return self.described


class Device(Row):
    __tablename__ = "devices"
    __table_args__ = (UniqueConstraint("host", "name", "class_name"),)

    id: Mapped[int] = mapped_column(RowId, primary_key=True)
    host: Mapped[str]
    name: Mapped[str]
    class_name: Mapped[str] = mapped_column(ForeignKey("device_classes.name"))
    cores: Mapped[list[int]] = mapped_column(JSON)
    last_seen_at: Mapped[datetime] = mapped_column(default=Now())
    utilisation: Mapped[float] = mapped_column(default=0, server_default="0")

    device_class: Mapped[DeviceClass] = relationship(lazy="joined", innerjoin=True)


class Worker(Row):
    """A running consumer. The row goes when the worker does."""

    __tablename__ = "workers"
    __table_args__ = (_one_of("stage", Stage),)

    id: Mapped[str] = mapped_column(primary_key=True)
    stage: Mapped[Stage] = mapped_column(Text)
    queues: Mapped[list[str]] = mapped_column(JSON)
    """A build worker has one for each toolchain that it has."""
    slots: Mapped[int]
    """How many batches it works on at once."""
    host: Mapped[str]
    pid: Mapped[int]
    supervisor_pid: Mapped[int | None]
    device_id: Mapped[int | None] = mapped_column(RowId, ForeignKey("devices.id"))
    tvm_version: Mapped[str | None]
    fault: Mapped[str | None]
    """Set while its device fails its health check."""
    expires_at: Mapped[datetime]


class Cluster(Row):
    __tablename__ = "cluster"
    __table_args__ = (CheckConstraint("id = 1", name="is_one_row"),)

    id: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    tvm_version: Mapped[str | None]
    """That of the API which started last, since it turns what users send into stored modules."""
    scheduler_seen_at: Mapped[datetime | None]


class Task(Row):
    """A workload on a device class, under given conditions. It belongs to no job."""

    __tablename__ = "tasks"
    __table_args__ = (
        UniqueConstraint("workload_id", "class_name", "conditions_key"),
        CheckConstraint(
            "(reference_blob IS NULL) = (default_rtol IS NULL)", name="reference_sets_tolerance"
        ),
    )

    id: Mapped[int] = mapped_column(RowId, primary_key=True)
    workload_id: Mapped[int] = mapped_column(RowId, ForeignKey("workloads.id"))
    class_name: Mapped[str] = mapped_column(ForeignKey("device_classes.name"))
    conditions_key: Mapped[str]
    conditions: Mapped[Conditions] = mapped_column(Document(Conditions))
    inputs_blob: Mapped[str | None] = mapped_column(ForeignKey("blobs.key"), index=True)
    reference_blob: Mapped[str | None] = mapped_column(ForeignKey("blobs.key"), index=True)
    default_rtol: Mapped[float | None]
    leased_by: Mapped[str | None]
    """The scheduler that is searching it."""
    lease_expires_at: Mapped[datetime | None]

    workload: Mapped[Workload] = relationship()
    device_class: Mapped[DeviceClass] = relationship()


class Job(Row):
    __tablename__ = "jobs"
    __table_args__ = (
        _one_of("state", JobState),
        _one_of("stop_reason", StopReason),
        CheckConstraint(
            "trials_reserved >= 0 AND (trial_budget IS NULL OR trials_reserved <= trial_budget)",
            name="budget_is_a_ceiling",
        ),
        CheckConstraint(
            "(state IN ('queued', 'running')) = (finished_at IS NULL)", name="ended_has_a_time"
        ),
        CheckConstraint("(state = 'failed') = (error_code IS NOT NULL)", name="failed_says_why"),
        _partial_index("jobs_active", "number", where="finished_at IS NULL"),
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
    """A job's use of a task."""

    __tablename__ = "job_tasks"
    __table_args__ = (
        UniqueConstraint("job_id", "name"),
        _one_of("state", LinkState),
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
    stop_reason: Mapped[StopReason | None] = mapped_column(Text)
    error: Mapped[str | None]
    trial_budget: Mapped[int | None]
    trials_reserved: Mapped[int] = mapped_column(default=0)

    job: Mapped[Job] = relationship(back_populates="links")
    task: Mapped[Task] = relationship(lazy="joined", innerjoin=True)

    @property
    def tolerance(self) -> Tolerance:
        rtol = self.task.default_rtol if self.job.rtol is None else self.job.rtol
        return Tolerance(rtol=rtol or 0, atol=self.job.atol)

    def affordable(self, trials: int) -> int:
        """As many of them as its own ceiling leaves room for."""
        room = trials if self.trial_budget is None else self.trial_budget - self.trials_reserved
        return min(trials, room)


class Model(Row):
    """A job's model: lowered once when it is submitted, then built and checked at the job's end."""

    __tablename__ = "models"
    __table_args__ = (
        _one_of("state", ModelState),
        CheckConstraint("(state = 'checked') = (latency_s IS NOT NULL)", name="checked_is_timed"),
        CheckConstraint("state <> 'failed' OR error IS NOT NULL", name="failed_says_why"),
    )

    job_id: Mapped[str] = mapped_column(ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True)
    onnx_blob: Mapped[str] = mapped_column(ForeignKey("blobs.key"), index=True)
    inputs_blob: Mapped[str] = mapped_column(ForeignKey("blobs.key"), index=True)
    module_blob: Mapped[str] = mapped_column(ForeignKey("blobs.key"), index=True)
    library_blob: Mapped[str | None] = mapped_column(ForeignKey("blobs.key"), index=True)
    signature: Mapped[Signature] = mapped_column(Document(Signature), deferred=True)
    """Its inputs."""
    plan: Mapped[Plan] = mapped_column(Document(Plan), deferred=True)
    recipe: Mapped[Recipe | None] = mapped_column(Document(Recipe), nullable=False, deferred=True)
    """JSON's null until its kernels have been tuned."""
    state: Mapped[ModelState] = mapped_column(Text, default="tuning")
    error: Mapped[str | None]
    latency_s: Mapped[float | None]
    onnxruntime_latency_s: Mapped[float | None]
    relative_error: Mapped[float | None]

    job: Mapped[Job] = relationship(back_populates="model")

    @property
    def links(self) -> dict[str, Link]:
        """By kernel."""
        return {link.kernel: link for link in self.job.links if link.kernel}


class Batch(Row):
    """What a worker leases. It goes through the build stage, then the measure stage."""

    __tablename__ = "batches"
    __table_args__ = (
        _one_of("kind", BatchKind),
        _one_of("stage", Stage),
        _one_of("state", BatchState),
        CheckConstraint(
            "(state = 'claimed') = (worker_id IS NOT NULL AND lease_expires_at IS NOT NULL)",
            name="claim_has_a_lease",
        ),
        CheckConstraint("state <> 'sent' OR sent_at IS NOT NULL", name="sent_has_a_time"),
        CheckConstraint(
            "(state IN ('done', 'cancelled')) = (finished_at IS NOT NULL)", name="ended_has_a_time"
        ),
        _partial_index("batches_open", "id", where="finished_at IS NULL"),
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


class Trial(Row):
    """One trace of a task. Its outcome never changes, but it may lose its binary and rank."""

    __tablename__ = "trials"
    __table_args__ = (
        _one_of("origin", Origin),
        _one_of("outcome", Outcome),
        CheckConstraint("(outcome IS NULL) = (finished_at IS NULL)", name="outcome_has_a_time"),
        CheckConstraint(
            "outcome <> 'ok' OR (latency_s IS NOT NULL AND relative_error IS NOT NULL)",
            name="ok_is_timed_and_verified",
        ),
        CheckConstraint(
            "outcome = 'ok' OR outcome IS NULL OR error IS NOT NULL", "failed_says_why"
        ),
        # A timeout says as much about the job's limits as about the trace, so it may be retried.
        _partial_index(
            "trials_never_twice",
            "task_id",
            "trace_hash",
            where="origin <> 'default' AND NOT withdrawn AND "
            "(outcome IS NULL OR outcome NOT IN ('build_timeout', 'run_timeout'))",
            unique=True,
        ),
        _partial_index("trials_one_anchor", "task_id", where="is_anchor", unique=True),
        _partial_index("trials_defaults", "task_id", where="origin = 'default'"),
        _partial_index("trials_with_binaries", "task_id", where="binary_blob IS NOT NULL"),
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


class Tally(Row):
    """A counter behind `/metrics`."""

    __tablename__ = "tallies"

    name: Mapped[str] = mapped_column(primary_key=True)
    labels: Mapped[str] = mapped_column(primary_key=True)
    """A JSON list."""
    value: Mapped[float]


class Token(Row):
    """The row stays after a revocation, so that its name never comes to mean someone else."""

    __tablename__ = "tokens"

    id: Mapped[int] = mapped_column(RowId, primary_key=True)
    name: Mapped[str] = mapped_column(unique=True)
    digest: Mapped[str] = mapped_column(unique=True)
    scopes: Mapped[list[Scope]] = mapped_column(JSON)
    created_at: Mapped[datetime]
    revoked_at: Mapped[datetime | None]
