"""Moves a job through its phases: references, search, final races, the verdict."""

import logging
from collections.abc import Collection, Sequence
from datetime import datetime, timedelta

from sqlalchemy.orm import Session

from tunefleet.views import JobError, StopReason
from tunefleet_db import batches, jobs, trials
from tunefleet_db.columns import now
from tunefleet_db.models import Batch, Job, Link, Trial

_FEWEST_FINALISTS, _MOST_FINALISTS = 6, 14
_TRIALS_PER_FINALIST = 50
_FINALISTS_BY_RAW_TIME = 3
_PATIENCE = 160
_WORTHWHILE_GAIN = 0.01
_FAILURES_TO_GIVE_UP = 16
_DEFAULT_MAY_WIN_WITHIN = 3.0

log = logging.getLogger(__name__)


def deadline_of(job: Job) -> datetime | None:
    """When the search must stop, if it is running and has a limit in seconds."""
    if job.seconds is None or job.started_at is None or job.stop_reason is not None:
        return None
    return job.started_at + timedelta(seconds=job.seconds)


def advance(session: Session, job_id: str, quiet: Collection[int] = ()) -> None:
    """Make every change that is due. Doing it twice, or on two schedulers, changes nothing.

    The `quiet` links have had no results since the last call, so their trials need no reading.
    """
    job = jobs.find(session, job_id, lock=True)
    if job.finished_at is not None:
        return
    # Read before the links, so that a batch seen as finished has left its marks on them.
    in_flight = list(batches.open_batches(session, job.id))
    for link in job.links:
        if link.id not in quiet or link.error is not None:
            _check_health(session, link, [b for b in in_flight if b.link_id == link.id])
    if job.stop_reason is None:
        job.stop_reason = _stop_reason(session, job, in_flight)
    for link in job.links:
        own = [batch for batch in in_flight if batch.link_id == link.id and not batch.finished_at]
        if link.state in ("searching", "stopped") and job.stop_reason is not None:
            _cancel(session, [batch for batch in own if batch.kind == "trials"])
            if not any(batch.kind == "reference" for batch in own) and link.task.reference_blob:
                _start_race(session, link)
        elif link.state == "racing" and not own:
            link.state = "done"
    if all(link.state in ("done", "failed") for link in job.links):
        _conclude(session, job)
        log.info("the job %s%s", job.state, f": {job.error_message}" if job.error_message else "")


def _check_health(session: Session, link: Link, own: Sequence[Batch]) -> None:
    if link.state not in ("searching", "stopped"):
        return
    if link.error is not None:
        link.state = "failed"
        _cancel(session, own)
    elif link.state == "searching":
        searches = [batch for batch in own if batch.kind == "trials"]
        pending = sum(batch.size for batch in searches)
        finished = link.trials_reserved - pending
        if finished < max(_FAILURES_TO_GIVE_UP, len(link.own_traces)):
            return
        if not (leaders := trials.leaders(session, link, 1)):
            if finished >= _FAILURES_TO_GIVE_UP + len(link.own_traces):
                link.state, link.stop_reason = "stopped", "exhausted"
                _cancel(session, searches)
        elif _has_converged(session, link, leaders[0], pending):
            link.state, link.stop_reason = "stopped", "converged"


