"""How a job went, reduced to what a plot can show, so that a long one is as quick to draw."""

import math
import re
import statistics
from collections.abc import Sequence

from sqlalchemy.orm import Session

from tunefleet.views import FailureGroup, JobSummary, TaskProgress
from tunefleet_db import histories, tallies, trials
from tunefleet_db.models import Job, Link

_COLUMNS, _ROWS = 160, 60
"""Dots nearer than one of these cells would cover each other."""
_ALL_DOTS_UP_TO = 2000
_FEWEST_TO_CORRELATE = 8
_GROUPS_SHOWN = 20

Dot = tuple[float, float]


def summary_of(session: Session, job: Job) -> JobSummary:
    groups: dict[tuple[str, str], FailureGroup] = {}
    for outcome, count, example in histories.failures(session, job.id):
        cause = re.sub(r"[-\d.,e+]*\d", "N", example)[: histories.CAUSE_CHARACTERS // 2]
        group = FailureGroup(outcome=outcome, count=0, example=example)
        groups.setdefault((outcome, cause), group).count += count
    return JobSummary(
        stages_s=tallies.of_job(session, job.id),
        failures=sorted(groups.values(), key=lambda group: -group.count)[:_GROUPS_SHOWN],
    )


def progress_of(session: Session, link: Link) -> TaskProgress:
    anchor = trials.anchor_of(session, link.task_id)
    scale = (anchor and anchor.latency_s) or 0
    started_at = link.job.started_at or link.job.created_at
    timed, failed, predictions = list[Dot](), list[Dot](), list[Dot]()
    for finished_at, is_ok, ratio, predicted_s in histories.timeline(session, link):
        at_s = (finished_at - started_at).total_seconds()
        if not is_ok:
            failed.append((at_s, 1))
        elif ratio and scale:
            timed.append((at_s, ratio * scale))
            if predicted_s:
                predictions.append((predicted_s, ratio * scale))
    timed.sort()
    best: list[Dot] = []
    for dot in timed:
        if not best or dot[1] < best[-1][1]:
            best.append(dot)
    return TaskProgress(
        task=link.name,
        trials=len(timed) + len(failed),
        timed=_visible(timed),
        best=best,
        failed_at_s=[at_s for at_s, _ in _visible(failed)],
        predictions=_visible(predictions, x_is_time=False),
        rank_correlation=_rank_correlation(predictions),
    )


def _visible(dots: list[Dot], x_is_time: bool = True) -> list[Dot]:
    """One for each cell that has any. Latencies are plotted by their logarithms."""
    if len(dots) <= _ALL_DOTS_UP_TO:
        return dots
    xs = [x if x_is_time else math.log(x) for x, _ in dots]
    cells = zip(_cells(xs, _COLUMNS), _cells([math.log(y) for _, y in dots], _ROWS), strict=True)
    return list(dict(zip(cells, dots, strict=True)).values())


def _cells(values: Sequence[float], count: int) -> list[int]:
    lowest = min(values)
    size = (max(values) - lowest) / count or 1
    return [int((value - lowest) / size) for value in values]


def _rank_correlation(pairs: list[Dot]) -> float | None:
    sample = pairs[:: max(1, len(pairs) // _ALL_DOTS_UP_TO)]
    if len(sample) < _FEWEST_TO_CORRELATE:
        return None

    def ranks(values: Sequence[float]) -> list[int]:
        place = {value: n for n, value in enumerate(sorted(values))}
        return [place[value] for value in values]

    predicted, measured = map(ranks, zip(*sample, strict=True))
    if len(set(predicted)) == 1 or len(set(measured)) == 1:
        return None
    return statistics.correlation(predicted, measured)
