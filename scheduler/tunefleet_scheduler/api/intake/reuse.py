"""Which earlier job answers a new one, so that nothing is tuned twice."""

from collections.abc import Mapping, Sequence

from sqlalchemy.orm import Session

from tunefleet.core.keys import content_key
from tunefleet_db.queries import jobs, standings, trials
from tunefleet_db.queries.standings import Standing
from tunefleet_db.tables import Finalist, Job, Link, Trial
from tunefleet_scheduler.kinds import kind_of


def question_of(job: Job, links: Sequence[Link]) -> str:
    """Equal for jobs that ask the same, whatever their budgets. It is stored, as `task_set`."""
    question = sorted((link.task.id, content_key(link.own_traces)) for link in links)
    # A job that was held back in these ways does not answer one that is not.
    limits = [link.trial_budget for link in links if link.trial_budget] + [0] * (
        not job.spec.search
    )
    precision = [job.spec.precision] * (job.spec.precision != "model")
    return content_key([question, job.rtol, float(job.atol), *limits, *precision])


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


def answer(session: Session, job: Job) -> None:
    """Spend no trials. An earlier job's final races stand for this one's if their winners are
    still the best. Otherwise the scheduler has the stored trials race again."""
    job.stop_reason = "reused"
    earlier = max(jobs.succeeded_with(session, job.task_set), key=lambda each: each.number)
    finals = standings.finals_of(session, earlier.links)
    if not kind_of(earlier).is_answer() or _is_outdated(session, earlier, finals):
        return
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
        link.state, link.disturbed = "done", theirs[link.task_id].disturbed
    kind_of(job).reuse(session, earlier)


def _is_outdated(session: Session, earlier: Job, finals: Mapping[Link, list[Standing]]) -> bool:
    terms = standings.Terms.of(earlier, weakly_verified=True)
    best = standings.of_tasks(session, {link.task_id for link in earlier.links}, terms, 1)

    def has_changed(link: Link) -> bool:
        now = [standing.trial for standing in best[link.task_id]]
        if link in finals:
            return now != [finals[link][0].trial]
        # Either its race was overturned, or it had none and was served what the task had.
        return bool(trials.finalists_of(session, link)) or any(map(is_news, now))

    def is_news(trial: Trial) -> bool:
        at, since = trial.finished_at, earlier.finished_at
        return trial.weakly_verified or bool(at and since and at > since)

    return any(map(has_changed, earlier.links))


def _covers(had: float | None, wanted: float | None) -> bool:
    return had is None or (wanted is not None and had >= wanted)
