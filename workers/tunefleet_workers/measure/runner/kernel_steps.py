"""The measure worker's child. It needs only TVM's runtime."""

import math
import random
import statistics
import time
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from tunefleet.compiler.patches.thread_pool import start_thread_pool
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
)
from tunefleet_workers.measure.runner import accuracy, supplied_values, timing
from tunefleet_workers.measure.runner.buffers import Buffers, Recipe, Reference
from tunefleet_workers.measure.runner.gpu.kernels import GpuBuffers, GpuKernel

_RECIPES = (Recipe(), Recipe(positive=True), Recipe(fill_outputs=True), Recipe(True, True))

_SAMPLE_S = 0.001
_COLD_START_S = 0.015
"""A first run may lose this much to page faults, waking threads and other processes."""
_HOPELESS = 3.0
_ROUNDS_AND_MARGINS = ((1, 3.0), (3, 1.15), (5, 1.05), (9, 0.0))
"""After so many rounds, a candidate goes on only while within this factor of the leader."""
_TRIAL_BUDGET_S = 0.25

_RACE_SAMPLE_S = 0.002
_FEWEST_ROUNDS, _USUAL_ROUNDS = 3, 21
_RACE_BUDGET_S = 1.5
_HEATS = 4
_LARGEST_TO_COPY = 32 << 20


@dataclass
class _Bench:
    setup: Setup
    reference: Reference
    buffers: Buffers
    anchor: timing.Kernel | None = None
    fastest_s: float = math.inf
    """Stands in for the anchor while a task has none."""

    def load(self, binary: Library, buffers: Buffers | None = None) -> timing.Kernel:
        return (GpuKernel if self.setup.on_gpu else timing.Kernel)(binary, buffers or self.buffers)


_setup: Setup
_bench: _Bench


def set_up(setup: Setup) -> None:
    global _setup, _bench
    _setup = setup
    # The last task's tensors go first, as a GPU may not have room for both.
    with suppress(NameError):
        del _bench
    if not setup.on_gpu:
        start_thread_pool()
    if setup.reference is not None:
        reference = Reference.from_bytes(setup.reference)
        _bench = _Bench(setup, reference, _new_buffers(reference.recipe))
        if setup.anchor is not None:
            _bench.anchor = _bench.load(setup.anchor)
            _bench.anchor.run()


def _new_buffers(recipe: Recipe) -> Buffers:
    return (GpuBuffers if _setup.on_gpu else Buffers)(_setup, recipe)


def compute_reference(request: ReferenceRequest) -> bytes:
    """Find inputs on which the function gives numbers: NaN would match anything unwritten."""
    if _setup.on_gpu:
        start_thread_pool()
    supplied_values.require_repeatable_inputs(_setup)
    best, best_share = None, 0.0
    for recipe in _RECIPES:
        buffers = Buffers(_setup, recipe, request.widened)
        with time_limit(request.limit_s):
            if request.binary is None:
                buffers.take(supplied_values.compute_reference(_setup, buffers.inputs()))
            else:
                timing.Kernel(request.binary, buffers, request.entry).run()
        reference = Reference(recipe, buffers.outputs())
        share = min(float(np.mean(~np.isnan(output))) for output in reference.outputs.values())
        if share > best_share:
            best, best_share = reference, share
        if share == 1:
            break
    if best is None:
        raise ValueError(
            "an output is NaN everywhere, so no result could be checked; "
            "give input_ranges or sample inputs that suit the function"
        )
    return best.to_bytes()


def run_trial(request: TrialRequest) -> TrialReply:
    bench = _bench
    verdicts = []
    # A library that packs has two entries, and users may call either.
    for binary in dict.fromkeys([Library(request.binary.content), request.binary]):
        bench.buffers.reset("output", "inout")
        with time_limit(request.limit_s):
            kernel = bench.load(binary)
            first_s = kernel.run()
        verdicts.append(bench.buffers.check(bench.reference))
    verdict = accuracy.worst_of(verdicts)
    if verdict.relative_error is None or not request.timed:
        return TrialReply(verdict)

    anchor = bench.anchor
    leader_s = anchor.latest_s * request.best_ratio if anchor else bench.fastest_s
    if first_s > min(_HOPELESS * leader_s + _COLD_START_S, math.inf if anchor else _TRIAL_BUDGET_S):
        reply = TrialReply(verdict, [first_s], [anchor.latest_s] if anchor else [])
    else:
        reply = TrialReply(verdict)
        _time_while_promising(kernel, reply, request.best_ratio)
    if request.tolerance.accepts(verdict.relative_error, verdict.absolute_error):
        bench.fastest_s = min(bench.fastest_s, statistics.median(reply.samples_s))
    return reply


def _time_while_promising(kernel: timing.Kernel, reply: TrialReply, best_ratio: float) -> None:
    anchor, deadline = _bench.anchor, time.monotonic() + _TRIAL_BUDGET_S
    if kernel.latest_s < _COLD_START_S:
        # Only to learn how many runs fill a sample.
        kernel.sample(0)
    for rounds, margin in _ROUNDS_AND_MARGINS:
        while len(reply.samples_s) < rounds:
            reply.samples_s.append(kernel.sample(_SAMPLE_S))
            if anchor:
                reply.anchor_samples_s.append(anchor.sample(_SAMPLE_S))
            if time.monotonic() > deadline:
                return
        if ratio := paired_ratio(reply.samples_s, reply.anchor_samples_s):
            behind = ratio / best_ratio
        else:
            behind = statistics.median(reply.samples_s) / _bench.fastest_s
        if behind > margin:
            return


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
    started = time.monotonic()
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
    return RaceReply(samples[: len(request.binaries)], samples[-1] if setup.anchor else [])


def _has_raced(rounds: int, started: float, duration_s: float, share: float) -> bool:
    """Whether this share of the race is over. Slow kernels get fewer rounds."""
    elapsed_s = time.monotonic() - started
    needed = _FEWEST_ROUNDS if elapsed_s > _RACE_BUDGET_S * share else _USUAL_ROUNDS * share
    return rounds >= needed and elapsed_s >= duration_s * share
