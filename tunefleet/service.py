"""How a service process is started, and what each does first."""

import gc
import os
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from datetime import datetime
from enum import Enum
from pathlib import Path

from pydantic import BaseModel

from tunefleet import logs, processes
from tunefleet.child.nursery import Nursery
from tunefleet.errors import TunefleetError
from tunefleet.gpus import HostGpu
from tunefleet.settings import Settings, load_settings

PARSING = ("tunefleet.compiler.workloads", "tunefleet.compiler.export")
SEARCHING = ("tunefleet_scheduler.search.strategy",)
BUILDING = ("tunefleet.compiler.build",)
MEASURING = ("tunefleet.compiler.targets", "tunefleet_workers.measure.runner")
"""The modules that each service's children need, imported once, ahead of any fork."""

_ALLOCATIONS_PER_COLLECTION = 10_000
"""A batch's traces are thousands of short-lived lists. Python's 700 would age and rescan them."""


class Service(Enum):
    API = "tunefleet_scheduler.api"
    SCHEDULER = "tunefleet_scheduler"
    BUILD = "tunefleet_workers.build"
    MEASURE = "tunefleet_workers.measure"
    MIGRATE = "tunefleet_db"
    FLOWER = "tunefleet_scheduler.monitor"
    DOCTOR = "tunefleet_workers.doctor"
    PACK_CHECK = "tunefleet_workers.self_check.packing"


class PackOrder(BaseModel):
    path: Path
    capabilities: list[int]
    operators: list[str]
    candidates: int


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
    """The scheduler leaves older jobs alone."""
    cores: tuple[int, ...] = ()
    gpu: HostGpu | None = None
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

    def arguments(self, service: Service) -> tuple[str, str]:
        return service.value, self.model_dump_json(exclude_defaults=True)


def run_service(
    service: Service, main: Callable[[Settings, Launch], None], preload: Sequence[str] = ()
) -> None:
    gc.freeze()
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    gc.enable()
    # A container's first process ignores any signal that it has no handler for.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    launch = Launch.model_validate_json(sys.argv[1] if len(sys.argv) > 1 else "{}")
    if launch.supervisor_pid is not None:
        processes.die_with(launch.supervisor_pid)
    try:
        settings = load_settings()
        logs.configure(settings, service.name.lower())
        with ExitStack() as stack:
            if preload and launch.nursery is None:
                launch.nursery = stack.enter_context(Nursery(preload)).address
            main(settings, launch)
    except TunefleetError as error:
        print(f"error: {error}", file=sys.stderr, flush=True)
        # Skips the wait for Celery's and the database's threads.
        os._exit(error.exit_code)
    except KeyboardInterrupt:
        sys.exit(130)


def show_alive(settings: Settings) -> None:
    """For health checks, which would disturb timings if they had to start Python."""
    if settings.heartbeat_file is not None:
        with suppress(OSError):
            settings.heartbeat_file.touch()
