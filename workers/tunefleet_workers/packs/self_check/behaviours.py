"""What a device must do, each tried through the measure worker's own code."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from tunefleet.core.conditions import Conditions, Tolerance
from tunefleet.core.measurements import Measured, Outcome
from tunefleet.service.children.handle import Child
from tunefleet_workers.measure import baseline, final_race, messages
from tunefleet_workers.measure.device import Device
from tunefleet_workers.measure.messages import Setup, TrialRequest
from tunefleet_workers.packs.self_check.suite import Case, Suite

Behaviour = tuple[str, Callable[[], str]]
"""Its name, and a function that says what it saw or raises."""

_LIMIT_S, _HANG_LIMIT_S = 60.0, 2.0
_SLOWER_AT_LEAST = 10
_FAILURES: dict[str, tuple[str, Outcome]] = {
    "wrong": ("one wrong value is caught", "wrong_result"),
    "unwritten": ("one unwritten value is caught", "wrong_result"),
    "overwriting": ("an overwritten input is caught", "wrong_result"),
    "faulting": ("a fault costs one trial, and the runner is replaced", "run_error"),
    "hanging": ("a hang costs one trial, and the runner is replaced", "run_timeout"),
}


class Unexpected(Exception):
    pass


class Behaviours:
    def __init__(self, suite: Suite, runner: Child, is_gpu: bool) -> None:
        self._suite = suite
        self._runner = runner
        self._device = Device(runner, is_gpu)
        self._baselines: dict[str, baseline.Baseline] = {}

    def __iter__(self) -> Iterator[Behaviour]:
        yield "the device passes its health check", self._health
        for case in self._suite.workloads:
            yield f"{case.name} is verified and timed", partial(self._workload, case)
        yield "the runner is kept between trials", self._kept
        yield "a timing waits for its kernel", self._waits
        yield "caches can be flushed between runs", self._flush
        for name, (behaviour, outcome) in _FAILURES.items():
            yield behaviour, partial(self._failure, name, outcome)
        yield "the final race ranks the right kernels only", self._race

    def _health(self) -> str:
        step = messages.CHECK_GPU_HEALTH if self._device.is_gpu else messages.CHECK_HEALTH
        with self._runner:
            self._runner.run(step, None, _LIMIT_S)
        return ""

    def _workload(self, case: Case) -> str:
        if not case.candidates:
            raise Unexpected("the pack has no candidate for it")
        default = self._load(case).default
        results = [self._measure(case, name) for name in case.candidates]
        best_s = min(result.latency_s or 0 for result in results)
        return (
            f"default {_duration(default.latency_s)}; best of {len(results)} {_duration(best_s)}, "
            f"{case.signature.flop_count / best_s / 1e9:,.1f} GFLOP/s"
        )

    def _kept(self) -> str:
        self._load(case := self._suite.misbehaving)
        pids = set()
        for _ in range(3):
            self._measure(case, "right")
            pids.add(self._runner.pid)
        if len(pids) > 1 or None in pids:
            raise Unexpected(f"three trials ran in the processes {pids}")
        return ""

    def _waits(self) -> str:
        self._load(case := self._suite.misbehaving)
        quick_s, started = self._measure(case, "right").latency_s or 0, time.monotonic()
        slow_s = self._measure(case, "slow").latency_s or 0
        seen = f"a quick kernel took {_duration(quick_s)}, and a slow one {_duration(slow_s)}"
        if not _SLOWER_AT_LEAST * quick_s < slow_s < time.monotonic() - started:
            raise Unexpected(seen)
        return seen

    def _flush(self) -> str:
        case, times = self._suite.workloads[0], []
        for flush_cache in (False, True):
            self._load(case, flush_cache)
            times.append(_duration(self._measure(case, next(iter(case.candidates))).latency_s))
        return f"{times[0]} warm, {times[1]} cold"

    def _failure(self, name: str, outcome: Outcome) -> str:
        self._load(case := self._suite.misbehaving)
        self._measure(case, "right")
        before = self._runner.pid
        limit_s = _HANG_LIMIT_S if outcome == "run_timeout" else _LIMIT_S
        error = self._measure(case, name, outcome, limit_s).error or ""
        self._measure(case, "right")
        if self._runner.pid == before:
            raise Unexpected("the next trial ran in the same process")
        return error.splitlines()[0]

    def _race(self) -> str:
        self._load(case := self._suite.misbehaving)
        names = ["slow", "wrong", "right"]
        finalists = {number: self._request(case, name) for number, name in enumerate(names)}
        known_s = dict.fromkeys(finalists, math.inf)
        placings = final_race.run_race(self._device, finalists, known_s, 0, duration_s=0).placings
        timed = sorted((p.latency_s, p.measured.trial_id) for p in placings if p.latency_s)
        if (ranked := [names[number] for _, number in timed]) != ["right", "slow"]:
            raise Unexpected(f"it ranked {ranked}")
        return ""

    def _load(self, case: Case, flush_cache: bool = False) -> baseline.Baseline:
        setup = Setup(case.signature, Conditions(flush_cache=flush_cache), None, None)
        if case.name not in self._baselines:
            found = baseline.establish(
                self._device, setup, 0, case.default, case.reference, _LIMIT_S
            )
            _expect(found.default, "ok", "the default")
            self._baselines[case.name] = found
        self._device.load(replace(setup, reference=self._baselines[case.name].reference))
        return self._baselines[case.name]

    def _request(self, case: Case, name: str, limit_s: float = _LIMIT_S) -> TrialRequest:
        tolerance = Tolerance(rtol=self._baselines[case.name].rtol)
        return TrialRequest(case.candidates[name], limit_s, tolerance)

    def _measure(
        self, case: Case, name: str, outcome: Outcome = "ok", limit_s: float = _LIMIT_S
    ) -> Measured:
        result = self._device.measure(0, self._request(case, name, limit_s))
        _expect(result, outcome, f"'{name}'")
        return result


def _expect(result: Measured, outcome: Outcome, label: str) -> None:
    if result.outcome != outcome:
        cause = f": {result.error}" if result.error else ""
        raise Unexpected(f"{label} ended as {result.outcome}, not {outcome}{cause}")


def _duration(seconds: float | None) -> str:
    return f"{(seconds or 0) * 1e6:,.2f} µs"
