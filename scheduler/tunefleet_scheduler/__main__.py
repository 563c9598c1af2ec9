"""`tunefleet scheduler`."""

import signal
import sys

from tunefleet import service
from tunefleet.settings import Settings
from tunefleet_scheduler.loop import Scheduler


def main(settings: Settings, launch: service.Launch) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    Scheduler(settings, launch.nursery or "", launch.jobs_since).run()


if __name__ == "__main__":
    service.run_service(main, service.SEARCHING)
