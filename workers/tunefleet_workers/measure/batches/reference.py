"""Computes a task's reference, and times the function as submitted."""

from dataclasses import replace
from functools import partial

from tunefleet.protocol.queues import BatchMessage
from tunefleet_db.queries import leases, results
from tunefleet_workers.lease import Lease
from tunefleet_workers.measure import baseline
from tunefleet_workers.measure.station import Station


def compute_reference(station: Station, lease: Lease, message: BatchMessage) -> str:
    work = station.fetch(message)
    if work.setup is None or not work.requests:
        raise leases.LeaseLost
    ((trial_id, request),) = work.requests.items()
    found = baseline.establish(
        station.device, work.setup, trial_id, request.binary, work.widened, request.limit_s
    )
    station.before_storing([found.default])
    if found.reference is None:
        fault = "cannot be checked"
        if found.default.outcome == "wrong_result" and work.setup.conditions.has_outside_reference:
            fault = "differs from its reference"
        error = f"the function as submitted {fault}: {found.default.error}"
        default = replace(found.default, samples_s=[])
        lease.write(
            partial(
                results.record_no_reference,
                device_id=station.device_id,
                default=default,
                error=error,
            )
        )
        return error
    lease.write(
        partial(
            results.record_reference,
            device_id=station.device_id,
            default=found.default,
            reference=found.reference,
            default_rtol=found.rtol,
        )
    )
    return f"reference stored; default {found.default.outcome}"
