"""Checks a library that serves ranges of sizes against its function, at a few of those sizes."""

from tunefleet.core.conditions import Tolerance, default_rtol
from tunefleet.core.libraries import SUBMITTED_ENTRY, WIDENED_ENTRY, Library
from tunefleet.core.ranged_functions import Probe
from tunefleet.formats.shared_libraries import has_entry
from tunefleet.service.children.serve import time_limit
from tunefleet_workers.measure.messages import (
    ModelReply,
    RangedCheck,
    ReferenceRequest,
    Setup,
    Verdict,
)
from tunefleet_workers.measure.runner import places, references


def check_ranged(request: RangedCheck) -> ModelReply:
    places.start_threads()
    errors, times = [], []
    for probe, reference in zip(request.probes, request.references, strict=True):
        rtol = default_rtol(probe.signature) if request.rtol is None else request.rtol
        tolerance = Tolerance(rtol=rtol, atol=request.atol)
        # Where float64 differs by more than rounding, the function as it is written decides.
        for entry in (
            name for name in (WIDENED_ENTRY, SUBMITTED_ENTRY) if has_entry(reference, name)
        ):
            verdict, seconds = _compared(request, probe, Library(reference), entry)
            if tolerance.accepts(verdict.relative_error, verdict.absolute_error):
                break
        else:
            sizes = ", ".join(f"{name}={size}" for name, size in probe.sizes.items())
            return ModelReply(f"it differs from the function at {sizes}: {verdict.detail}")
        errors.append(verdict.relative_error or 0)
        times.append(seconds)
    return ModelReply(None, max(errors), times[0])


def _compared(
    request: RangedCheck, probe: Probe, reference: Library, entry: str
) -> tuple[Verdict, float]:
    setup = Setup(probe.signature, probe.conditions, None, None)
    source = ReferenceRequest(reference, entry == WIDENED_ENTRY, request.limit_s, entry)
    expected = references.compute(setup, source)
    buffers = places.new_buffers(setup, expected.recipe, request.on_gpu)
    with time_limit(request.limit_s):
        (kernel := places.load(Library(request.library), buffers)).run()
    return buffers.check(expected), kernel.latest_s
