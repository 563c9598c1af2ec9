"""The services, and what their starter tells each of them."""

from datetime import datetime
from enum import Enum
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from tunefleet.host.gpus import HostGpu
from tunefleet.protocol.boards import BoardAddress
from tunefleet.protocol.comparisons import CompareOrder

PARSING = ("tunefleet.compiler.workloads", "tunefleet.compiler.export")
SEARCHING = ("tunefleet.search.proposals",)
BUILDING = ("tunefleet.compiler.build", "tunefleet.search.analysis.work")
MEASURING = ("tunefleet.compiler.targets", "tunefleet_workers.measure.runner.kernel_steps")
"""The modules that each service's children need, imported once, ahead of any fork."""


class Service(Enum):
    API = "tunefleet_scheduler.api"
    SCHEDULER = "tunefleet_scheduler"
    BUILD = "tunefleet_workers.build"
    MEASURE = "tunefleet_workers.measure"
    MIGRATE = "tunefleet_db"
    FLOWER = "tunefleet_scheduler.monitor"
    DOCTOR = "tunefleet_workers.doctor"
    COMPARE = "tunefleet_workers.compare"
    PACK = "tunefleet_workers.packs.rounds.packing"
    PACK_CHECK = "tunefleet_workers.packs.self_check.packing"


class PackOrder(BaseModel):
    path: Path
    candidates: int
    capabilities: list[int] = []
    operators: list[str] = []


class Launch(BaseModel):
    """What only a service's starter knows. Secrets go by environment, where `ps` hides them."""

    supervisor_pid: int | None = None
    nursery: str | None = None
    """A nursery to share. Without one, the service starts its own."""
    listener_fd: int | None = None
    migrate: bool = False
    await_workers: int = 0
    """The API starts to answer when this many of its supervisor's workers have registered."""
    jobs_since: datetime | None = None
    """The scheduler leaves older jobs alone, and the API says so."""
    is_alone: bool = False
    """The API then only serves a home's results, and needs no broker."""
    cores: tuple[int, ...] = ()
    gpu: HostGpu | None = None
    board: BoardAddress | None = None
    target: dict[str, Any] | None = None
    """The board's, if its user gave one."""
    needs_cuda: bool = False
    """A build worker then stops if it has no CUDA compiler."""
    device_class: str | None = None
    watched: bool = True
    """Whether a worker reports its tasks for Flower."""
    declared_classes: dict[str, str] = {}
    """The kind of each class that a migration announces ahead of its workers."""
    wait_s: float = 0
    as_json: bool = False
    pack: PackOrder | None = None
    compare: CompareOrder | None = None

    def arguments(self, service: Service) -> tuple[str, str]:
        return service.value, self.model_dump_json(exclude_defaults=True)
