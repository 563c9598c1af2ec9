"""The kernels that a pack holds for one kind of device."""

from dataclasses import dataclass

from tunefleet.core.libraries import Library
from tunefleet.core.signatures import Signature

CPU = "cpu"


@dataclass(frozen=True)
class Case:
    name: str
    signature: Signature
    default: Library
    reference: bytes
    candidates: dict[str, Library]


@dataclass(frozen=True)
class Suite:
    workloads: list[Case]
    """Their candidates come from the search, and must all be right."""
    misbehaving: Case
    """Its candidates are named for what they do."""


def name_for(capability: int) -> str:
    return f"sm_{capability}"
