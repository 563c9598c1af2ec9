"""Moves a job through its phases: references, search, final races, the verdict."""

import logging
from collections.abc import Collection, Sequence
from datetime import datetime, timedelta

from sqlalchemy.orm import Session

from tunefleet.protocol.views import JobError, StopReason
from tunefleet_db.columns import now
from tunefleet_db.queries import batches, jobs, standings, trials
from tunefleet_db.tables import Batch, Job, Link, Trial
from tunefleet_scheduler.kinds import kind_of
from tunefleet_scheduler.kinds.interface import JobKind

_FEWEST_FINALISTS, _MOST_FINALISTS = 6, 14
_TRIALS_PER_FINALIST = 50
_FINALISTS_BY_RAW_TIME = 3
_PATIENCE, _PATIENCE_AT_THE_LIMIT = 160, 24
_AT_THE_LIMIT = 0.95
_WORTHWHILE_GAIN = 0.01
_FAILURES_TO_GIVE_UP = 16
_MAY_WIN_WITHIN = 3.0
_HOLDERS = 3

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
    if job.checking:
        if not in_flight:
            _end_check(session, job)
        return
    jobs.attach_links(job, job.links)
    kind = kind_of(job)
    for link in job.links:
        if link.id not in quiet or link.error is not None:
            _check_health(session, link, _own_batches(link, in_flight))
    if job.stop_reason is None:
        job.stop_reason = _stop_reason(session, job, in_flight)
    if job.stop_reason is not None:
        _end_searches(session, job, kind, in_flight)
    kind.prepare(session)
    if job.finished_at is None and all(link.state in ("done", "failed") for link in job.links):
        kind.finish(session)
    if job.finished_at is not None:
        log.info("the job %s%s", job.state, f": {job.error_message}" if job.error_message else "")


def _own_batches(link: Link, in_flight: Sequence[Batch]) -> list[Batch]:
    """A link may also carry a model's library, which is the whole job's."""
    return [
        b for b in in_flight if b.link_id == link.id and b.kind != "export" and not b.finished_at
    ]


def _end_check(session: Session, job: Job) -> None:
    job.checking = False
    if (error := job.carrier.error) is not None:
        jobs.end(session, job, "failed", JobError(code="plugin_failed", message=error))
        log.info("the job's plugins failed their check")


def _end_searches(session: Session, job: Job, kind: JobKind, in_flight: Sequence[Batch]) -> None:
    for link in job.links:
        own = _own_batches(link, in_flight)
        if link.state == "racing" and not own:
            link.state = "done"
        if link.state not in ("searching", "stopped"):
            continue
        if kind.skips_race(session, link):
            _cancel(session, own)
            link.state = "done"
            continue
        searches = sorted((batch for batch in own if batch.kind == "trials"), key=lambda b: b.id)
        # However short its budget, a link with nothing tuned waits for its oldest batch.
        kept = searches[: bool(searches) and not _has_a_tuned_kernel(session, link)]
        _cancel(session, searches[len(kept) :])
        if link.task.reference_blob and not (kept or any(b.kind == "reference" for b in own)):
            _start_race(session, link, kind.race_divisor(link))
        else:
            link.state = "stopped"


def _has_a_tuned_kernel(session: Session, link: Link) -> bool:
    return any(each.trial.origin != "default" for each in standings.of_link(session, link))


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
        if finished == link.trial_budget:
            link.state, link.stop_reason = "stopped", "trials"
            return
        if finished < max(_FAILURES_TO_GIVE_UP, len(link.own_traces)):
            return
        if not (leaders := trials.leaders(session, link, 1)):
            if finished >= _FAILURES_TO_GIVE_UP + len(link.own_traces):
                link.state, link.stop_reason = "stopped", "exhausted"
                _cancel(session, searches)
        elif _has_converged(session, link, leaders[0], pending):
            link.state, link.stop_reason = "stopped", "converged"


def _has_converged(session: Session, link: Link, leader: Trial, pending: int) -> bool:
    """Whether the later half of a long search has gained next to nothing.

    That half must well outnumber the trials in flight, or it was chosen blind to the earlier one.
    At the device's limit a short search will do. The limit alone will not, as machines drift.
    """
    limit = link.task.limit
    is_at_limit = limit and leader.latency_s and limit.share_in(leader.latency_s) >= _AT_THE_LIMIT
    needed = max(_PATIENCE_AT_THE_LIMIT, pending) if is_at_limit else max(_PATIENCE, 2 * pending)
    if (finished := link.trials_reserved - pending) < 2 * needed:
        return False
    before = trials.best_before_latest(session, link, pending + finished // 2)
    return before is not None and (leader.anchor_ratio or 0) > before * (1 - _WORTHWHILE_GAIN)


def _stop_reason(session: Session, job: Job, in_flight: Sequence[Batch]) -> StopReason | None:
    if not any(batch.kind == "trials" and not batch.finished_at for batch in in_flight):
        if job.trials_reserved == job.trial_budget:
            return "trials"
        if not any(link.state == "searching" for link in job.links):
            reasons = {link.stop_reason for link in job.links}
            if reasons == {"trials"}:
                return "trials"
            return "converged" if "converged" in reasons else "exhausted"
    deadline = deadline_of(job)
    return "seconds" if deadline is not None and now(session) >= deadline else None


def _cancel(session: Session, unwanted: Sequence[Batch]) -> None:
    batches.cancel(session, *(batch.id for batch in unwanted))


def _start_race(session: Session, link: Link, divisor: int) -> None:
    count = min(_FEWEST_FINALISTS + link.trials_reserved // _TRIALS_PER_FINALIST, _MOST_FINALISTS)
    finalists: list[Trial] = list(trials.leaders(session, link, count // divisor))
    if not finalists:
        link.state = "done"
        return
    # Earlier winners defend their places, so that the next one has beaten them all.
    terms = standings.Terms.of(link.job, weakly_verified=True)
    holders = standings.raced_of(session, [link.task_id], terms)[link.task_id][:_HOLDERS]
    finalists += [
        s.trial
        for s in holders
        if s.trial not in finalists and s.latency_s <= _MAY_WIN_WITHIN * holders[0].latency_s
    ]
    # On a contended machine ratios mislead too, and the best raw times come from quiet spells.
    quickest = trials.quickest(session, link, _FINALISTS_BY_RAW_TIME // divisor)
    finalists += [trial for trial in quickest if trial not in finalists]
    # The anchor's ratio is exact while the others' are lucky, so it may be better than it ranks.
    if (anchor := trials.accepted_anchor(session, link)) and anchor not in finalists:
        finalists.append(anchor)
    default = trials.acceptable_default(session, link)
    slowest_s = max(trial.latency_s or 0 for trial in finalists)
    if (
        default
        and default not in finalists
        and (default.latency_s or 0) <= _MAY_WIN_WITHIN * slowest_s
    ):
        finalists.append(default)
    batches.add_race(session, link, finalists)
    link.state = "racing"
