"""A job, as users write it."""

import re
from collections.abc import Mapping
from typing import Annotated, Self

from pydantic import (
    BeforeValidator,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from tunefleet.core import catalog, isas
from tunefleet.core.dtypes import Precision
from tunefleet.core.limits import (
    MAX_EXTERNAL_FILES,
    MAX_PLUGINS,
    MAX_SAMPLES,
    MAX_TASKS,
    MAX_TRIALS,
)
from tunefleet.core.ranges import SizeRange
from tunefleet.core.traces import TraceJson, is_trace
from tunefleet.errors import BadInput
from tunefleet.protocol.fields import (
    DimValues,
    Label,
    Location,
    Number,
    Priority,
    Seconds,
    Shape,
    Source,
    read_range,
)
from tunefleet.protocol.operator_strings import read_operator
from tunefleet.protocol.validation import Strict, parse

DEFAULT_TRIALS_PER_TASK = 256
SHA256 = "^[0-9a-f]{64}$"
ISA_ON_GPU = "'isa' restricts a CPU's instructions, and this job is for a GPU; leave it out"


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
    external_data: dict[Location, Label] = Field(
        {},
        max_length=MAX_EXTERNAL_FILES,
        description="The ids of the model's uploaded weights, by their locations in the ONNX file.",
    )
    shapes: dict[Label, Shape] = Field({}, description="For a model's inputs, by name.")
    filename: Label | None = Field(None, description="Names the script or model in errors.")
    name: Label | None = None
    weight: Number[float] = Field(1, gt=0, le=1e12)
    dims: dict[Label, DimValues] = Field({}, description="By name, a list of sizes or a range.")
    inputs: Label | list[Label] | None = Field(
        None, description="The id of an uploaded .npz file. A model may have a list of them."
    )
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

    @property
    def ranges(self) -> dict[str, SizeRange]:
        return {name: span for name, span in self.dims.items() if isinstance(span, SizeRange)}

    @property
    def open_sizes(self) -> dict[str, list[int]]:
        """For an operator of the catalog: the parameters that `dims` gives, with their ends."""
        names = catalog.may_vary(self.op or "") & self.dims.keys() - self.params.keys()
        spans = {name: span for name, span in self.dims.items() if name in names}
        return {n: s if isinstance(s, list) else [s.least, s.max] for n, s in spans.items()}

    @property
    def input_ids(self) -> list[str]:
        return self.inputs if isinstance(self.inputs, list) else [*filter(None, [self.inputs])]

    @property
    def inputs_id(self) -> str | None:
        """The first, which for all but a model is the only one."""
        return next(iter(self.input_ids), None)

    @field_validator("inputs", mode="wrap")
    @classmethod
    def _one_id_is_no_list(
        cls, given: object, validate: ValidatorFunctionWrapHandler
    ) -> str | list[str] | None:
        try:
            ids: str | list[str] | None = validate(given)
        except ValidationError:
            raise ValueError("give the id of an uploaded .npz file, or a list of them") from None
        if not isinstance(ids, list):
            return ids
        if len(distinct := list(dict.fromkeys(ids))) > MAX_SAMPLES:
            raise ValueError(f"there are over {MAX_SAMPLES} files; give fewer")
        return distinct if len(distinct) > 1 else next(iter(distinct), None)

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
        if self.onnx is None and self.external_data:
            raise ValueError("'external_data' goes only with 'onnx'")
        if self.onnx is None and len(self.input_ids) > 1:
            raise ValueError("only a model takes several 'inputs'; give this workload one file")
        if self.onnx is not None and (self.traces or self.constants):
            raise ValueError("a model takes no 'traces' or 'constants'; its weights are constant")
        if self.op is None and (self.params or self.dtype):
            raise ValueError("'params' and 'dtype' go only with 'op'; a script states its own")
        if self.op is not None and self.op.lower() in catalog.OPERATORS:
            for name, value in self.params.items():
                if isinstance(value, str) and ".." in value and name in catalog.may_vary(self.op):
                    self.dims = self.dims | {name: read_range(value)}
                    self.params = {key: x for key, x in self.params.items() if key != name}
            least = {name: min(sizes) for name, sizes in self.open_sizes.items()}
            call = catalog.resolve(self.op, self.params | least, self.dtype)
            self.op, self.dtype = call.name, call.dtype
            self.params = {name: call.params[name] for name in self.params}
        return self


def _from_text(given: object) -> object:
    if not isinstance(given, str):
        return given
    if "=" not in given and re.search("[./]", given):
        raise ValueError(
            "as a string it is an operator, such as matmul:m=512,n=512,k=512; "
            "the server reads no paths, so send a script in 'tvmscript', or upload a model"
        )
    return read_operator(given)


_Workload = Annotated[
    WorkloadSpec, BeforeValidator(_from_text, json_schema_input_type=WorkloadSpec | str)
]


class PluginFields(Strict):
    plugins: list[Label] = Field([], max_length=MAX_PLUGINS, description="The ids of uploads.")
    plugin_names: dict[Label, Label] = Field({}, description="By id. They name plugins in errors.")


class JobSpec(PluginFields):
    workloads: list[_Workload] = Field(min_length=1, max_length=MAX_TASKS)
    device: Label = "cpu"
    isa: Label | None = Field(None, description="Use no instruction beyond it, as in x86-64-v3.")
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
    precision: Precision = Field(
        "model", description="What a model's matmuls and convolutions multiply in."
    )
    max_error: Number[float] | None = Field(
        None, gt=0, le=1, description="For `auto`: the norm of an output's error, over its own."
    )

    @property
    def is_code(self) -> bool:
        return bool(self.plugins) or any(workload.is_code for workload in self.workloads)

    @property
    def upload_ids(self) -> set[str]:
        named = [(w.onnx, *w.input_ids, *w.external_data.values()) for w in self.workloads]
        return {*self.plugins, *(key for keys in named for key in keys if key)}

    @field_validator("isa")
    @classmethod
    def _isa_is_known(cls, given: str | None) -> str | None:
        return None if given is None else isas.read_name(given)

    @model_validator(mode="after")
    def _isa_fits_device(self) -> Self:
        """The name of a restricted class stands for both fields."""
        if named := isas.isa_of(self.device):
            if self.isa not in (None, isa := isas.read_name(named)):
                raise ValueError(f"device '{self.device}' is not for isa {self.isa}; give only one")
            self.device, self.isa = isas.offered_class(self.device), isa
        if self.isa and self.device.lower().partition(":")[0] == "cuda":
            raise ValueError(ISA_ON_GPU)
        return self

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

    @model_validator(mode="after")
    def _precision_is_a_models(self) -> Self:
        if self.precision != "model" and all(w.onnx is None for w in self.workloads):
            raise ValueError("'precision' goes only with a model; give an operator dtype=bfloat16")
        if self.precision == "auto" and self.max_error is None:
            raise BadInput.about(
                "max_error", "precision 'auto' needs 'max_error'", "give --max-error 0.01"
            )
        if self.precision != "auto" and self.max_error is not None:
            raise BadInput.about(
                "max_error", "'max_error' goes only with precision 'auto'", "add --precision auto"
            )
        samples = max((len({*w.input_ids}) for w in self.workloads if w.onnx), default=0)
        if self.precision == "int8" and not samples:
            raise BadInput.about(
                "inputs",
                "precision 'int8' takes each layer's range from samples of your data",
                "give --inputs FILE.npz, and better several",
            )
        if self.precision == "auto" and samples < 2:
            raise BadInput.about(
                "inputs",
                "precision 'auto' chooses on some samples of your data and is checked on others",
                "give --inputs FILE.npz for at least two that differ",
            )
        return self


class ImportSpec(PluginFields):
    workloads: Label = Field(description="The id of an uploaded database_workload.json.")
    records: Label = Field(description="The id of an uploaded database_tuning_record.json.")
    result: Label | None = Field(None, description="The id of an export's uploaded result.json.")
    inputs: list[Label] = Field(
        [], max_length=MAX_TASKS, description="The ids of the .npz files that its job had."
    )
    device: Label | None = Field(None, description="By default, the kind that the records are for.")
    best: Number[int] | None = Field(None, ge=1, le=MAX_TRIALS, description="For each workload.")
    name: Label = "import"
    priority: Priority = 0


class LoadSpec(Strict):
    dump: Label = Field(description="The id of an uploaded dump.")
    device: Label | None = Field(None, description="By default, each record's own class or kind.")
    name: Label = "load"


class ResumeSpec(Strict):
    """What to spend beyond what the job has."""

    trials: Number[int] | None = Field(None, ge=1, le=MAX_TRIALS)
    seconds: Seconds | None = None

    @model_validator(mode="after")
    def _has_a_budget(self) -> Self:
        if self.trials is None and self.seconds is None:
            raise ValueError("say how much more to spend, in trials or in seconds")
        return self


class UploadSpec(Strict):
    pieces: list[Annotated[str, Field(pattern=SHA256)]] = Field(
        [], max_length=10_000, description="Their SHA-256, in order. Without them it only asks."
    )


def parse_job(data: object) -> JobSpec:
    if not isinstance(data, Mapping):
        raise BadInput('a job is an object with a "workloads" list')
    if isinstance(workloads := data.get("workloads"), list) and len(workloads) > MAX_TASKS:
        raise BadInput(f"the job has over {MAX_TASKS} workloads; split it into several jobs")
    return parse(JobSpec, data)
