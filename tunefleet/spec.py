"""A job, as users write it."""

import json
import re
import unicodedata
from collections.abc import Mapping
from typing import Annotated, Any, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from tunefleet import catalog
from tunefleet.errors import BadInput, suggest
from tunefleet.kernel import TraceJson
from tunefleet.limits import MAX_NESTING, MAX_PLUGINS, MAX_SECONDS, MAX_TASKS, MAX_TRIALS

DEFAULT_TRIALS_PER_TASK = 256
NO_TARGETS = (
    "the target comes from the device, so give the job a 'device' instead: cpu, cuda, "
    "or a class from `tunefleet devices`"
)

_T = TypeVar("_T")
_Model = TypeVar("_Model", bound=BaseModel)


def _printable(text: str) -> str:
    if any(unicodedata.category(character) in ("Cc", "Zl", "Zp") for character in text):
        raise ValueError("control characters and line breaks are not allowed")
    return text.strip()


def _storable(text: str) -> str:
    if "\0" in text:
        raise ValueError("this is not text: it contains a NUL byte")
    return text.removeprefix("\ufeff").replace("\r\n", "\n")


def _listed(value: object) -> object:
    if isinstance(value, str):
        return value.split(",")
    return value if isinstance(value, list | tuple) else [value]


def _sizes(value: object) -> object:
    """`1x128`, `1,128` or a list."""
    return re.split("[x×,]", value.lower()) if isinstance(value, str) else _listed(value)


def _as_text(value: object) -> object:
    """YAML reads a name such as 2024 as a number."""
    return str(value) if type(value) in (int, float) else value


Number = Annotated[_T, BeforeValidator(catalog.refuse_bool)]
Label = Annotated[str, Field(max_length=200), AfterValidator(_printable), BeforeValidator(_as_text)]
Source = Annotated[str, Field(min_length=1), AfterValidator(_storable)]
Seconds = Number[Annotated[float, Field(gt=0, le=MAX_SECONDS)]]
Priority = Annotated[Number[int], Field(ge=-1_000_000, le=1_000_000)]
Size = Annotated[Number[int], Field(ge=1, lt=2**31)]
DimValues = Annotated[list[Size], Field(min_length=1), BeforeValidator(_listed)]
Shape = Annotated[list[Size], Field(max_length=16), BeforeValidator(_sizes)]


