"""What the scheduler tells its search child, and what it gets back."""

from dataclasses import dataclass, field

from tunefleet.core.hardware import Hardware
from tunefleet.core.traces import TraceJson
from tunefleet.protocol.children import Step

OWN_SPACES = OWN_CPU_SPACE, OWN_GPU_SPACE = "device/1", "gpu/1"


@dataclass(frozen=True)
class Point:
    """Where a trace lies in a schedule space."""

    space: str
    decisions: dict[str, int]
    features: dict[str, float]


@dataclass(frozen=True)
class Observation:
    point: Point
    latency_s: float | None
    """Scaled by the anchor, so free of drift. None if the trial failed."""


@dataclass(frozen=True)
class SearchRequest:
    """All that a search knows: it keeps no state that the rows could not give back."""

    module_json: str
    hardware: Hardware
    count: int
    seed: int
    constants: tuple[int, ...] = field(default=(), kw_only=True)
    observations: list[Observation] = field(default_factory=list)
    pending: list[Point] = field(default_factory=list)
    known_traces: frozenset[str] = frozenset()
    related: list[list[Observation]] = field(default_factory=list)
    """The trials of similar tasks on this device class: nearest task first, and its best first."""
    fleets_trees: bytes | None = None
    """What the device class's own trials have added to the shipped prior."""
    part: int = 0
    parts: int = 1
    """Children that search one task side by side each take their own part of its candidates."""


@dataclass(frozen=True)
class Proposal:
    trace: TraceJson
    point: Point | None
    """None for a trace of the user's own that lies in no space."""
    predicted_s: float | None = None
    is_users: bool = False
    key: str | None = None
    """The trace's `content_key`, if the search has worked it out."""
    stands_in_for: str | None = None
    """What went wrong with the space that should have given it."""


@dataclass(frozen=True)
class Retrained:
    """The scores are mean rank correlations, on the tasks that were held out."""

    trees: bytes | None
    """None unless they rank those better than the shipped prior does."""
    score: float
    prior_score: float
    estimate_score: float


@dataclass(frozen=True)
class LocateRequest:
    module_json: str
    hardware: Hardware
    traces: list[TraceJson]


PROPOSE = Step[SearchRequest, list[Proposal]]("tunefleet.search.proposals", "propose")
LOCATE = Step[LocateRequest, list[Point | None]]("tunefleet.search.proposals", "locate")
RETRAIN = Step[list[list[Observation]], Retrained | None]("tunefleet.search.training", "retrain")
