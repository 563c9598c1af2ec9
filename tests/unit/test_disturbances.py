"""Timings on a device that other work disturbs, with the times made up."""

import itertools
import os
import subprocess
import sys
import time

import pytest

from tunefleet.core.conditions import Tolerance
from tunefleet.core.libraries import Library
from tunefleet.core.measurements import Measured
from tunefleet_workers.measure import final_race
from tunefleet_workers.measure.messages import RaceReply, TrialRequest
from tunefleet_workers.measure.model_check import timing
from tunefleet_workers.measure.runner import contention, pairing


class Scripted:
    """Takes these times, and then the last one for ever."""

    def __init__(self, *times):
        self._times = itertools.chain(times, itertools.repeat(times[-1]))

    def sample(self, _):
        return next(self._times)


@pytest.mark.parametrize(
    ("own", "anchor", "ratio"),
    [
        ([2.0], [84.0, 1.0], 2.0),
        ([2.0], [2.9, 1.0], 2.0),
        ([2.0], [84.0], 2.0),
        ([0.1, 0.9], [1.0], 0.9),
        ([0.5], [1.0, 1.0, 2.9], 0.5),
        ([1.0], [2.0], 0.5),
    ],
    ids=["stalled once", "slowed once", "always stalled", "lucky", "slowed when fresh", "drift"],
)
def test_no_disturbance_makes_a_candidate_look_faster(monkeypatch, own, anchor, ratio):
    # As after a stall, there is time for only one round.
    monkeypatch.setattr(pairing, "TRIAL_BUDGET_S", -1)
    samples = pairing.time_candidate(Scripted(*own), pairing.Anchor(Scripted(*anchor), 1.0), 1.0)
    assert samples.figure == ratio


class RacingDevice:
    def __init__(self, *replies):
        self.replies = list(replies)

    def forget_scratch(self, binary):
        pass

    def measure(self, trial_id, request):
        return Measured(trial_id, "ok", None, 0, 0)

    def race(self, request, limit_s):
        return self.replies.pop(0)


QUIET = RaceReply([[1.0] * 5, [1.8] * 5], [])
BUSY = RaceReply([[1.5] * 5, [2.0] * 5], [], is_busy=True)
STALLED = RaceReply([[800.0] * 5, [1.8] * 5], [])
ERRATIC = RaceReply([[1.0, 1.0, 2.0, 900.0, 900.0], [2.0, 2.0, 4.0, 1800.0, 1800.0]], [])


@pytest.mark.parametrize(
    ("replies", "first_s", "is_disturbed", "is_spoilt"),
    [
        ([QUIET], 1.0, False, False),
        ([STALLED, ERRATIC, QUIET], 1.0, False, False),
        ([BUSY, QUIET], 1.0, False, False),
        ([STALLED, BUSY, ERRATIC], 1.5, True, False),
        ([STALLED] * 3, 800.0, True, True),
    ],
)
def test_a_disturbed_race_is_repeated(replies, first_s, is_disturbed, is_spoilt):
    device, request = RacingDevice(*replies), TrialRequest(Library(b""), 1, Tolerance(rtol=0))
    race = final_race.run_race(device, {1: request, 2: request}, {1: 1.0, 2: 2.0}, 0, 0)
    assert race.placings[0].latency_s == pytest.approx(first_s)
    assert (race.is_disturbed, race.is_spoilt, device.replies) == (is_disturbed, is_spoilt, [])


@pytest.mark.parametrize(("shares", "is_disturbed"), [([0.5, 0.0], False), ([0.5] * 3, True)])
def test_a_disturbed_model_timing_is_repeated(monkeypatch, shares, is_disturbed):
    shares = list(shares)
    monkeypatch.setattr(contention.Contention, "share", lambda _: shares.pop(0))
    assert timing.time_both(lambda: 1.0, lambda: 2.0, 1) == (1.0, 2.0, is_disturbed)
    assert shares == []


def test_a_core_that_other_programs_want_is_found_busy():
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    spinning = [sys.executable, "-Sc", "print(flush=True)\nwhile True: pass"]
    others = [subprocess.Popen(spinning, stdout=subprocess.PIPE) for _ in range(3)]
    try:
        for other in others:
            other.stdout.readline()
        meter, until = contention.Contention(), time.thread_time() + 0.1
        while time.thread_time() < until:
            pass
        assert meter.share() > contention.BUSY_ABOVE
    finally:
        os.sched_setaffinity(0, cores)
        for other in others:
            other.kill()
            other.communicate()
