"""`tunefleet scheduler`."""

from tunefleet import service
from tunefleet.settings import Settings
from tunefleet_scheduler.loop import Scheduler


def main(settings: Settings, launch: service.Launch) -> None:
    Scheduler(settings, launch.nursery or "", launch.jobs_since).run()


if __name__ == "__main__":
    service.run_service(service.Service.SCHEDULER, main, service.SEARCHING)
