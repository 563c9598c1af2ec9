"""Tries a job's plugins in the device's runner."""

from functools import partial

from tunefleet.protocol.queues import BatchMessage
from tunefleet_db.queries import job_plugins
from tunefleet_workers import faults
from tunefleet_workers.lease import Lease
from tunefleet_workers.measure.station import Station


def check_plugins(station: Station, lease: Lease, _: BatchMessage) -> str:
    if error := faults.of_plugins(station.device.check_plugins, "measure"):
        station.health.require()
    lease.write(partial(job_plugins.record_check, error=error))
    return "the plugins failed their check" if error else "the plugins run"
