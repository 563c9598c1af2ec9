"""The queues' names and their messages. Only JSON crosses the broker."""

from typing import Literal

from pydantic import BaseModel

from tunefleet.core import isas
from tunefleet.core.traces import TraceJson

BUILD_TASK = "tunefleet.build"
MEASURE_TASK = "tunefleet.measure"

BatchKind = Literal["trials", "reference", "race", "export", "check"]


class BatchMessage(BaseModel):
    """A delivery. The batch's row says whether there is still anything to do."""

    batch: int
    kind: BatchKind
    job: str
    task: int
    size: int


class BuildMessage(BatchMessage):
    workload: int
    traces: dict[int, TraceJson]
    """By trial."""


def build_queue(toolchain: str) -> str:
    return f"build.{toolchain}"


def measure_queue(device_class: str) -> str:
    return f"measure.{isas.offered_class(device_class)}"
