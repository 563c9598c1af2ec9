"""What an export's `result.json` says about the tasks that its records belong to."""

from typing import Any

from pydantic import BaseModel, ValidationError

from tunefleet.core.conditions import Conditions
from tunefleet.protocol.fields import Label, Seconds
from tunefleet.protocol.spec import ToleranceSpec
from tunefleet.protocol.validation import describe_problem

RESULT = "result.json"


class Parameter(BaseModel):
    name: Label
    shape: tuple[int, ...]
    dtype: str


class Kernel(BaseModel):
    name: Label
    arguments: list[Parameter]
    constants: list[str]
    conditions: Conditions | None = None
    """The first release did not write them."""


class ExportedTask(BaseModel):
    id: str
    name: str
    workload: int
    """Its id in the cluster that wrote the file, by which `rival_of` names it."""
    best_latency_s: float | None


class ExportedSpec(BaseModel):
    workloads: list[dict[str, Any]]
    isa: Label | None = None
    flush_cache: bool
    tolerance: ToleranceSpec | None
    build_timeout_s: Seconds
    run_timeout_s: Seconds


class ExportedPlugin(BaseModel):
    id: str
    name: str


class Result(BaseModel):
    spec: ExportedSpec
    tasks: list[ExportedTask]
    kernels: list[Kernel]
    """For the tasks that have records. The database lists its workloads in this order too."""
    plugins: list[ExportedPlugin]
    model: dict[str, Any] | None


def read(content: bytes) -> Result:
    """Raises `ValueError`, with the first thing that is wrong."""
    try:
        return Result.model_validate_json(content)
    except ValidationError as error:
        problem = error.errors()[0]
        is_json = problem["type"] != "json_invalid"
        raise ValueError(describe_problem(problem) if is_json else problem["msg"]) from None
