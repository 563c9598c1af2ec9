"""Where a model's time goes, call by call."""

from collections.abc import Sequence

from pydantic import BaseModel

from tunefleet.core.model_program import Function
from tunefleet.core.rooflines import Bound

WHEN_THERE_IS_ONE = "one is taken each time that an ONNX model's library for a CPU passes its check"


class ListedCall(BaseModel, frozen=True):
    """A step of a session that works on a tensor's elements."""

    step: int
    kernel: str
    nodes: tuple[str, ...]
    sizes: tuple[int, ...] = ()
    """The numbers of the values that hold the kernel's sizes."""


class Listing(BaseModel, frozen=True):
    calls: list[ListedCall]
    functions: dict[str, Function]
    """What the session does itself has none."""


class Spent(BaseModel, frozen=True):
    kernel: str
    nodes: tuple[str, ...]
    """The ONNX nodes behind it. A change of layout has none."""
    runs: int
    latency_s: float
    """Of all those runs."""
    share: float
    """Of the model's time."""
    share_of_limit: float | None
    """The least time that the device allows, over `latency_s`."""
    bound: Bound | None
    """What sets that least time."""


class Profile(BaseModel, frozen=True):
    latency_s: float
    unaccounted_s: float
    """Checking inputs, working out sizes, stepping from call to call and copying outputs."""
    input_shapes: dict[str, tuple[int, ...]]
    peak_flops: float
    """Per second, in float32."""
    weight_bytes_per_s: float
    """How fast the device reads as much memory as the model's weights take."""
    calls: list[Spent]
    """In the order in which they run."""
    kernels: list[Spent]
    """The same, added up by kernel. The longest is first."""


def by_kernel(calls: Sequence[Spent]) -> list[Spent]:
    grouped: dict[str, list[Spent]] = {}
    for call in calls:
        grouped.setdefault(call.kernel, []).append(call)
    return sorted(map(_added_up, grouped.values()), key=lambda each: -each.latency_s)


def _added_up(calls: Sequence[Spent]) -> Spent:
    first, total_s = calls[0], sum(call.latency_s for call in calls)
    least_s = sum(call.latency_s * (call.share_of_limit or 0) for call in calls)
    return Spent(
        kernel=first.kernel,
        nodes=tuple(dict.fromkeys(name for call in calls for name in call.nodes)),
        runs=sum(call.runs for call in calls),
        latency_s=total_s,
        share=sum(call.share for call in calls),
        share_of_limit=None if first.bound is None else least_s / total_s,
        bound=first.bound,
    )
