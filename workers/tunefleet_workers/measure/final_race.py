"""The final race: fresh runs of the finalists, side by side, from which the figures come."""

import statistics
from collections.abc import Mapping
from dataclasses import replace

from tunefleet.core.measurements import Measured, Placing, Race
from tunefleet.protocol.children import Fault
from tunefleet_workers import faults
from tunefleet_workers.measure.device import Device
from tunefleet_workers.measure.messages import RaceReply, RaceRequest, TrialRequest

_SECONDS_PER_TRIAL = 0.005
_LONGEST_RACE_S = 6.0
_ATTEMPTS = 3
_DRIFT_AT_MOST = 3.0
_SPREAD_AT_MOST = 1.0


def duration_after(trials: int) -> float:
    """A longer search leaves closer finalists, and can afford to tell them apart."""
    return min(trials * _SECONDS_PER_TRIAL, _LONGEST_RACE_S)


def run_race(
    device: Device,
    finalists: dict[int, TrialRequest],
    known_s: Mapping[int, float],
    seed: int,
    duration_s: float,
) -> Race:
    """`known_s` has the time that each took when it was first measured."""
    checked = []
    for trial_id, request in finalists.items():
        device.forget_scratch(request.binary)
        checked.append(device.measure(trial_id, replace(request, timed=False)))
    verified = [result for result in checked if result.outcome == "ok"]
    failed = [Placing(result) for result in checked if result.outcome != "ok"]
    if not verified:
        return Race(failed)

    limit_s = finalists[verified[0].trial_id].limit_s
    binaries = [finalists[result.trial_id].binary for result in verified]
    attempts: list[Race] = []
    try:
        while len(attempts) < _ATTEMPTS and all(each.is_disturbed for each in attempts):
            reply = device.race(RaceRequest(binaries, seed + len(attempts), duration_s), limit_s)
            attempts.append(_judge(verified, reply, known_s))
    except Fault as fault:
        if len(verified) == 1:
            failure = Measured(verified[0].trial_id, *faults.while_running(fault, limit_s))
            return Race([*failed, Placing(failure)])
        # One of them faults only now and then. Racing them apart shows which.
        alone = ({result.trial_id: finalists[result.trial_id]} for result in verified)
        apart = [run_race(device, one, known_s, seed, 0) for one in alone]
        return Race(
            [*failed, *(placing for each in apart for placing in each.placings)],
            any(each.is_disturbed for each in apart),
            any(each.is_spoilt for each in apart),
        )
    best = min(
        attempts,
        key=lambda each: (each.is_spoilt, each.is_disturbed, _winner(each.placings).latency_s),
    )
    return replace(best, placings=[*failed, *best.placings])


def _judge(verified: list[Measured], reply: RaceReply, known_s: Mapping[int, float]) -> Race:
    """Busy cores can stall a parallel kernel a thousandfold, and hardly slow a serial one."""
    placings = place(
        [
            replace(result, samples_s=samples, anchor_samples_s=reply.anchor_samples_s)
            for result, samples in zip(verified, reply.samples_s, strict=True)
        ]
    )
    favourite = min(placings, key=lambda placing: known_s[placing.measured.trial_id])
    has_stalled = (favourite.latency_s or 0) > _DRIFT_AT_MOST * known_s[favourite.measured.trial_id]
    is_spoilt = has_stalled or (_winner(placings).spread or 0) > _SPREAD_AT_MOST
    return Race(placings, is_spoilt or reply.is_busy, is_spoilt)


def _winner(placings: list[Placing]) -> Placing:
    return min(placings, key=lambda placing: placing.latency_s or 0)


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
