"""A task's baseline: its reference, its default tolerance, and the function as submitted."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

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


class _AsSubmitted:
    """Checks the default against the reference. A twin sums in the same order, but on all cores."""

    def __init__(self, device: Device, trial_id: int, request: TrialRequest) -> None:
        self._measure = partial(device.measure, trial_id)
        self._request = self._own = request
        self._twin: TrialRequest | None = None
        self.too_slow: Measured | None = None

    def offer_twin(self, library: Library, limit_s: float, spare_s: float) -> None:
        self._twin = TrialRequest(library, limit_s, _ROUNDING_AT_MOST, 1, False, SUBMITTED_ENTRY)
        self._request = replace(self._own, limit_s=min(self._own.limit_s, spare_s))

    def check(self) -> Measured:
        measured = self._measure(self._request)
        if measured.outcome != "run_timeout" or not self._twin or self.too_slow:
            return measured
        if (spent_s := self._request.limit_s) < self._own.limit_s:
            measured.error = (
                f"ran for over {spent_s:.3g} s, which is all that a short job spares it"
            )
        self.too_slow, self._request = measured, self._twin
        return self._measure(self._twin)


def establish(
    device: Device,
    setup: Setup,
    trial_id: int,
    default: Library,
    widened: bytes | None,
    limit_s: float,
    spare_s: float | None = None,
) -> Baseline:
    """Prefer the float64 reference. Where it differs by more than rounding, as after `floor`
    or a cast to integers, the function as submitted defines the result.

    If that takes over `spare_s`, and the reference's library has a faster twin, it gets no time.
    """
    measured = Measured(trial_id, "build_error", "its reference does not build for a CPU")
    has_disagreed, limit_of_reference_s = False, REFERENCE_TIME_FACTOR * limit_s
    is_whole = widened is not None and has_entry(widened, SUBMITTED_ENTRY)
    as_submitted = _AsSubmitted(device, trial_id, TrialRequest(default, limit_s, _ROUNDING_AT_MOST))
    if widened and is_whole and not device.is_gpu and setup.conditions.rival_of is None:
        as_submitted.offer_twin(Library(widened), limit_of_reference_s, spare_s or limit_s)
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
        measured = as_submitted.check()
        if measured.outcome == "ok" and any(setup.integer_bits):
            twins = _twins(default, widened, is_whole, limit_of_reference_s)
            rtol = default_rtol(setup.signature, measured.relative_error or 0)
            with suppress(Fault):
                wide = WideRequest(request, twins, rtol, setup.integer_bits)
                if extended := device.add_wide_integers(wide):
                    device.load(replace(setup, reference=(reference := extended)))
                    measured = as_submitted.check()
        if measured.outcome in ("ok", "run_timeout"):
            # Else an implementation that is a little wrong would widen its own tolerance.
            trusted = None if setup.conditions.has_outside_reference else measured.relative_error
            rtol = default_rtol(setup.signature, trusted or 0)
            return Baseline(as_submitted.too_slow or measured, reference, rtol)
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
