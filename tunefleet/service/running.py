"""What each service's process does first, and how it shows that it is alive."""

import gc
import os
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress

from tunefleet.errors import TunefleetError
from tunefleet.host import processes
from tunefleet.service import logs
from tunefleet.service.children.nursery import Nursery
from tunefleet.service.launch import Launch, Service
from tunefleet.service.settings import Settings, load_settings

_ALLOCATIONS_PER_COLLECTION = 10_000
"""A batch's traces are thousands of short-lived lists. Python's 700 would age and rescan them."""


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