class Strict(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_fields(cls, data: Any) -> Any:
        """Pydantic's own refusal could not suggest the nearest name."""
        for name in data if isinstance(data, Mapping) else ():
            if name == "target":
                raise ValueError(f"unknown field 'target' ({NO_TARGETS})")
            if name not in cls.model_fields:
                raise ValueError(f"unknown field '{name}' ({suggest(str(name), cls.model_fields)})")
        return data


class ToleranceSpec(Strict):
    rtol: Number[float] | None = Field(None, ge=0)
    atol: Number[float] = Field(0, ge=0)


class WorkloadSpec(Strict):
    """Exactly one of `op`, `tvmscript`, `ir_json` and `onnx`."""

    op: Label | None = None
    params: dict[Label, catalog.Value] = {}
    dtype: Label | None = None
    tvmscript: Source | None = None
    ir_json: Source | None = None
    onnx: Label | None = Field(None, description="The id of an uploaded ONNX model.")
    shapes: dict[Label, Shape] = Field({}, description="For a model's inputs, by name.")
    filename: Label | None = Field(None, description="Names the script or model in errors.")
    name: Label | None = None
    weight: Number[float] = Field(1, gt=0, le=1e12)
    dims: dict[Label, DimValues] = {}
    inputs: Label | None = Field(None, description="The id of an uploaded .npz file.")
    input_ranges: dict[Label, tuple[float, float]] = Field(
        {}, description="For each parameter, [low, high), where its values are drawn from."
    )
    constants: list[Label] = Field([], description="Parameters that may be packed ahead of time.")
    traces: list[TraceJson] = Field([], description="Your own schedules, measured first.")
    trials: Number[int] | None = Field(
        None, ge=1, le=MAX_TRIALS, description="A ceiling for each of its tasks."
    )

    @property
    def is_code(self) -> bool:
        """Scripts are run as Python, and TIR and traces can call any C function."""
        return (self.op is None and self.onnx is None) or bool(self.traces)

    @field_validator("input_ranges")
    @classmethod
    def _ranges_rise(cls, ranges: dict[str, tuple[float, float]]) -> dict[str, tuple[float, float]]:
        for name, (low, high) in ranges.items():
            if low >= high:
                raise ValueError(f"'{name}' is empty; give [low, high), with high left out")
        return ranges

    @field_validator("traces")
    @classmethod
    def _traces_have_their_shape(cls, traces: list[TraceJson]) -> list[TraceJson]:
        for position, trace in enumerate(traces):
            if not is_trace(trace):
                raise ValueError(
                    f"trace {position} is not [instructions, decisions], as Trace.as_json gives it"
                )
        return traces

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        sources = self.op, self.tvmscript, self.ir_json, self.onnx
        if sum(source is not None for source in sources) != 1:
            raise ValueError("give exactly one of 'op', 'tvmscript', 'ir_json' and 'onnx'")
        if self.onnx is None and self.shapes:
            raise ValueError("'shapes' goes only with 'onnx'; give a script's sizes in 'dims'")
        if self.onnx is not None and (self.traces or self.constants):
            raise ValueError("a model takes no 'traces' or 'constants'; its weights are constant")
        if self.op is None and (self.params or self.dtype):
            raise ValueError("'params' and 'dtype' go only with 'op'; a script states its own")
        if self.op is not None and self.op.lower() in catalog.OPERATORS:
            call = catalog.resolve(self.op, self.params, self.dtype)
            self.op, self.dtype = call.name, call.dtype
            self.params = {name: call.params[name] for name in self.params}
        return self


class PluginFields(Strict):
    plugins: list[Label] = Field([], max_length=MAX_PLUGINS, description="The ids of uploads.")
    plugin_names: dict[Label, Label] = Field({}, description="By id. They name plugins in errors.")


class JobSpec(PluginFields):
    workloads: list[WorkloadSpec] = Field(min_length=1, max_length=MAX_TASKS)
    device: Label = "cpu"
    trials: Number[int] | None = Field(None, ge=1, le=MAX_TRIALS)
    seconds: Seconds | None = None
    seed: Number[int] = Field(0, ge=0, lt=2**63)
    priority: Priority = 0
    name: Label | None = None
    reuse: bool = True
    tolerance: ToleranceSpec | None = None
    build_timeout_s: Seconds = 30
    run_timeout_s: Seconds = 10
    flush_cache: bool = False
    search: bool = Field(True, description="If false, only the workloads' traces are measured.")
    batch_size: Number[int] | None = Field(None, ge=1, le=MAX_TRIALS, description="A ceiling.")

    @property
    def is_code(self) -> bool:
        return bool(self.plugins) or any(workload.is_code for workload in self.workloads)

    @model_validator(mode="after")
    def _operators_are_known(self) -> Self:
        """With plugins, only running them can tell."""
        for workload in () if self.plugins else self.workloads:
            if workload.op is not None:
                catalog.find_operator(workload.op)
        return self

    @model_validator(mode="after")
    def _one_model(self) -> Self:
        if sum(workload.onnx is not None for workload in self.workloads) > 1:
            raise ValueError("a job gives one model.so; send each model in a job of its own")
        return self


class ImportSpec(PluginFields):
    workloads: Label = Field(description="The id of an uploaded database_workload.json.")
    records: Label = Field(description="The id of an uploaded database_tuning_record.json.")
    device: Label | None = Field(None, description="By default, the kind that the records are for.")
    best: Number[int] | None = Field(None, ge=1, le=MAX_TRIALS, description="For each workload.")
    name: Label = "import"
    priority: Priority = 0


def parse_job(data: object) -> JobSpec:
    if not isinstance(data, Mapping):
        raise BadInput('a job is an object with a "workloads" list')
    if isinstance(workloads := data.get("workloads"), list) and len(workloads) > MAX_TASKS:
        raise BadInput(f"the job has over {MAX_TASKS} workloads; split it into several jobs")
    return parse(JobSpec, data)


def parse(model: type[_Model], data: object) -> _Model:
    if _nesting(data) > MAX_NESTING:
        raise BadInput(f"it is nested too deeply: the limit is {MAX_NESTING} levels")
    try:
        return model.model_validate(data)
    except ValidationError as error:
        raise BadInput("; ".join(map(describe_problem, error.errors()[:5]))) from None


def describe_problem(problem: Mapping[str, Any]) -> str:
    """One of Pydantic's errors, as `where: what`."""
    where = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in problem["loc"])
    if problem["type"] == "missing":
        what = "this field is required"
    elif problem["type"] == "value_error":
        what = str(problem["ctx"]["error"])
    else:
        message = problem["msg"].removeprefix("Input ")
        what = f"{message[0].lower()}{message[1:]} (got {repr(problem['input'])[:60]})"
    return f"{where.lstrip('.')}: {what}" if where else what


def _nesting(data: object) -> int:
    """Counted to just past the limit, and by identity, since YAML can repeat a list or loop."""
    depth, level = 0, [data]
    while depth <= MAX_NESTING and (
        containers := {id(each): each for each in level if isinstance(each, dict | list)}.values()
    ):
        depth += 1
        level = [
            x for each in containers for x in (each.values() if isinstance(each, dict) else each)
        ]
    return depth


def is_trace(trace: TraceJson) -> bool:
    if len(trace) != 2 or not all(isinstance(part, list) for part in trace):
        return False
    try:
        json.dumps(trace, allow_nan=False)
    except (TypeError, ValueError):
        return False
    instructions, decisions = trace
    return all(
        isinstance(item, list) and [type(field) for field in item] == [str, list, list, list]
        for item in instructions
    ) and all(
        isinstance(item, list) and len(item) == 2 and item[0] in range(len(instructions))
        for item in decisions
    )
