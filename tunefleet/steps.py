"""The compiler's steps that services run in their children, with what goes in and comes out."""

from dataclasses import dataclass
from typing import Any

from tunefleet.child.protocol import Step
from tunefleet.kernel import Hardware, Library, Signature, TraceJson
from tunefleet.spec import WorkloadSpec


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
    sample_names: dict[int, str]
    ranges: dict[int, tuple[float, float]]
    constants: tuple[int, ...]


@dataclass(frozen=True)
class Parsed:
    functions: list[ParsedFunction]
    sample_names: list[str]


@dataclass(frozen=True)
class MatchRequest:
    module_json: str
    stored: dict[int, str]
    """The workloads with the same structural hash, by id."""
    traces: list[TraceJson]


@dataclass(frozen=True)
class Match:
    workload_id: int | None
    traces: list[TraceJson]
    """The user's traces, with the stored workload's block names."""


@dataclass(frozen=True)
class BuildRequest:
    module_json: str
    target: dict[str, Any]
    trace: TraceJson
    constants: tuple[int, ...] = ()
    linker: str | None = None
    """By default, this host's own compiler."""


@dataclass(frozen=True)
class Records:
    """One task's verified traces, each with its time in seconds."""

    module_json: str
    target: dict[str, Any]
    timed_traces: list[tuple[TraceJson, float]]


PARSE = Step[ParseRequest, Parsed]("tunefleet.compiler.workloads", "parse_workload")
MATCH = Step[MatchRequest, Match]("tunefleet.compiler.workloads", "match_workload")
BUILD = Step[BuildRequest, Library]("tunefleet.compiler.build", "build_candidate")
BUILD_REFERENCE = Step[BuildRequest, Library]("tunefleet.compiler.build", "build_reference")
DESCRIBE_CPU = Step[tuple[int, ...], Hardware]("tunefleet.compiler.targets", "describe_cpu")
WRITE_DATABASE = Step[list[Records], dict[str, bytes]](
    "tunefleet.compiler.export", "write_database"
)
