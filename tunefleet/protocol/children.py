"""What passes between a service and its child."""

from dataclasses import dataclass
from pathlib import Path
from typing import Generic, Literal, TypeVar

Request = TypeVar("Request")
Result = TypeVar("Result")

Turn = Literal["shared", "exclusive"]
FaultKind = Literal["error", "timeout", "crash", "memory"]

STARTED = "started"
"""Sent once the child has its turn on the cores, which is when its time limit starts."""


@dataclass(frozen=True)
class Step(Generic[Request, Result]):
    """A function to run in a child, by name, so that the caller need not import it."""

    module: str
    function: str
    takes_turn: bool = True
    """False for one that only waits."""


@dataclass(frozen=True)
class ChildOptions:
    memory_bytes: int
    lock_dir: Path
    turn: Turn | None = None
    """`exclusive` for timing, `shared` for work that would disturb a timing."""
    cores: tuple[int, ...] = ()
    """Empty means all the cores that the service may use."""
    maps_devices: bool = False
    """CUDA maps far more than it uses, so only such a child's resident size is limited."""
    patience_s: float | None = None
    """For a short-lived child with long steps, in place of a `turn`. It is paused for each timing,
    but a user is waiting for it, so it goes on beside one that takes longer than this."""
    one_of: int = 1
    """So many may work at once, and share what their container allows."""
    hard_bytes: int | None = None
    """Where it fails to allocate. By default that is at twice `memory_bytes`."""


class Fault(Exception):
    """A step raised, ran out of time or memory, or took its process down."""

    def __init__(self, kind: FaultKind, message: str) -> None:
        super().__init__(kind, message)
        self.kind = kind
        self.message = message

    def __str__(self) -> str:
        return self.message
