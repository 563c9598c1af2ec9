"""A task's baseline: its reference, its default tolerance, and the function as submitted."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from tunefleet.core.conditions import Tolerance, default_rtol
from tunefleet.core.libraries import SUBMITTED_ENTRY, WIDENED_ENTRY, Library
from tunefleet.core.measurements import Measured
from tunefleet.formats.shared_libraries import has_entry
from tunefleet.protocol.children import Fault
from tunefleet_workers import faults
from tunefleet_workers.measure.device import Device
from tunefleet_workers.measure.messages import ReferenceRequest, Setup, TrialRequest, WideRequest

REFERENCE_TIME_FACTOR = 10
"""The reference runs once a task, in float64 and barely scheduled, so it gets longer."""
_ROUNDING_AT_MOST = Tolerance(rtol=0.15)


@dataclass(frozen=True)
class Baseline:
    default: Measured
    reference: bytes | None = None
    """None if the function could not be run at all; `default` then says why."""
    rtol: float = 0.0


def establish(
    device: Device,
    setup: Setup,
    trial_id: int,
    default: Library,
    widened: bytes | None,
    limit_s: float,
) -> Baseline:
    """Prefer the float64 reference. Where it differs by more than rounding, as after `floor`
    or a cast to integers, the function as submitted defines the result."""
    measured = Measured(trial_id, "build_error", "its reference does not build for a CPU")
    has_disagreed, limit_of_reference_s = False, REFERENCE_TIME_FACTOR * limit_s
    is_whole = widened is not None and has_entry(widened, SUBMITTED_ENTRY)
    as_submitted = TrialRequest(default, limit_s, _ROUNDING_AT_MOST)
    for request in _attempts(device, setup, default, widened, is_whole, limit_of_reference_s):
        # Where the default is not the plain function, it must not overrule that.
        if request.binary is default and is_whole and has_disagreed:
            break
        device.load(setup)
        try:
            reference = device.compute_reference(request)
        except Fault as fault:
            measured = Measured(trial_id, *faults.while_running(fault, request.limit_s))
            if fault.kind == "timeout":
                break
            continue
        device.load(replace(setup, reference=reference))
        measured = device.measure(trial_id, as_submitted)
        if measured.outcome == "ok" and any(setup.integer_bits):
            twins = _twins(default, widened, is_whole, limit_of_reference_s)
            rtol = default_rtol(setup.signature, measured.relative_error or 0)
            with suppress(Fault):
                wide = WideRequest(request, twins, rtol, setup.integer_bits)
                if extended := device.add_wide_integers(wide):
                    device.load(replace(setup, reference=(reference := extended)))
                    measured = device.measure(trial_id, as_submitted)
        if measured.outcome in ("ok", "run_timeout"):
            # Else an implementation that is a little wrong would widen its own tolerance.
            trusted = None if setup.conditions.has_outside_reference else measured.relative_error
            return Baseline(measured, reference, default_rtol(setup.signature, trusted or 0))
        has_disagreed = True
    return Baseline(measured)


def _twins(
    default: Library, widened: bytes | None, is_whole: bool, limit_s: float
) -> tuple[ReferenceRequest, ReferenceRequest] | None:
    """One function in float64 and in its own types, if it could be widened."""
    if widened is None or (is_whole and not has_entry(widened, WIDENED_ENTRY)):
        return None
    library = Library(widened)
    if not is_whole:
        return ReferenceRequest(library, True, limit_s), ReferenceRequest(default, False, limit_s)
    return (
        ReferenceRequest(library, True, limit_s, WIDENED_ENTRY),
        ReferenceRequest(library, False, limit_s, SUBMITTED_ENTRY),
    )


def _attempts(
    device: Device,
    setup: Setup,
    default: Library,
    widened: bytes | None,
    is_whole: bool,
    limit_s: float,
) -> Iterator[ReferenceRequest]:
    if setup.conditions.reference is not None:
        yield ReferenceRequest(None, True, limit_s)
        return
    if widened and is_whole:
        for entry in (WIDENED_ENTRY, SUBMITTED_ENTRY):
            yield ReferenceRequest(Library(widened), entry == WIDENED_ENTRY, limit_s, entry)
    elif widened:
        yield ReferenceRequest(Library(widened), True, limit_s)
    if not device.is_gpu and not setup.conditions.has_outside_reference:
        yield ReferenceRequest(default, False, limit_s)