def _has_converged(session: Session, link: Link, leader: Trial, pending: int) -> bool:
    """Whether the later half of a long search has gained next to nothing."""
    if (finished := link.trials_reserved - pending) < 2 * _PATIENCE:
        return False
    before = trials.best_before_latest(session, link, pending + finished // 2)
    return before is not None and (leader.anchor_ratio or 0) > before * (1 - _WORTHWHILE_GAIN)


def _stop_reason(session: Session, job: Job, in_flight: Sequence[Batch]) -> StopReason | None:
    if not any(batch.kind == "trials" and not batch.finished_at for batch in in_flight):
        if job.trials_reserved == job.trial_budget:
            return "trials"
        if not any(link.state == "searching" for link in job.links):
            converged = any(link.stop_reason == "converged" for link in job.links)
            return "converged" if converged else "exhausted"
    deadline = deadline_of(job)
    return "seconds" if deadline is not None and now(session) >= deadline else None


def _cancel(session: Session, unwanted: Sequence[Batch]) -> None:
    for batch in unwanted:
        batches.cancel(session, batch.id)


def _start_race(session: Session, link: Link) -> None:
    count = min(_FEWEST_FINALISTS + link.trials_reserved // _TRIALS_PER_FINALIST, _MOST_FINALISTS)
    finalists: list[Trial] = list(trials.leaders(session, link, count))
    if not finalists:
        link.state = "done"
        return
    # On a contended machine ratios mislead too, and the best raw times come from quiet spells.
    quickest = trials.quickest(session, link, _FINALISTS_BY_RAW_TIME)
    finalists += [trial for trial in quickest if trial not in finalists]
    # The anchor's ratio is exact while the others' are lucky, so it may be better than it ranks.
    anchor = trials.anchor_of(session, link.task_id)
    if anchor and anchor not in finalists and link.tolerance.accepts(*anchor.errors):
        finalists.append(anchor)
    default = trials.acceptable_default(session, link)
    slowest_s = max(trial.latency_s or 0 for trial in finalists)
    if default and (default.latency_s or 0) <= _DEFAULT_MAY_WIN_WITHIN * slowest_s:
        finalists.append(default)
    batches.add_race(session, link, finalists)
    link.state = "racing"


def _conclude(session: Session, job: Job) -> None:
    failures, warnings = [], []
    for link in job.links:
        if failure := _failure_of(session, link):
            failures.append(failure)
        elif note := _note_on(session, link):
            warnings.append(note)
    if len(failures) == len(job.links):
        job.stop_reason = job.stop_reason if job.trials_reserved == job.trial_budget else None
        more = f" ({len(failures) - 1} more tasks failed too)" if len(failures) > 1 else ""
        job.warnings = [*job.warnings, *(failure.message for failure in failures[1:])]
        error = JobError(code=failures[0].code, message=failures[0].message + more)
        jobs.end(session, job, "failed", error)
    else:
        job.warnings = [*job.warnings, *(failure.message for failure in failures), *warnings]
        jobs.end(session, job, "succeeded")


def _failure_of(session: Session, link: Link) -> JobError | None:
    if link.state == "failed":
        return JobError(code="task_failed", message=f"{link.name}: {link.error}")
    if link.trials_reserved and not trials.leaders(session, link, 1):
        example = trials.commonest_failure(session, link)
        cause = (
            f"trial {example.id} is typical ({example.outcome}): {example.error}"
            if example
            else "the fastest ones failed when checked again"
        )
        message = f"{link.name}: all {link.trials_reserved} trials failed; {cause}"
        return JobError(code="all_trials_failed", message=message)
    if not trials.standings(session, link):
        default = trials.default_of(session, link.task_id)
        cause = (default and default.error) or "it is outside the job's tolerance"
        message = f"{link.name}: no trial was verified, nor was the function as submitted: {cause}"
        return JobError(code="no_kernel", message=message)
    return None


def _note_on(session: Session, link: Link) -> str | None:
    if link.error is not None:
        return f"{link.name}: its time is not from a final race: {link.error}"
    if not trials.leaders(session, link, 1):
        if link.stop_reason == "exhausted":
            return (
                f"{link.name}: it offers nothing to schedule, so it is kept as submitted; "
                "put its loop bodies in T.sblock"
            )
        return f"{link.name}: the budget ended before its first trial, so it is kept as submitted"
    default = trials.default_of(session, link.task_id)
    if default is not None and default.outcome != "ok":
        return f"{link.name}: the function as submitted has no time, as it {default.error}"
    return None
