"""Verifies, times and races one task's candidates, as a measure worker would."""

import math
import time
from dataclasses import replace

from tunefleet.core.conditions import Tolerance
from tunefleet.core.libraries import Library
from tunefleet.protocol.spec import JobSpec, ToleranceSpec
from tunefleet.search.rounds import Entrant, TaskResults
from tunefleet_workers.measure import baseline, final_race
from tunefleet_workers.measure.device import Device
from tunefleet_workers.measure.messages import TrialRequest
from tunefleet_workers.packs.rounds.cargo import PackedTask

_FINALISTS, _BINARIES_KEPT = 4, 8
_RACES_SHARE, _RACES_LEAST_S = 0.15, 1.0
_DEFAULTS_SHARE = 0.1
_MAY_WIN_WITHIN = 3.0


class TaskRound:
    """`results` is whole at every moment, since the time may run out at any."""

    def __init__(self, task: PackedTask, spec: JobSpec, device: Device) -> None:
        self._task, self._spec, self._device = task, spec, device
        self._results = TaskResults(subject=task.subject, anchor_key=task.anchor_key)
        self._results.error = "the round's time ran out before its reference; give more --seconds"

    @property
    def results(self) -> TaskResults:
        found = self._results.model_copy(deep=True)
        by_clock = sorted(self._verified(), key=lambda n: self._seconds(n))
        raced = (placing.measured.trial_id for placing in found.race.placings)
        kept = {0, *by_clock[:_BINARIES_KEPT], *self._leaders()[:_BINARIES_KEPT], *raced}
        for position, entrant in enumerate(found.entrants):
            entrant.binary = entrant.binary if position in kept else None
        return found

    def run(self, deadline: float) -> None:
        left_s = deadline - time.monotonic()
        if not self._establish(max(1, _DEFAULTS_SHARE * left_s)):
            return
        entrants, best_ratio = self._results.entrants, math.inf
        entrants += [each for each in self._task.candidates if each.binary is None]
        deadline -= max(_RACES_LEAST_S, _RACES_SHARE * left_s)
        for each in (each for each in self._task.candidates if each.binary):
            if time.monotonic() > deadline and self._verified():
                break
            request = replace(self._request(each), best_ratio=min(1, best_ratio))
            each.measured = measured = self._device.measure(len(entrants), request)
            entrants.append(each)
            if measured.outcome == "ok":
                best_ratio = min(best_ratio, measured.anchor_ratio or math.inf)
        self._race()

    def _establish(self, spare_s: float) -> bool:
        task, results = self._task, self._results
        if task.default.binary is None:
            cause = task.default.measured and task.default.measured.error
            results.error = f"the function as submitted does not build: {cause}"
            return False
        libraries = _library(task.default), task.reference
        found = baseline.establish(
            self._device, task.setup, 0, *libraries, self._spec.run_timeout_s, spare_s
        )
        if found.reference is None:
            results.error = f"the function as submitted cannot be checked: {found.default.error}"
            return False
        task.default.measured = found.default
        results.entrants, results.default_rtol, results.error = [task.default], found.rtol, None
        if task.anchor is not None:
            self._device.load(replace(task.setup, reference=found.reference, anchor=task.anchor))
        return True

    def _race(self) -> None:
        entrants, finalists = self._results.entrants, self._leaders()[:_FINALISTS]
        known_s = {n: self._seconds(n) for n in finalists}
        if self._seconds(0) <= _MAY_WIN_WITHIN * min(known_s.values(), default=0):
            known_s[0] = self._seconds(0)
        for holder in self._task.holders:
            known_s[len(entrants)] = math.inf
            entrants.append(holder)
        if requests := {n: self._request(entrants[n]) for n in known_s}:
            self._results.race = final_race.run_race(self._device, requests, known_s, 0, 0)

    def _verified(self) -> list[int]:
        """Without the default."""
        positions = range(1, len(self._results.entrants))
        return [n for n in positions if self._seconds(n) < math.inf]

    def _leaders(self) -> list[int]:
        def figure(position: int) -> float:
            measured = self._results.entrants[position].measured
            return (measured and measured.anchor_ratio) or self._seconds(position)

        return sorted(self._verified(), key=figure)

    def _seconds(self, position: int) -> float:
        measured = self._results.entrants[position].measured
        return (measured and measured.outcome == "ok" and measured.latency_s) or math.inf

    def _request(self, entrant: Entrant) -> TrialRequest:
        asked = self._spec.tolerance or ToleranceSpec()
        rtol = self._results.default_rtol if asked.rtol is None else asked.rtol
        tolerance = Tolerance(rtol=rtol or 0, atol=asked.atol)
        return TrialRequest(_library(entrant), self._spec.run_timeout_s, tolerance)


def _library(entrant: Entrant) -> Library:
    return Library(entrant.binary or b"", entrant.packed)
