"""Verifies and times a batch of trials, and stores the results as they come."""

import math
import time
from collections import Counter
from dataclasses import replace
from functools import partial
from typing import Any

from tunefleet.core.measurements import Measured
from tunefleet.errors import BoardLost
from tunefleet.protocol.queues import BatchMessage
from tunefleet.service import logs
from tunefleet_db.queries import interim_results, results
from tunefleet_workers import faults
from tunefleet_workers.lease import Lease
from tunefleet_workers.measure.messages import TrialRequest
from tunefleet_workers.measure.station import Assignment, Station

_WRITE_INTERVAL_S = 1.0
"""The most measuring that a crash can cost."""


def measure_trials(work: Assignment, station: Station, lease: Lease, message: BatchMessage) -> str:
    finished: list[Measured] = []
    station.load(work)
    while work.requests:
        measured = _measure_for_a_while(station, work.requests, finished)
        station.before_storing(measured)
        _store(work, station, lease, measured)
        for result in measured:
            faults.log_outcome(result.trial_id, result.outcome, result.error)
            del work.requests[result.trial_id]
        finished += measured
        if work.requests and work.setup.anchor is None:
            # That write may choose one.
            lease.catch_up()
            work = station.fetch(message)
    logs.add(trials=[result.trial_id for result in finished])
    return _summarise(finished)


def _store(work: Assignment, station: Station, lease: Lease, measured: list[Measured]) -> None:
    found: dict[str, Any] = {"device_id": station.device_id, "results": measured}
    is_interim = len(measured) < len(work.requests) and not station.database.is_sqlite
    if is_interim and interim_results.suits(measured):
        lease.renew_behind(partial(interim_results.record, class_name=work.class_name, **found))
    else:
        lease.write_behind(partial(results.record_trials, **found))


def _measure_for_a_while(
    station: Station, requests: dict[int, TrialRequest], earlier: list[Measured]
) -> list[Measured]:
    measured, deadline = list[Measured](), time.monotonic() + _WRITE_INTERVAL_S
    best_ratio = min(map(_ratio_if_right, earlier), default=math.inf)
    for trial_id, request in requests.items():
        best_ratio = min(best_ratio, request.best_ratio)
        try:
            result = station.device.measure(trial_id, replace(request, best_ratio=best_ratio))
        except BoardLost as lost:
            # If it were tried again, a kernel that takes its board down would do so for ever.
            return [*measured, Measured(trial_id, "run_error", f"while running: {lost}")]
        best_ratio = min(best_ratio, _ratio_if_right(result))
        measured.append(result)
        if time.monotonic() > deadline:
            break
    return measured


def _ratio_if_right(result: Measured) -> float:
    return (result.outcome == "ok" and result.anchor_ratio) or math.inf


def _summarise(finished: list[Measured]) -> str:
    outcomes = Counter(result.outcome for result in finished)
    counts = ", ".join(f"{count} {outcome}" for outcome, count in outcomes.items())
    times = [result.latency_s for result in finished if result.outcome == "ok" and result.latency_s]
    return f"{counts}; fastest {min(times) * 1e6:,.1f} µs" if times else counts
