"""How a service process is started, and what each does first."""

import gc
import logging
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from datetime import datetime
from enum import Enum

from pydantic import BaseModel

from tunefleet import processes
from tunefleet.child.nursery import Nursery
from tunefleet.errors import TunefleetError
from tunefleet.settings import Settings, load_settings

PARSING = ("tunefleet.compiler.workloads", "tunefleet.compiler.export")
SEARCHING = ("tunefleet_scheduler.search.strategy",)
BUILDING = ("tunefleet.compiler.build",)
MEASURING = ("tunefleet.compiler.targets", "tunefleet_workers.measure.runner")
"""The modules that each service's children need, imported once, ahead of any fork."""


class Service(Enum):
    API = "tunefleet_scheduler.api"
    SCHEDULER = "tunefleet_scheduler"
    BUILD = "tunefleet_workers.build"
    MEASURE = "tunefleet_workers.measure"
    MIGRATE = "tunefleet_db"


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
    device_class: str | None = None

    def arguments(self, service: Service) -> tuple[str, str]:
        return service.value, self.model_dump_json(exclude_defaults=True)


def run_service(main: Callable[[Settings, Launch], None], preload: Sequence[str] = ()) -> None:
    gc.freeze()
    gc.enable()
    launch = Launch.model_validate_json(sys.argv[1] if len(sys.argv) > 1 else "{}")
    if launch.supervisor_pid is not None:
        processes.die_with(launch.supervisor_pid)
    try:
        settings = load_settings()
        logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
        for package in ("tunefleet", "tunefleet_db", "tunefleet_scheduler", "tunefleet_workers"):
            logging.getLogger(package).setLevel(settings.log_level)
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
