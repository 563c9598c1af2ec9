"""What a measure worker asks of its runner, the child that touches kernels."""

from dataclasses import dataclass, field
from typing import Any

from tunefleet.core.conditions import Conditions, Tolerance
from tunefleet.core.hardware import Hardware
from tunefleet.core.libraries import Library
from tunefleet.core.model_plan import ErrorLimit, Rounded
from tunefleet.core.processors import Processor
from tunefleet.core.profiles import Profile
from tunefleet.core.ranged_functions import Probe
from tunefleet.core.rooflines import Roofline
from tunefleet.core.signatures import Argument, Signature
from tunefleet.protocol.boards import BoardAddress
from tunefleet.protocol.children import Step
from tunefleet.protocol.steps import OnnxFiles

_RUNNER = "tunefleet_workers.measure.runner.kernel_steps"
_BOARD = "tunefleet_workers.measure.runner.board.probe"


@dataclass(frozen=True)
class Setup:
    """A task's data, loaded once for each runner process."""

    signature: Signature
    conditions: Conditions
    samples: bytes | None
    reference: bytes | None
    anchor: Library | None = None
    on_gpu: bool = False
    anchor_s: float | None = None
    """What it took when it was chosen."""
    integer_bits: tuple[int, ...] = ()


@dataclass(frozen=True)
class Verdict:
    """The errors are None if no tolerance could accept the result."""

    relative_error: float | None
    absolute_error: float | None
    detail: str


@dataclass(frozen=True)
class TrialRequest:
    binary: Library
    limit_s: float
    tolerance: Tolerance
    best_ratio: float = 1.0
    """The leader's time over the anchor's. It decides how carefully a candidate is timed."""
    timed: bool = True
    entry: str = "main"


@dataclass(frozen=True)
class TrialReply:
    verdict: Verdict
    samples_s: list[float] = field(default_factory=list)
    anchor_samples_s: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class ReferenceRequest:
    binary: Library | None
    """None for a plugin's reference."""
    widened: bool
    limit_s: float
    entry: str = "main"


@dataclass(frozen=True)
class WideRequest:
    source: ReferenceRequest
    twins: tuple[ReferenceRequest, ReferenceRequest] | None
    """The function in float64 and as submitted. They must agree within `rtol`."""
    rtol: float
    integer_bits: tuple[int, ...]


@dataclass(frozen=True)
class RaceRequest:
    binaries: list[Library]
    seed: int
    duration_s: float
    """How long to go on, so that no single spell of the machine decides the race."""


@dataclass(frozen=True)
class RaceReply:
    """One sample a round for each finalist, in the order given."""

    samples_s: list[list[float]]
    anchor_samples_s: list[float]
    is_busy: bool = False
    """Other work kept its threads waiting."""


@dataclass(frozen=True)
class ModelCheck:
    files: OnnxFiles
    """The built model's files are in the same folder."""
    arguments: tuple[Argument, ...]
    inputs: bytes
    rtol: float | None
    """By default, each output's type decides."""
    atol: float
    limit_s: float
    """For one run."""
    timing_s: float
    """About how long to time it for."""
    on_gpu: bool = False
    rounded: Rounded = field(default_factory=dict)
    limit: ErrorLimit | None = None
    hardware: Hardware | None = None
    """Without it, no profile is taken."""


@dataclass(frozen=True)
class RangedCheck:
    library: bytes
    probes: tuple[Probe, ...]
    references: list[bytes]
    """A library for each probe."""
    rtol: float | None
    atol: float
    limit_s: float
    on_gpu: bool = False


@dataclass(frozen=True)
class ModelReply:
    mismatch: str | None
    relative_error: float = 0.0
    latency_s: float = 0.0
    onnxruntime_latency_s: float | None = None
    """None on a GPU or a board, where a time from this CPU would be no comparison."""
    is_disturbed: bool = False
    notes: tuple[str, ...] = ()
    suspects: tuple[str, ...] = ()
    """The kernels that may be behind the mismatch. None if that is not known."""
    profile: Profile | None = None
    held_out_error: float | None = None
    excess: float = 0
    """As a draft's."""


@dataclass(frozen=True)
class BoardQuestion:
    address: BoardAddress
    linkers: dict[str, str]
    """By architecture."""
    target: dict[str, Any] | None
    patience_s: float


@dataclass(frozen=True)
class Board:
    address: BoardAddress
    agent: bytes
    linker: str
    processor: Processor
    hardware: Hardware
    servers: int
    patience_s: float
    """How long a runner waits for one of them."""


DESCRIBE_BOARD = Step[BoardQuestion, Board](_BOARD, "describe", takes_turn=False)
CONNECT = Step[Board, None](_BOARD, "connect", takes_turn=False)
CHECK_BOARD_HEALTH = Step[None, None](_BOARD, "check_health")
SET_UP = Step[Setup, None](_RUNNER, "set_up")
RUN_TRIAL = Step[TrialRequest, TrialReply](_RUNNER, "run_trial")
COMPUTE_REFERENCE = Step[ReferenceRequest, bytes](_RUNNER, "compute_reference")
ADD_WIDE_INTEGERS = Step[WideRequest, bytes | None](_RUNNER, "add_wide_integers")
RACE = Step[RaceRequest, RaceReply](_RUNNER, "race")
RACE_RIVALS = Step[list[tuple[Setup, Library]], list[float]](_RUNNER, "race_rivals")
MEASURE_ROOFLINE = Step[Hardware, Roofline](
    "tunefleet_workers.measure.runner.roofline", "measure_roofline"
)
CHECK_MODEL = Step[ModelCheck, ModelReply](
    "tunefleet_workers.measure.model_check.check", "check_model"
)
CHECK_RANGED = Step[RangedCheck, ModelReply](
    "tunefleet_workers.measure.runner.ranged_check", "check_ranged"
)
CHECK_GPU_HEALTH = Step[None, None]("tunefleet_workers.measure.runner.gpu.probe", "check_health")
CHECK_HEALTH = Step[None, None]("tunefleet_workers.measure.runner.probe", "check_health")
