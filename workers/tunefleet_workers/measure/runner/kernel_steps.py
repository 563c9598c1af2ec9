"""The measure worker's child. It needs only TVM's runtime."""

import math
import random
import statistics
import time
from contextlib import suppress
from dataclasses import dataclass, replace

from tunefleet.core.libraries import Library
from tunefleet.core.measurements import paired_ratio
from tunefleet.service.children.serve import time_limit
from tunefleet_workers.measure.messages import (
    RaceReply,
    RaceRequest,
    ReferenceRequest,
    Setup,
    TrialReply,
    TrialRequest,
    Verdict,
    WideRequest,
)
from tunefleet_workers.measure.runner import (
    accuracy,
    contention,
    pairing,
    places,
    references,
    timing,
)
from tunefleet_workers.measure.runner.buffers import Buffers, Recipe, Reference

_COLD_START_S = 0.015
"""A first run may lose this much to page faults, waking threads and other processes."""
_HOPELESS = 3.0
_RACE_SAMPLE_S = 0.002
_FEWEST_ROUNDS, _USUAL_ROUNDS = 3, 21
_RACE_BUDGET_S, _RIVALS_BUDGET_S = 1.5, 0.2
_HEATS = 4
_LARGEST_TO_COPY = 32 << 20


@dataclass
class _Bench:
    setup: Setup
    reference: Reference
    buffers: Buffers
    wide_buffers: Buffers | None
    anchor: pairing.Anchor | None = None
    fastest_s: float = math.inf
    """Stands in for the anchor while a task has none."""

    def load(
        self, binary: Library, buffers: Buffers | None = None, entry: str = "main"
    ) -> timing.Kernel:
        return places.load(binary, buffers or self.buffers, entry)


_setup: Setup
_bench: _Bench


def set_up(setup: Setup) -> None:
    global _setup, _bench
    _setup = setup
    # The last task's tensors go first, as a GPU may not have room for both.
    with suppress(NameError):
        del _bench
    if not setup.on_gpu:
        places.start_threads()
    if setup.reference is not None:
        reference = Reference.from_bytes(setup.reference)
        wide = _new_buffers(reference.wide.recipe) if reference.wide else None
        _bench = _Bench(setup, reference, _new_buffers(reference.recipe), wide)
        if setup.anchor is not None:
            (kernel := _bench.load(setup.anchor)).run()
            _bench.anchor = pairing.Anchor(kernel, setup.anchor_s)
            _bench.anchor.sample()


def _new_buffers(recipe: Recipe) -> Buffers:
    return places.new_buffers(_setup, recipe, _setup.on_gpu)


def compute_reference(request: ReferenceRequest) -> bytes:
    if _setup.on_gpu:
        places.start_threads()
    return references.compute(_setup, request).to_bytes()


def add_wide_integers(request: WideRequest) -> bytes | None:
    if _setup.on_gpu:
        places.start_threads()
    extended = references.with_wide_integers(_setup, _bench.reference, request)
    return extended.to_bytes() if extended else None


def run_trial(request: TrialRequest) -> TrialReply:
    bench = _bench
    verdict, kernel = _verify(request, bench.buffers, bench.reference)
    if bench.wide_buffers and bench.reference.wide and verdict.relative_error is not None:
        wide, _ = _verify(request, bench.wide_buffers, bench.reference.wide)
        detail = f"{wide.detail}, on large integers; if it never gets those, give input_ranges"
        verdict = accuracy.worst_of([verdict, replace(wide, detail=detail)])
    if verdict.relative_error is None or not request.timed:
        return TrialReply(verdict)

    anchor, first_s = bench.anchor, kernel.latest_s
    leader_s = anchor.usual_s * request.best_ratio if anchor else bench.fastest_s
    too_long_s = math.inf if anchor else pairing.TRIAL_BUDGET_S
    if first_s > min(_HOPELESS * leader_s + _COLD_START_S, too_long_s):
        samples = pairing.Samples([first_s], [anchor.usual_s] if anchor else [])
    else:
        # Only to learn how many runs fill a sample. A single call's cost hides a short kernel's.
        if first_s < _COLD_START_S and kernel.run() < pairing.SAMPLE_S / 10:
            kernel.sample(0)
        samples = pairing.time_candidate(kernel, anchor, request.best_ratio if anchor else leader_s)
    if request.tolerance.accepts(verdict.relative_error, verdict.absolute_error):
        bench.fastest_s = min(bench.fastest_s, statistics.median(samples.own_s))
    return TrialReply(verdict, samples.own_s, samples.anchor_s)


