"""`tunefleet scheduler`."""

from tunefleet.service.launch import SEARCHING, Launch, Service
from tunefleet.service.running import run_service
from tunefleet.service.settings import Settings
from tunefleet_scheduler.control.loop import Scheduler


def main(settings: Settings, launch: Launch) -> None:
    Scheduler(settings, launch.nursery or "", launch.jobs_since).run()


if __name__ == "__main__":
    run_service(Service.SCHEDULER, main, SEARCHING)
