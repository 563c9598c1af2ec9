"""The compiler's steps that services run in their children, with what goes in and comes out."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from tunefleet.core.conditions import Conditions
from tunefleet.core.dtypes import Precision
from tunefleet.core.hardware import Hardware
from tunefleet.core.libraries import Library
from tunefleet.core.model_plan import CompiledKernel, Plan
from tunefleet.core.model_program import Writer
from tunefleet.core.ranges import SizeRange
from tunefleet.core.rooflines import Work
from tunefleet.core.signatures import Argument, Signature
from tunefleet.core.traces import TraceJson
from tunefleet.protocol.children import Step
from tunefleet.protocol.plugin_files import PluginSet
from tunefleet.protocol.spec import WorkloadSpec
from tunefleet.protocol.views import ModelOutline


@dataclass(frozen=True)
class ParseRequest:
    workload: WorkloadSpec
    label: str
    """Names the workload in errors."""
    samples: bytes | None


@dataclass(frozen=True)
class ParsedFunction:
    name: str
    dims: dict[str, int]
    module_json: str
    structural_hash: str
    family: str
    tvm_version: str
    signature: Signature
    sample_names: dict[int, str] = field(default_factory=dict)
    ranges: dict[int, tuple[float, float]] = field(default_factory=dict)
    constants: tuple[int, ...] = ()
    cold_constants: bool = False
    calls: int = 1
    """How often its model or Relax module calls it."""
    rivals: str | None = None
    """Equal for the implementations of one operator. Outside a model, the first is trusted."""
    kernel: str | None = None
    """Its name in the plan of its job's library, if it is in one."""
    generator: str | None = None
    reference: str | None = None
    params: dict[str, Any] = field(default_factory=dict)

    def conditions(self, inputs_blob: str | None, flush_cache: bool) -> Conditions:
        return Conditions(
            inputs_blob=inputs_blob if self.sample_names else None,
            sample_names=self.sample_names,
            ranges=self.ranges,
            constants=self.constants,
            flush_cache=flush_cache,
            cold_constants=self.cold_constants,
            generator=self.generator,
            reference=self.reference,
            params=self.params,
        )


@dataclass(frozen=True)
class OnnxFiles:
    """A model's uploads, all in one folder, which a step may write to."""

    model: Path
    external: dict[str, Path] = field(default_factory=dict)
    """By location."""


@dataclass(frozen=True)
class ModelRequest:
    workload: WorkloadSpec
    label: str
    samples: list[bytes]
    files: OnnxFiles
    weights: Path
    """Where to write the weights that the lowered module names."""
    precision: Precision = "model"
    for_cpu: bool = True
    features: tuple[str, ...] = ()
    """That CPU's."""
    max_error: float | None = None
    has_only_avx2: bool = False
    """Whether that is the best that it has for bytes."""


Extents = list[tuple[int, int]]
"""Where each tensor in a file starts and ends."""


@dataclass(frozen=True)
class ParsedModel:
    module_json: bytes
    plan: Plan
    arguments: list[Argument]
    inputs: bytes
    """An `.npz` file with an array for each argument, in order, one sample after another."""
    dims: dict[str, int | SizeRange]
    warnings: list[str]
    weight_extents: Extents = field(default_factory=list)
    obstacle: str | None = None
    """As `Program.obstacle_on_a_gpu`."""


@dataclass(frozen=True)
class Parsed:
    functions: list[ParsedFunction]
    sample_names: list[str]
    model: ParsedModel | None = None
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class JobContents:
    has_model: bool
    names_used: set[str]
    """Of the inputs and references that the plugins supply."""


@dataclass(frozen=True)
class MatchRequest:
    module_json: str
    stored: list[str]
    """The modules of the workloads with the same structural hash."""
    traces: list[TraceJson]


@dataclass(frozen=True)
class Match:
    position: int | None
    traces: list[TraceJson]
    """The user's traces, with the stored workload's block names."""


CudaCompiler = Literal["nvrtc", "nvcc"]


@dataclass(frozen=True)
class CudaBuild:
    compiler: CudaCompiler
    shared_bytes: int
    """The GPU's limit for one block."""


@dataclass(frozen=True)
class BuildRequest:
    module_json: str
    target: dict[str, Any]
    trace: TraceJson
    constants: tuple[int, ...] = ()
    linker: str | None = None
    """By default, this host's own compiler."""
    cuda: CudaBuild | None = None
    """Needed for a CUDA target."""
    is_rivals: bool = False
    """For a reference: the module is another implementation's than the task's own."""
    is_heavy: bool = False
    """For a reference: the function as submitted may be too slow to run."""


@dataclass(frozen=True)
class TunedSize:
    sizes: tuple[int, ...]
    """A value for each of a function's sizes. With these, it is a task."""
    decisions: dict[str, int] | None = None
    """Those of the task's best trial in its device's own space. None asks for the first guess."""


@dataclass(frozen=True)
class RangedBuild:
    """A function whose last parameters are integers, its sizes, which its shapes are made of."""

    module_json: str
    hardware: Hardware
    ranges: tuple[SizeRange, ...]
    """For each size."""
    tuned: tuple[TunedSize, ...]
    """The usual sizes first. Without any, the function is compiled as it is."""
    constants: tuple[int, ...] = ()
    writer: Writer | None = None
    """If there is one, it decides the loops."""


