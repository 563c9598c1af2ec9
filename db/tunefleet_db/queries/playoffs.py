"""The race between an operator's implementations, after each has had its own.

Those races are at different moments, and a machine drifts by more than most rivals differ.
"""

from collections import defaultdict
from collections.abc import Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session

from tunefleet.core.measurements import Placing
from tunefleet_db.queries import trials
from tunefleet_db.queries.leases import Held
from tunefleet_db.tables import Batch, Finalist, Job, Link, Trial


def rival_groups(job: Job) -> list[list[Link]]:
    """A model's kernels are left out: it chooses among them with their layouts' costs."""
    groups: dict[int, list[Link]] = defaultdict(list)
    for link in job.links:
        if link.kernel is None:
            groups[link.alternatives].append(link)
    return [group for group in groups.values() if len(group) > 1]


def are_over(session: Session, job: Job) -> bool:
    """Orders those that are due. The job's row must be locked, and its links must have ended."""
    if job.stop_reason == "reused" or not (groups := rival_groups(job)):
        return True
    ordered = session.scalars(
        select(Batch).join(Link).where(Link.job_id == job.id, Batch.among_rivals)
    ).all()
    if not ordered:
        ordered = [
            Batch(link=next(iter(best)), kind="race", size=len(best), stage="measure")
            for group in groups
            if len(best := _winners(session, group)) > 1
        ]
        for batch in ordered:
            batch.among_rivals = True
            session.add(batch)
    return all(batch.finished_at for batch in ordered)


def entrants(session: Session, link: Link) -> dict[Link, Trial]:
    """Of the race between this link and its rivals."""
    group = next(group for group in rival_groups(link.job) if link in group)
    return _winners(session, group)


def record(session: Session, batch: Held, device_id: int, placings: Sequence[Placing]) -> None:
    """Each implementation's finalists keep their order, on the scale of this race."""
    by_trial = {placing.measured.trial_id: placing for placing in placings}
    for link, trial in entrants(session, batch.link(session)).items():
        if (placing := by_trial.get(trial.id)) is None:
            continue
        winner = session.get(Finalist, (link.id, trial.id))
        if winner is None:
            session.add(winner := Finalist(link_id=link.id, trial_id=trial.id))
        elif placing.latency_s and winner.latency_s:
            scale = placing.latency_s / winner.latency_s
            for finalist in trials.finalists_of(session, link):
                finalist.latency_s = finalist.latency_s and finalist.latency_s * scale
        winner.latency_s, winner.spread = placing.latency_s, placing.spread
        winner.device_id = device_id
        if placing.measured.outcome != "run_timeout":
            winner.error = placing.measured.error


def _winners(session: Session, group: Sequence[Link]) -> dict[Link, Trial]:
    found = {link: trials.standings(session, link) for link in group if link.state == "done"}
    return {link: standings[0].trial for link, standings in found.items() if standings}
