"""Which earlier job answers a new one, so that nothing is tuned twice."""

from collections.abc import Sequence

from sqlalchemy.orm import Session

from tunefleet.core.keys import content_key
from tunefleet_db.queries import jobs, trials
from tunefleet_db.tables import Finalist, Job, Link
from tunefleet_scheduler.kinds import kind_of


def question_of(job: Job, links: Sequence[Link]) -> str:
    """Equal for jobs that ask the same, whatever their budgets. It is stored, as `task_set`."""
    question = sorted((link.task.id, content_key(link.own_traces)) for link in links)
    # A job that was held back in these ways does not answer one that is not.
    limits = [link.trial_budget for link in links if link.trial_budget] + [0] * (
        not job.spec.search
    )
    return content_key([question, job.rtol, float(job.atol), *limits])


def answer_to(session: Session, job: Job) -> Job | None:
    """A succeeded job with the same question and at least this one's budget."""
    for earlier in jobs.succeeded_with(session, job.task_set):
        if earlier.stop_reason == "reused" or not kind_of(earlier).is_answer():
            continue
        if _covers(earlier.trials_reserved, job.trial_budget) or (
            _covers(earlier.trial_budget, job.trial_budget)
            and _covers(earlier.seconds, job.seconds)
        ):
            return earlier
    return None


def answer_from(session: Session, job: Job, earlier: Job) -> None:
    """The earlier job's final races stand for this one's."""
    theirs = {link.task_id: link for link in earlier.links}
    for link in job.links:
        session.add_all(
            Finalist(
                link_id=link.id,
                trial_id=f.trial_id,
                latency_s=f.latency_s,
                spread=f.spread,
                device_id=f.device_id,
            )
            for f in trials.finalists_of(session, theirs[link.task_id])
            if f.latency_s is not None
        )
        link.state = "done"
    job.stop_reason = "reused"
    kind_of(job).reuse(session, earlier)


def _covers(had: float | None, wanted: float | None) -> bool:
    return had is None or (wanted is not None and had >= wanted)
