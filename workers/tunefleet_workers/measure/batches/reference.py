"""Computes a task's reference, and times the function as submitted.

The first of a device class also measures the limits of the class.
"""

from contextlib import suppress
from dataclasses import replace
from functools import partial

from tunefleet.protocol.children import Fault
from tunefleet.protocol.queues import BatchMessage
from tunefleet_db.queries import fleet, jobs, leases, results
from tunefleet_db.tables import Task
from tunefleet_workers.lease import Lease
from tunefleet_workers.measure import baseline
from tunefleet_workers.measure.messages import Setup
from tunefleet_workers.measure.station import Station

_DEFAULTS_SHARE, _DEFAULTS_LEAST_S = 0.1, 1.0
"""Of a job's seconds, what the function as submitted may take."""


def compute_reference(station: Station, lease: Lease, message: BatchMessage) -> str:
    work = station.fetch(message)
    if not work.requests:
        raise leases.LeaseLost
    ((trial_id, request),) = work.requests.items()
    with station.database.read() as session:
        seconds = jobs.find(session, message.job).seconds
        device_class = session.get_one(Task, message.task).device_class
        class_name, hardware = device_class.name, device_class.hardware
        lacks_roofline = not (device_class.roofline or hardware.gpu or hardware.is_emulated)
    if lacks_roofline:
        # A task does well enough without, and the next one tries again.
        with suppress(Fault):
            roofline = station.device.measure_roofline(hardware)
            with station.database.write(notify=False) as session:
                fleet.set_roofline(session, class_name, roofline)
    spare_s = seconds and max(_DEFAULTS_SHARE * seconds, _DEFAULTS_LEAST_S)
    found = baseline.establish(
        station.device, work.setup, trial_id, request.binary, work.widened, request.limit_s, spare_s
    )
    station.before_storing([found.default])
    if found.reference is None:
        fault = "cannot be checked"
        if found.default.outcome == "wrong_result" and work.setup.conditions.has_outside_reference:
            fault = "differs from its reference"
        error = f"the function as submitted {fault}: {found.default.error}"
        error += _on_random_integers(work.setup) * (found.default.outcome == "run_error")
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


def _on_random_integers(setup: Setup) -> str:
    drawn = setup.conditions.drawn_integers(setup.signature)
    if not (names := [f"'{setup.signature.arguments[n].name}'" for n in drawn]):
        return ""
    return (
        f"; it was given random integers for {', '.join(names)}, so if those are offsets or "
        "indices, give it sample inputs (--inputs FILE.npz) or input_ranges"
    )
