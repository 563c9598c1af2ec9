"""The final race: fresh runs of the finalists, side by side, from which the figures come."""

import statistics
from dataclasses import replace

from tunefleet.core.measurements import Measured, Placing
from tunefleet.protocol.children import Fault
from tunefleet_workers import faults
from tunefleet_workers.measure.device import Device
from tunefleet_workers.measure.messages import RaceRequest, TrialRequest

_SECONDS_PER_TRIAL = 0.02
_LONGEST_RACE_S = 6.0


def duration_after(trials: int) -> float:
    """A longer search leaves closer finalists, and can afford to tell them apart."""
    return min(trials * _SECONDS_PER_TRIAL, _LONGEST_RACE_S)


def run_race(
    device: Device, finalists: dict[int, TrialRequest], seed: int, duration_s: float
) -> list[Placing]:
    checked = []
    for trial_id, request in finalists.items():
        device.forget_scratch(request.binary)
        checked.append(device.measure(trial_id, replace(request, timed=False)))
    verified = [result for result in checked if result.outcome == "ok"]
    placings = [Placing(result) for result in checked if result.outcome != "ok"]
    if not verified:
        return placings
    limit_s = finalists[verified[0].trial_id].limit_s
    try:
        binaries = [finalists[result.trial_id].binary for result in verified]
        reply = device.race(RaceRequest(binaries, seed, duration_s), limit_s)
    except Fault as fault:
        if len(verified) == 1:
            failure = Measured(verified[0].trial_id, *faults.while_running(fault, limit_s))
            return [*placings, Placing(failure)]
        # One of them faults only now and then. Racing them apart shows which.
        alone = ({result.trial_id: finalists[result.trial_id]} for result in verified)
        return [
            *placings,
            *(placing for one in alone for placing in run_race(device, one, seed, 0)),
        ]
    for result, samples in zip(verified, reply.samples_s, strict=True):
        result.samples_s, result.anchor_samples_s = samples, reply.anchor_samples_s
    return [*placings, *place(verified)]


def place(results: list[Measured]) -> list[Placing]:
    """Compare within each round, so that a slow spell counts against nobody."""
    paces = [
        statistics.median(times) for times in zip(*(r.samples_s for r in results), strict=True)
    ]
    placings = []
    for result in results:
        relative = [sample / pace for sample, pace in zip(result.samples_s, paces, strict=True)]
        lower, middle, upper = statistics.quantiles(result.samples_s, method="inclusive")
        latency_s = statistics.median(relative) * statistics.median(paces)
        placings.append(Placing(result, latency_s, (upper - lower) / middle))
    return placings
