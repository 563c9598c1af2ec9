"""What a comparison asks of its child."""

from dataclasses import dataclass
from pathlib import Path

from tunefleet.core.conditions import Conditions
from tunefleet.core.libraries import Library
from tunefleet.core.signatures import Argument
from tunefleet.protocol.children import Step
from tunefleet_workers.compare.exports import ModelInput


@dataclass(frozen=True)
class KernelRace:
    arguments: tuple[Argument, ...]
    workloads: bytes
    """The first export's `database_workload.json`, whose functions show what an index may be."""
    sides: tuple[tuple[Library, Conditions], ...]
    samples: bytes | None
    on_gpu: bool


@dataclass(frozen=True)
class ModelRace:
    folders: tuple[Path, ...]
    inputs: list[ModelInput]
    shapes: dict[str, tuple[int, ...]]
    """For the inputs that have ranges."""
    samples: bytes | None
    on_gpu: bool


@dataclass(frozen=True)
class Rounds:
    times_s: list[tuple[float, float]]
    difference: float | None
    agrees: bool
    """Whether rounding explains that."""
    is_disturbed: bool


RACE_KERNELS = Step[KernelRace, Rounds]("tunefleet_workers.compare.kernels", "race_kernels")
RACE_MODELS = Step[ModelRace, Rounds]("tunefleet_workers.compare.models", "race_models")
