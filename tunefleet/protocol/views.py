"""The objects that the HTTP API returns."""

from datetime import datetime
from typing import Any, Generic, Literal, TypeVar

from pydantic import BaseModel

from tunefleet.core.dtypes import Narrow, Precision
from tunefleet.core.measurements import Outcome
from tunefleet.core.rooflines import Bound
from tunefleet.core.signatures import Argument
from tunefleet.core.traces import TraceJson
from tunefleet.protocol.access import Scope

JobState = Literal["queued", "running", "succeeded", "failed", "cancelled"]
StopReason = Literal["trials", "seconds", "converged", "exhausted", "cancelled", "reused"]
ACTIVE_STATES: tuple[JobState, ...] = ("queued", "running")

PRUNE_DAYS, MAX_PRUNE_DAYS = 30, 36_500

Item = TypeVar("Item")


class Page(BaseModel, Generic[Item]):
    items: list[Item]
    next: str | None


class FieldProblem(BaseModel):
    field: str
    """Such as `seconds`, `workloads[0].dims.seq`, or `shapes.x` for any workload's."""
    cause: str


class Problem(BaseModel):
    """RFC 9457 problem details."""

    type: str = "about:blank"
    title: str
    status: int
    detail: str
    errors: list[FieldProblem] = []
    """The fields at fault, where they are known, without any advice for the command line."""


class JobError(BaseModel):
    code: str
    message: str


class TaskView(BaseModel):
    id: str
    name: str
    workload: str | None = None
    device_class: str
    target: dict[str, Any]
    weight: float
    source: Literal["tuned", "reused", "default"]
    file: str | None
    trials: int
    arguments: list[Argument] = []
    flop_count: int
    """0 if it is unknown, as where a loop's length depends on the data."""
    default_latency_s: float | None
    best_latency_s: float | None
    spread: float | None
    record_latency_s: float | None = None
    record_default_s: float | None = None
    """The same two times as the task's latest race has them, which may be a later job's."""
    share_of_limit: float | None = None
    """The least time that its device allows, over its best time."""
    bound: Bound | None = None
    """What sets that least time."""
    best_trial: str | None = None
    outcomes: dict[Outcome, int]
    calls: int | None = None
    """How often the built model calls it: 0 if another implementation won."""
    chosen: bool | None = None
    """Whether it is the fastest, if it is one of several implementations of a plugin's operator."""


class LayerView(BaseModel):
    """A matmul or a convolution, in a job that asked for fewer bits."""

    node: str
    kernel: str
    precision: Literal["model"] | Narrow
    error: float | None
    """For `auto`, what its rounding alone does to the outputs."""


class ModelView(BaseModel):
    """From the check of the finished library, end to end. Null until then."""

    latency_s: float | None
    onnxruntime_latency_s: float | None
    speed_up: float | None = None
    """Over onnxruntime, on the same cores."""
    relative_error: float | None
    """Against onnxruntime, which keeps the model's own precision."""
    precision: Precision | None = None
    """That of the library. It is `model` if the job's `precision` changed no kernel."""
    layers: list[LayerView] | None = None
    error: float | None = None
    """For `auto`, what `max_error` limits, on the samples that the choice did not use."""
    hint: str | None = None
    """Once the job has succeeded, how another could give a faster library."""
    phases_s: dict[str, float] | None = None
    """The seconds spent on `reading`, `compiling`, `linking` and `checking` it."""
    has_profile: bool | None = None


class JobView(BaseModel):
    id: str
    name: str
    token_name: str | None = None
    spec: dict[str, Any]
    state: JobState
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None
    waiting_for: str | None
    warnings: list[str]
    awaits_recheck: bool = False
    """Whether some of its kernels are held back until a worker has verified them again."""
    error: JobError | None
    stop_reason: StopReason | None
    trial_budget: int | None
    trials: int
    trials_reused: int
    seconds_left: float | None = None
    """Of its search: a guess from its budget and its pace so far."""
    speed_up: float | None = None
    """Over the untuned kernels, in the weighted sum. For a model, see `model.speed_up`."""
    tasks: list[TaskView]
    model: ModelView | None = None

    @property
    def finished(self) -> bool:
        return self.state not in ACTIVE_STATES


class TrialView(BaseModel):
    id: str
    task: str
    trace: TraceJson
    origin: str
    outcome: Outcome
    latency_s: float | None
    anchor_ratio: float | None
    relative_error: float | None
    error: str | None
    device: str | None = None
    withdrawn: bool = False
    finished_at: datetime


