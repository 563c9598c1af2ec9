"""An offline round: what a server says of a job, and the file that a pack's host writes back."""

from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from tunefleet.core.conditions import Conditions
from tunefleet.core.hardware import Hardware
from tunefleet.core.keys import content_key
from tunefleet.core.libraries import Usage
from tunefleet.core.limits import MAX_TASKS
from tunefleet.core.measurements import Measured, Race
from tunefleet.core.signatures import Argument, Signature
from tunefleet.core.traces import TraceJson, is_trace
from tunefleet.errors import BadInput
from tunefleet.protocol.fields import Label
from tunefleet.protocol.spec import JobSpec
from tunefleet.protocol.validation import describe_problem
from tunefleet.search.messages import Point, SearchRequest


class _Document(BaseModel):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64", allow_inf_nan=False)


class Subject(_Document):
    """Which task it is, on whatever class, and what its job calls it."""

    workload_id: int = Field(ge=0, lt=2**63)
    structural_hash: Label
    conditions: Conditions
    name: Label
    weight: float = Field(gt=0)
    argument_names: list[Label]


class RoundTask(_Document):
    subject: Subject
    signature: Signature
    samples: bytes | None
    rival_json: str | None
    """The function that defines the right result, if that is another."""
    search: SearchRequest
    anchor: TraceJson | None
    holders: list[TraceJson]
    """The best so far, which the round's own finalists must race."""


class Round(_Document):
    job_name: str
    spec: JobSpec
    class_name: str | None
    """None if the cluster knows no such device yet."""
    hardware: Hardware
    """Of a device of the class, which an `isa` does not restrict."""
    tasks: list[RoundTask]


class Entrant(_Document):
    trace: TraceJson
    point: Point | None = None
    predicted_s: float | None = None
    build_s: float | None = None
    measured: Measured | None = None
    """None for a holder, which only races."""
    binary: bytes | None = None
    """Only the fastest keep theirs."""
    packed: tuple[Argument, ...] = ()
    usage: tuple[Usage, ...] = ()

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if not is_trace(self.trace):
            raise ValueError("its trace is not [instructions, decisions]")
        if self.measured is not None:
            _require_whole(self.measured)
        return self


class TaskResults(_Document):
    subject: Subject
    entrants: list[Entrant] = []
    """The default is first. A result's `trial_id` is its position here."""
    default_rtol: float | None = Field(None, ge=0)
    """None if nothing could be verified. `error` then says why."""
    error: str | None = None
    anchor_key: str | None = None
    """The hash of the trace beside which they were timed."""
    race: Race = Race([])
    pytorch_s: float | None = None

    @model_validator(mode="after")
    def _races_its_own(self) -> Self:
        for placing in self.race.placings:
            _require_whole(placing.measured)
            if (placing.measured.outcome == "ok") != ((placing.latency_s or 0) > 0):
                raise ValueError("a finalist's time does not go with its outcome")
        raced = [placing.measured.trial_id for placing in self.race.placings]
        built = {n for n, entrant in enumerate(self.entrants) if entrant.binary}
        if len(built.intersection(raced)) < len(raced):
            raise ValueError("a finalist has no kernel of its own")
        if self.default_rtol is not None and not (self.entrants and self.entrants[0].measured):
            raise ValueError("the default has no result")
        return self


class Results(_Document):
    format: Literal["tunefleet round 1"]
    job_name: Label
    spec: JobSpec
    class_name: Label
    hardware: Hardware
    host: Label
    device: Label
    cores: list[int]
    tasks: list[TaskResults] = Field(min_length=1, max_length=MAX_TASKS)
    checksum: str = ""
    """Nothing is verified again, so a kernel or a trace that has changed on its way must show."""

    def sealed(self) -> Self:
        content = self.model_dump(mode="json", exclude={"checksum"})
        return self.model_copy(update={"checksum": content_key(content)})


def read_results(content: bytes, label: str) -> Results:
    try:
        if (results := Results.model_validate_json(content)).checksum == results.sealed().checksum:
            return results
        cause = "it does not match its checksum"
    except ValidationError as error:
        cause = describe_problem(error.errors()[0])
    raise BadInput(
        f"{label} is damaged, or is not what a pack writes with --out ({cause}); "
        "copy it from its host again"
    )


def _require_whole(measured: Measured) -> None:
    if min([*measured.samples_s, *measured.anchor_samples_s], default=1) <= 0:
        raise ValueError("a time is not above 0")
    if measured.outcome != "ok" and measured.error is None:
        raise ValueError("a failure has no cause")
    if measured.outcome == "ok" and (measured.relative_error is None or not measured.samples_s):
        raise ValueError("a result is ok, but lacks its error or its times")