def _verify(
    request: TrialRequest, buffers: Buffers, reference: Reference
) -> tuple[Verdict, timing.Kernel]:
    verdicts = []
    # A library that packs has two entries, and users may call either.
    for binary in dict.fromkeys([request.binary._replace(packed=()), request.binary]):
        buffers.reset("output", "inout")
        with time_limit(request.limit_s):
            kernel = _bench.load(binary, buffers, request.entry)
            kernel.run()
        verdicts.append(buffers.check(reference))
    return accuracy.worst_of(verdicts), kernel


def race(request: RaceRequest) -> RaceReply:
    """Time every finalist and the anchor in several heats, each on tensors of its own.

    Which pages a kernel's tensors happen to get can move one kernel against another by a tenth.
    """
    setup, rng = _bench.setup, random.Random(request.seed)
    binaries = [*request.binaries, *([setup.anchor] if setup.anchor else [])]
    heats = _HEATS if setup.signature.nbytes <= _LARGEST_TO_COPY else 1
    # All at once, or the allocator would hand out the same pages again.
    placements = [_new_buffers(_bench.reference.recipe) for _ in range(heats - 1)]
    samples: list[list[float]] = [[] for _ in binaries]
    started, others = time.monotonic(), contention.Contention()
    for heat, buffers in enumerate([_bench.buffers, *placements], start=1):
        kernels = [_bench.load(binary, buffers) for binary in binaries]
        for kernel in kernels:
            kernel.run()
            kernel.sample(_RACE_SAMPLE_S)
        while not _has_raced(len(samples[0]), started, request.duration_s, heat / heats):
            for lane in rng.sample(range(len(kernels)), len(kernels)):
                samples[lane].append(kernels[lane].sample(_RACE_SAMPLE_S))
        if _has_raced(len(samples[0]), started, request.duration_s, 1):
            break
    is_busy = places.uses_own_cores(setup.on_gpu) and others.share() > contention.BUSY_ABOVE
    return RaceReply(samples[: len(request.binaries)], samples[-1] if setup.anchor else [], is_busy)


def race_rivals(rivals: list[tuple[Setup, Library]]) -> list[float]:
    """The times of verified kernels that take different tensors, in shuffled rounds."""
    if not (on_gpu := rivals[0][0].on_gpu):
        places.start_threads()
    kernels = [
        places.load(library, places.new_buffers(setup, Recipe(), on_gpu))
        for setup, library in rivals
    ]
    samples: list[list[float]] = [[] for _ in kernels]
    for kernel in kernels:
        kernel.run()
    rng, deadline = random.Random(0), time.monotonic() + _RIVALS_BUDGET_S
    while len(samples[0]) < (_USUAL_ROUNDS if time.monotonic() < deadline else _FEWEST_ROUNDS):
        for lane in rng.sample(range(len(kernels)), len(kernels)):
            samples[lane].append(kernels[lane].sample(_RACE_SAMPLE_S))
    first_s = statistics.median(samples[0])
    return [first_s * (paired_ratio(own, samples[0]) or 1) for own in samples]


def _has_raced(rounds: int, started: float, duration_s: float, share: float) -> bool:
    """Whether this share of the race is over. Slow kernels get fewer rounds."""
    elapsed_s = time.monotonic() - started
    needed = _FEWEST_ROUNDS if elapsed_s > _RACE_BUDGET_S * share else _USUAL_ROUNDS * share
    return rounds >= needed and elapsed_s >= duration_s * share
