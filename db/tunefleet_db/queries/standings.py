"""A task's best kernels. Jobs, records, models, exports and the dashboard all ask here.

The trials that have raced come first, by their times on one scale. A trial that has not raced
passes them only if the search put it clearly ahead of every one of them, as in a job that is still
running or was cancelled. A job that has had its final race keeps that race's result.
A race often gives equally fast kernels the very same time, and the older trial then leads.

However many tasks are asked about, it takes the same few statements.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from sqlalchemy import ColumnElement, Text, cast, exists, func, select
from sqlalchemy.orm import Session, contains_eager

from tunefleet_db.queries import trials
from tunefleet_db.tables import Finalist, Job, Link, RaceResult, Task, Trial

_CLEARLY_AHEAD = 0.95
_SO_FAR = 4


@dataclass(frozen=True)
class Standing:
    """A verified trial, and the time to report for it."""

    trial: Trial
    latency_s: float
    spread: float | None = None
    """None unless the time is from a race."""


@dataclass(frozen=True)
class Terms:
    """Which trials may be served. By default, those within each task's own tolerance."""

    rtol: float | None = None
    atol: float = 0.0
    built: bool = False
    """Only those that still have their binaries."""
    weakly_verified: bool = False
    """Those too, for a race that will verify them."""

    @classmethod
    def of(cls, job: Job, built: bool = False, weakly_verified: bool = False) -> "Terms":
        return cls(job.rtol, job.atol, built, weakly_verified)

    def conditions(self) -> list[ColumnElement[bool]]:
        """For a query of trials with their tasks."""
        rtol = Task.default_rtol if self.rtol is None else self.rtol
        return [
            Trial.task_id == Task.id,
            trials.is_right(rtol, self.atol),
            *[Trial.binary_blob.is_not(None)] * self.built,
            *[~Trial.weakly_verified] * (not self.weakly_verified),
        ]


def of_tasks(
    session: Session, task_ids: Collection[int], terms: Terms, count: int
) -> dict[int, list[Standing]]:
    """By task, fastest first."""
    if not task_ids:
        return {}
    raced, unraced = raced_of(session, task_ids, terms), _unraced(session, task_ids, terms, count)
    defaults = _defaults(session, [task for task in task_ids if not raced[task]], terms)
    found = {}
    for task in task_ids:
        ranked = _challengers(unraced[task], raced[task]) + raced[task] + defaults.get(task, [])
        found[task] = sorted(ranked, key=lambda standing: standing.latency_s)[:count]
    return found


def of_links(session: Session, links: Sequence[Link]) -> dict[Link, list[Standing]]:
    """For links of one job, fastest first: the final race's result, or else the best so far."""
    if not links:
        return {}
    found, terms = finals_of(session, links), Terms.of(links[0].job, built=True)
    so_far = of_tasks(session, {k.task_id for k in links if k not in found}, terms, _SO_FAR)
    return {link: found.get(link) or so_far[link.task_id] for link in links}


def of_link(session: Session, link: Link) -> list[Standing]:
    return of_links(session, [link])[link]


def finals_of(session: Session, links: Sequence[Link]) -> dict[Link, list[Standing]]:
    """For those that have had their final race, if its winner can still be served."""
    by_id = {link.id: link for link in links if link.state in ("racing", "done")}
    query = (
        select(Finalist, trials.IS_TRUSTED & ~Trial.weakly_verified)
        .join(Trial)
        .options(contains_eager(Finalist.trial))
        .where(Finalist.link_id.in_(by_id), Finalist.latency_s.is_not(None))
        .order_by(Finalist.latency_s, Finalist.trial_id)
    )
    found: dict[Link, list[Standing]] = {}
    overturned = set()
    for finalist, is_sound in session.execute(query) if by_id else ():
        link = by_id[finalist.link_id]
        if is_sound and link not in overturned:
            standing = Standing(finalist.trial, finalist.latency_s or 0, finalist.spread)
            found.setdefault(link, []).append(standing)
        elif link not in found:
            overturned.add(link)
    return found


def winners_of(session: Session, links: Sequence[Link]) -> dict[Link, Trial]:
    """For those that have ended with one."""
    found = of_links(session, [link for link in links if link.state == "done"])
    return {link: ranked[0].trial for link, ranked in found.items() if ranked}


def raced_of(
    session: Session, task_ids: Collection[int], terms: Terms
) -> dict[int, list[Standing]]:
    """By task, fastest first, without the trials that have yet to race."""
    query = (
        select(RaceResult)
        .join(Trial)
        .join(Task, Task.id == RaceResult.task_id)
        .options(contains_eager(RaceResult.trial))
        .where(RaceResult.task_id.in_(task_ids), RaceResult.standing_s.is_not(None))
        .where(*terms.conditions())
        .order_by(RaceResult.standing_s, RaceResult.trial_id)
    )
    found = defaultdict(list)
    for result in session.scalars(query):
        found[result.task_id].append(Standing(result.trial, result.standing_s or 0, result.spread))
    return found


def _unraced(
    session: Session, task_ids: Collection[int], terms: Terms, count: int
) -> dict[int, list[Trial]]:
    """Each task's leaders among them. The ids come first, so that each task walks its index."""
    leaders = (
        select(Trial.id)
        .where(*terms.conditions(), Trial.anchor_ratio.is_not(None))
        .where(~exists().where(RaceResult.trial_id == Trial.id).correlate(Trial))
        .order_by(Trial.anchor_ratio)
        .limit(count)
        .correlate(Task)
        .subquery()
    )
    listed = select(func.aggregate_strings(cast(leaders.c.id, Text), ",")).scalar_subquery()
    lists = session.scalars(select(listed).select_from(Task).where(Task.id.in_(task_ids)))
    ids = [int(each) for text in lists if text for each in text.split(",")]
    found = defaultdict(list)
    for trial in session.scalars(select(Trial).where(Trial.id.in_(ids))):
        found[trial.task_id].append(trial)
    return found


def _defaults(session: Session, task_ids: list[int], terms: Terms) -> dict[int, list[Standing]]:
    """Each task's latest. It was timed beside no anchor, so it has only its time on the clock."""
    query = select(Trial).join(Task).where(Task.id.in_(task_ids), *terms.conditions())
    query = query.where(Trial.origin == "default", Trial.outcome == "ok").order_by(Trial.id)
    return {t.task_id: [Standing(t, t.latency_s or 0)] for t in session.scalars(query)}


def _challengers(unraced: list[Trial], raced: list[Standing]) -> list[Standing]:
    ratios = {trial: trial.anchor_ratio for trial in unraced if trial.anchor_ratio}
    if not ratios:
        return []
    if to_beat := min(filter(None, (s.trial.anchor_ratio for s in raced)), default=0):
        ahead = {trial: r for trial, r in ratios.items() if r < _CLEARLY_AHEAD * to_beat}
        return [Standing(trial, raced[0].latency_s * r / to_beat) for trial, r in ahead.items()]
    # The leader shows its own time on the clock, and the others keep their distance from it.
    leader = min(ratios, key=ratios.__getitem__)
    scale = (leader.latency_s or 0) / ratios[leader]
    return [Standing(trial, ratio * scale) for trial, ratio in ratios.items()]