@dataclass(frozen=True)
class RangedLibraryBuild:
    kernel: RangedBuild
    references: tuple[BuildRequest, ...]
    """One for each size that it is checked at."""
    linker: str | None = None
    cuda: CudaBuild | None = None


@dataclass(frozen=True)
class IntegersRequest:
    modules_json: list[str]
    """Each function that will run on the inputs."""
    signature: Signature
    conditions: Conditions


@dataclass(frozen=True)
class ModelChoice:
    module_json: bytes
    plan: Plan
    choices: tuple[int, ...]
    weights: Path
    """The file that the plan's weights are in. What is built from them goes into its folder."""


@dataclass(frozen=True)
class ModelBuild:
    """Kernels go by name. One that is in neither table is built as it was lowered."""

    choice: ModelChoice
    target: dict[str, Any]
    compiled: dict[str, CompiledKernel] = field(default_factory=dict)
    """For a CPU."""
    scheduled: dict[str, BuildRequest] = field(default_factory=dict)
    """For a GPU."""
    linker: str | None = None
    cuda: CudaBuild | None = None
    for_stock: bool = True
    """Whether to make `model.so` even if there is a session."""
    ranged: dict[str, str] = field(default_factory=dict)
    """For a GPU, the scheduled modules of the kernels that take sizes."""


@dataclass(frozen=True)
class Records:
    """One task's verified traces, each with its time in seconds."""

    module_json: str
    target: dict[str, Any]
    timed_traces: list[tuple[TraceJson, float]]


class Printed(NamedTuple):
    python: str
    tir: str
    script: str


@dataclass(frozen=True)
class ImportRequest:
    workloads: bytes
    records: bytes
    device_kind: str | None
    best: int | None
    result: bytes | None = None
    """The `result.json` beside them, if they are an export's."""
    samples: dict[str, bytes] = field(default_factory=dict)
    """By the id of their upload."""
    plugin_ids: tuple[str, ...] = ()


@dataclass(frozen=True)
class ImportedTask:
    name: str
    function: ParsedFunction
    conditions: Conditions
    argument_names: list[str]
    traces: list[TraceJson]
    leader: int | None = None
    """The position of the task that defines its right result, if that is another."""


@dataclass(frozen=True)
class Imported:
    device_kind: str
    tasks: list[ImportedTask] = field(default_factory=list)
    job_fields: dict[str, Any] = field(default_factory=dict)
    """The export's tolerance and limits. Empty for a bare database."""
    warnings: list[str] = field(default_factory=list)


READ_DATABASE = Step[ImportRequest, Imported](
    "tunefleet.compiler.imports.database", "read_database"
)
PARSE = Step[ParseRequest, Parsed]("tunefleet.compiler.workloads", "parse_workload")
MATCH = Step[MatchRequest, Match]("tunefleet.compiler.workloads", "match_workload")
BUILD = Step[BuildRequest, Library]("tunefleet.compiler.build", "build_candidate")
BUILD_REFERENCE = Step[BuildRequest, Library]("tunefleet.compiler.build", "build_reference")
WORK = Step[BuildRequest, Work | None]("tunefleet.search.analysis.work", "work_for")
INTEGER_BITS = Step[IntegersRequest, list[int]](
    "tunefleet.compiler.integer_widths", "widest_inputs"
)
INSTALL_PLUGINS = Step[PluginSet, None]("tunefleet.plugins.loading", "install")
CHECK_BUILDER = Step[BuildRequest, None]("tunefleet.plugins.checks", "check_for_building")
CHECK_RUNNER = Step[None, None]("tunefleet.plugins.checks", "check_for_measuring")
CHECK_JOB = Step[JobContents, list[str]]("tunefleet.plugins.checks", "check_for_job")
DESCRIBE_CPU = Step[tuple[int, ...], Hardware]("tunefleet.compiler.targets", "describe_cpu")
TRY_CUDA_COMPILER = Step[CudaCompiler, None]("tunefleet.compiler.cuda.compilers", "try_compiler")
OUTLINE_MODEL = Step[Path, ModelOutline]("tunefleet.formats.onnx_files", "outline")
PRINT = Step[BuildRequest, Printed]("tunefleet.compiler.export", "print_schedule")
WRITE_DATABASE = Step[list[Records], dict[str, bytes]](
    "tunefleet.compiler.export", "write_database"
)
PARSE_MODEL = Step[ModelRequest, Parsed]("tunefleet.models.parsing", "parse_model")
COMPILE_KERNEL = Step[BuildRequest, CompiledKernel]("tunefleet.compiler.objects", "compile_kernel")
COMPILE_RANGED = Step[RangedBuild, CompiledKernel]("tunefleet.ranged.objects", "compile_ranged")
PARSE_RANGED = Step[ParseRequest, Parsed]("tunefleet.ranged.parsing", "parse_ranged")
BUILD_RANGED = Step[RangedLibraryBuild, dict[str, bytes]](
    "tunefleet.ranged.objects", "build_library"
)
BUILD_MODEL = Step[ModelBuild, dict[str, Extents]]("tunefleet.models.assembly", "build_model")
WRITE_LOWERED = Step[ModelChoice, Path | None]("tunefleet.models.stock_forms", "write_lowered")
SCHEDULE_RANGED = Step[RangedBuild, str]("tunefleet.ranged.on_gpu", "schedule_ranged")