class FailureGroup(BaseModel):
    outcome: Outcome
    count: int
    example: str


class JobSummary(BaseModel):
    stages_s: dict[str, float]
    failures: list[FailureGroup]


class TaskProgress(BaseModel):
    """Pairs of seconds. Of very many trials, those that would cover each other share one."""

    task: str
    trials: int
    timed: list[list[float]]
    """Since the job started, and the latency without the machine's drift."""
    best: list[list[float]]
    failed_at_s: list[float]
    predictions: list[list[float]]
    """The cost model's, and the measured latency."""
    rank_correlation: float | None


class KernelView(BaseModel):
    id: str
    name: str
    job: str | None
    origin: str
    device_class: str
    arguments: list[Argument]
    flop_count: int
    latency_s: float
    default_latency_s: float | None
    spread: float | None
    """As its record has them."""
    samples_s: list[float]
    raced: bool
    """Whether the samples are from a final race."""
    relative_error: float | None
    absolute_error: float | None
    default_rtol: float | None
    python: str
    tir: str
    script: str
    """A whole program, which defines the function and applies the trace."""


class ClusterView(BaseModel):
    version: str
    tvm_version: str | None
    flower_url: str
    """Only a `:PORT` if it is on the API's own host."""
    flower_shows: Literal["nothing", "tasks", "queues"] = "queues"
    """A temporary cluster has no Flower, and Flower cannot read the queues in a folder."""
    limits: dict[str, int] = {}
    """In bytes, of an `upload`, a `sample`, a `plugin` and a `job`."""


class RecordView(BaseModel):
    """A verified trial, with the time that it is served by."""

    id: str
    task: str
    name: str
    workload: str
    plugin_set: str
    arguments: list[Argument]
    constants: list[int]
    """The arguments whose packing is not part of the time."""
    flop_count: int
    device_class: str
    target: dict[str, Any]
    job: str | None
    trace: TraceJson
    latency_s: float
    default_latency_s: float | None
    record_default_s: float | None = None
    """The default's time on the scale of `latency_s`, where it has raced."""
    spread: float | None
    relative_error: float | None


class WorkloadView(BaseModel):
    id: str
    tvm_version: str
    ir_json: str


class PriorView(BaseModel):
    """A device class's own prior. The scores are rank correlations, on tasks that it never saw."""

    is_used: bool
    score: float
    shipped_score: float
    estimate_score: float
    trials: int
    trained_at: datetime


class DeviceView(BaseModel):
    id: str
    name: str
    device_class: str
    kind: str
    host: str
    cores: list[int]
    target: dict[str, Any]
    multiprocessors: int | None = None
    """Of a GPU."""
    isas: list[str] = []
    """What a job for it may give as its `isa`."""
    state: Literal["idle", "busy", "faulty", "offline"]
    fault: str | None = None
    utilisation: float = 0
    """The share of the last minute or so in which it had a batch."""
    backlog: int = 0
    """The trials that its class's jobs have yet to get."""
    peak_flops: float | None = None
    bytes_per_s: float | None = None
    """Its class's limits: in float32, and for reading from memory."""
    prior: PriorView | None = None
    last_seen_at: datetime


class TokenView(BaseModel):
    id: str
    name: str
    scopes: list[Scope]
    created_at: datetime
    revoked_at: datetime | None


class NewToken(TokenView):
    token: str
    """Shown only this once."""


class Upload(BaseModel):
    id: str
    size: int


class UploadState(BaseModel):
    id: str
    size: int | None = None
    """Null unless the upload is there, whole."""
    missing: list[str] = []
    """Those of the listed pieces that have yet to be sent."""


class ModelInput(BaseModel):
    name: str
    dtype: str
    shape: list[int | str] | None
    """A size that the file leaves open is its name, which may be empty."""


class ModelOutline(BaseModel):
    inputs: list[ModelInput]
    external_files: list[str]
    """The locations of the files that hold its weights."""


class Loaded(BaseModel):
    """The counts are of tasks."""

    jobs: list[str]
    """The ids of those that verify what was added."""
    added: int
    known: int
    left_out: list[str]
    """Each with its cause."""


class Pruned(BaseModel):
    jobs: int
    uploads: int
    bytes: int | None
    """Null after a dry run."""


class Withdrawal(BaseModel):
    trials: int
    jobs: list[str]
    """Those that had used the device's records."""
