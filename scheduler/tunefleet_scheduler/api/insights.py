"""How a job went, reduced to what a plot can show, so that a long one is as quick to draw."""

import re
from typing import Any

import numpy as np
from sqlalchemy.orm import Session

from tunefleet.core.ranking import anchors_time
from tunefleet.protocol.views import FailureGroup, JobSummary, TaskProgress
from tunefleet_db.queries import histories, tallies
from tunefleet_db.tables import Job, Link

_COLUMNS, _ROWS = 130, 40
"""Dots nearer than one of these cells would cover each other."""
_ALL_DOTS_UP_TO = 2000
_FEWEST_TO_CORRELATE = 8
_GROUPS_SHOWN = 20

Array = np.ndarray[Any, np.dtype[Any]]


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
    started = (link.job.started_at or link.job.created_at).timestamp()
    rows = np.array(histories.timeline(session, link), float).reshape(-1, 4)
    ended, ratios, predicted_s, clock_s = rows.T
    scale = anchors_time(
        zip(clock_s[ratios > 0].tolist(), ratios[ratios > 0].tolist(), strict=True)
    )
    at_s, latencies_s = (ended - started).round(2), ratios * scale
    is_timed, has_failed = latencies_s > 0, ratios < 0
    timed = np.column_stack([at_s, latencies_s])[is_timed]
    timed = timed[np.argsort(timed[:, 0], kind="stable")]
    best_before = np.minimum.accumulate(np.append(np.inf, timed[:, 1]))[:-1]
    failed = np.column_stack([at_s, np.ones_like(at_s)])[has_failed]
    predictions = np.column_stack([predicted_s, latencies_s])[is_timed & (predicted_s > 0)]
    return TaskProgress(
        task=link.name,
        trials=len(timed) + len(failed),
        timed=_visible(timed).tolist(),
        best=timed[timed[:, 1] < best_before].tolist(),
        failed_at_s=_visible(failed)[:, 0].tolist(),
        predictions=_visible(predictions, x_is_time=False).tolist(),
        rank_correlation=_rank_correlation(predictions),
    )


def _visible(dots: Array, x_is_time: bool = True) -> Array:
    """One for each cell that has any. Latencies are plotted by their logarithms."""
    if len(dots) <= _ALL_DOTS_UP_TO:
        return dots
    columns = _cells(dots[:, 0], _COLUMNS) if x_is_time else _cells(np.log(dots[:, 0]), _ROWS)
    cells = columns * (_ROWS + 1) + _cells(np.log(dots[:, 1]), _ROWS)
    # A cell's first would put the dots in stripes.
    shuffled = np.random.default_rng(0).permutation(len(dots))
    return dots[shuffled[np.unique(cells[shuffled], return_index=True)[1]]]


def _cells(values: Array, count: int) -> Array:
    scaled: Array = (values - values.min()) * count / (np.ptp(values) or 1)
    return scaled.astype(int)


def _rank_correlation(pairs: Array) -> float | None:
    if len(pairs) < _FEWEST_TO_CORRELATE or not np.ptp(pairs, axis=0).all():
        return None
    ranks = [np.searchsorted(np.sort(values), values) for values in pairs.T]
    return float(np.corrcoef(ranks)[0, 1])
