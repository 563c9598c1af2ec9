"""What the pack of a round holds."""

from dataclasses import dataclass
from typing import Any

from tunefleet.core.hardware import Hardware
from tunefleet.core.libraries import Library
from tunefleet.protocol.spec import JobSpec
from tunefleet.search.rounds import Entrant, Subject
from tunefleet_workers.measure.messages import Setup

NAME = "round"


@dataclass(frozen=True)
class PackedTask:
    subject: Subject
    setup: Setup
    default: Entrant
    reference: bytes | None
    anchor: Library | None
    anchor_key: str | None
    holders: list[Entrant]
    candidates: list[Entrant]
    """The most promising first. One that did not build has its result already."""
    operator: dict[str, Any] | None
    """The fields of its `OperatorCall`, if it is one of the catalog's."""


@dataclass(frozen=True)
class Cargo:
    job_name: str
    spec: JobSpec
    class_name: str | None
    hardware: Hardware
    tasks: list[PackedTask]
