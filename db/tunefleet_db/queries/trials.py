"""Questions about measured trials: the leaders, the counts, and what a search learns from."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from sqlalchemy import (
    ColumnElement,
    Double,
    Result,
    and_,
    bindparam,
    exists,
    func,
    or_,
    select,
    update,
)
from sqlalchemy.orm import Session, aliased, undefer

from tunefleet.core.libraries import Library
from tunefleet.core.measurements import Outcome
from tunefleet.core.signatures import Argument
from tunefleet_db.columns import ONE, IsAmong, unindexed
from tunefleet_db.prepared import Prepared
from tunefleet_db.queries import blobs
from tunefleet_db.tables import TIMEOUTS, Finalist, Job, Link, RaceResult, Task, Trial

_HISTORY_LATEST = 1500
_HISTORY_FASTEST = 500

HAS_SPARE_BINARY = and_(
    Trial.binary_blob.is_not(None),
    ~Trial.is_anchor,
    ~exists().where(Finalist.trial_id == Trial.id),
    ~exists().where(RaceResult.trial_id == Trial.id, RaceResult.error.is_(None)),
)
"""Timings need the anchor's binary, and exports need those of the trials that have raced."""
_Failure = aliased(RaceResult)
IS_TRUSTED = ~Trial.withdrawn & ~(
    exists().where(_Failure.trial_id == Trial.id, _Failure.error.is_not(None)).correlate(Trial)
)
"""A trial that has failed in any race is out for good."""


def is_right(rtol: Any, atol: Any) -> ColumnElement[bool]:
    return and_(IS_TRUSTED, or_(Trial.relative_error <= rtol, Trial.absolute_error <= atol))


def is_accepted(task_id: Any, rtol: Any, atol: Any) -> ColumnElement[bool]:
    """Whether a trial is this task's, right, and ranked by the search."""
    return and_(Trial.task_id == task_id, Trial.anchor_ratio.is_not(None), is_right(rtol, atol))


_ANCHOR = select(Trial).where(Trial.task_id == bindparam("task"), Trial.is_anchor)
_ANCHORED = select(Trial.task_id).where(IsAmong(Trial.task_id, "tasks"), Trial.is_anchor)
_ACCEPTED = select(Trial).where(is_accepted(*map(bindparam, ("task", "rtol", "atol"))))
_LEADERS = _ACCEPTED.order_by(Trial.anchor_ratio).limit(bindparam("count"))
_Other = aliased(Trial)
_CUT = (
    select(_Other.id)
    .where(_Other.link_id == bindparam("link"))
    .order_by(unindexed(_Other.id).desc())
    .offset(bindparam("skipped"))
    .limit(ONE)
)
_BEST_BEFORE = Prepared(
    _ACCEPTED.with_only_columns(Trial.anchor_ratio)
    .where(unindexed(Trial.id) < _CUT.scalar_subquery())
    .order_by(Trial.anchor_ratio)
    .limit(ONE)
)
_LEADERS_TIME = (
    select(Trial.latency_s)
    .where(
        is_accepted(
            Task.id,
            func.coalesce(bindparam("rtol", type_=Double), Task.default_rtol),
            bindparam("atol"),
        )
    )
    .order_by(Trial.anchor_ratio)
    .limit(ONE)
)
_LEADERS_TIMES = select(Task.id, _LEADERS_TIME.scalar_subquery()).where(IsAmong(Task.id, "tasks"))


class Lesson(NamedTuple):
    """What a search reads of a trial. A whole row takes several times as long to load."""

    id: int
    space: str
    decisions: dict[str, int]
    features: dict[str, float]
    outcome: Outcome | None
    relative_error: float | None
    absolute_error: float | None
    anchor_ratio: float | None
    latency_s: float | None


LESSONS = select(*(getattr(Trial, name) for name in Lesson._fields)).where(
    Trial.task_id == bindparam("task"), Trial.space.is_not(None)
)
_COUNTS_FOR_THE_JOB = and_(
    # Another job's timeout does not, since this job's limits may be longer.
    or_(Trial.outcome.is_(None), Trial.outcome.not_in(TIMEOUTS), Trial.job_id == bindparam("job")),
    ~Trial.withdrawn,
)
_KNOWN_TRACES = select(Trial.trace_hash).where(
    Trial.task_id == bindparam("task"), _COUNTS_FOR_THE_JOB
)
_HISTORY = LESSONS.where(_COUNTS_FOR_THE_JOB)
_LATEST = _HISTORY.order_by(unindexed(Trial.id).desc()).limit(_HISTORY_LATEST)
_FASTEST_EARLIER = (
    _HISTORY.where(unindexed(Trial.id) < bindparam("cut"), Trial.anchor_ratio.is_not(None))
    .order_by(Trial.anchor_ratio)
    .limit(_HISTORY_FASTEST)
)


def library_of(session: Session, trial: Trial | None) -> Library | None:
    return None if trial is None else libraries_of(session, [trial]).get(trial.id)


def libraries_of(session: Session, trials: Sequence[Trial]) -> dict[int, Library]:
    """By trial, for those that have one."""
    contents = blobs.get_all(session, [t.binary_blob for t in trials if t.binary_blob])
    return {t.id: as_library(contents[t.binary_blob], t.packed) for t in trials if t.binary_blob}


def as_library(content: bytes, packed: list[dict[str, Any]] | None) -> Library:
    return Library(content, tuple(map(Argument.model_validate, packed or ())))


def drop_binaries(session: Session, which: ColumnElement[bool]) -> list[str | None]:
    """Of those that can spare theirs. Returns the blobs, for `blobs.release`."""
    keys = list(session.scalars(select(Trial.binary_blob).where(which, HAS_SPARE_BINARY)))
    session.execute(update(Trial).where(which, HAS_SPARE_BINARY).values(binary_blob=None))
    return keys


def anchor_of(session: Session, task_id: int) -> Trial | None:
    return session.scalar(_ANCHOR, {"task": task_id})


def with_anchors(session: Session, task_ids: Sequence[int]) -> set[int]:
    return set(session.connection().scalars(_ANCHORED, {"tasks": task_ids}))


def defaults_of(session: Session, task_ids: Collection[int]) -> dict[int, Trial]:
    """Each function as submitted: its latest verified run, or else its latest failure."""
    finished = select(Trial).filter_by(origin="default", withdrawn=False, weakly_verified=False)
    finished = finished.where(Trial.task_id.in_(task_ids), Trial.outcome.is_not(None))
    ordered = session.scalars(finished.order_by(Trial.outcome == "ok", Trial.id))
    return {trial.task_id: trial for trial in ordered}


def default_of(session: Session, task_id: int) -> Trial | None:
    return defaults_of(session, [task_id]).get(task_id)


def leaders(session: Session, link: Link, count: int) -> Sequence[Trial]:
    """The search's favourites among the trials that this job's tolerance accepts, whoever paid."""
    return session.scalars(_LEADERS, _terms_of(link) | {"count": count}).all()


def accepted_anchor(session: Session, link: Link) -> Trial | None:
    return session.scalar(_ACCEPTED.where(Trial.is_anchor), _terms_of(link))


def leaders_times(session: Session, job: Job) -> dict[Link, float]:
    """Only to steer a budget, for the links whose task has a leader."""
    terms = {"tasks": [link.task_id for link in job.links], "rtol": job.rtol, "atol": job.atol}
    best_s = {task: s for task, s in session.connection().execute(_LEADERS_TIMES, terms) if s}
    return {link: best_s[link.task_id] for link in job.links if link.task_id in best_s}


def clock_times(session: Session, trial_ids: Collection[int]) -> dict[int, float]:
    found = session.execute(select(Trial.id, Trial.latency_s).where(Trial.id.in_(trial_ids)))
    return {trial_id: seconds or 0 for trial_id, seconds in found}


def weakly_verified_tasks(session: Session, among: Collection[int] | None = None) -> set[int]:
    query = select(Trial.task_id).where(Trial.weakly_verified).distinct()
    return set(session.scalars(query if among is None else query.where(Trial.task_id.in_(among))))


def quickest(session: Session, link: Link, count: int) -> Sequence[Trial]:
    """Like `leaders`, but by the time on the clock."""
    return session.scalars(_ACCEPTED.order_by(Trial.latency_s).limit(count), _terms_of(link)).all()


def acceptable_default(session: Session, link: Link) -> Trial | None:
    default = default_of(session, link.task_id)
    if default is None or default.outcome != "ok":
        return None
    return default if link.tolerance.accepts(*default.errors) else None


def finalists_of(session: Session, link: Link) -> Sequence[Finalist]:
    if link.state not in ("racing", "done"):
        return []
    return session.scalars(select(Finalist).filter_by(link_id=link.id)).all()


def outcome_counts(session: Session, links: Sequence[Link]) -> dict[int, Counter[Outcome]]:
    """The finished trials that each link paid for, by link id."""
    counts: dict[int, Counter[Outcome]] = defaultdict(Counter)
    for link_id, outcome, count in session.execute(
        select(Trial.link_id, Trial.outcome, func.count())
        .where(Trial.link_id.in_([link.id for link in links]))
        .group_by(Trial.link_id, Trial.outcome)
    ):
        if link_id is not None and outcome is not None:
            counts[link_id][outcome] = count
    return counts


def best_before_latest(session: Session, link: Link, count: int) -> float | None:
    """The leading ratio as it stood before the link's latest `count` trials were proposed."""
    found = _BEST_BEFORE.rows(session, link=link.id, skipped=count - 1, **_terms_of(link))
    return found[0][0] if found else None


def count_finished(session: Session, task_ids: Sequence[int]) -> int:
    finished = and_(Trial.outcome.is_not(None), Trial.origin != "default", ~Trial.withdrawn)
    query = select(func.count()).where(Trial.task_id.in_(task_ids), finished)
    return session.execute(query).scalar_one()


def commonest_failure(session: Session, link: Link) -> Trial | None:
    failed = and_(Trial.link_id == link.id, Trial.outcome != "ok")
    example = select(func.min(Trial.id)).where(failed).group_by(Trial.outcome)
    trial_id = session.scalar(example.order_by(func.count().desc()).limit(1))
    return None if trial_id is None else session.get(Trial, trial_id)


def finished_by_job(session: Session, job_id: str, after: int, limit: int) -> Sequence[Trial]:
    query = select(Trial).where(
        Trial.job_id == job_id, Trial.id > after, Trial.outcome.is_not(None)
    )
    return session.scalars(
        query.options(undefer(Trial.trace)).order_by(Trial.id).limit(limit)
    ).all()


def known_traces(session: Session, task_id: int, job_id: str) -> frozenset[str]:
    """Hashes of the traces that this job must not propose."""
    own = {"task": task_id, "job": job_id}
    return frozenset(session.connection().scalars(_KNOWN_TRACES, own).all())


def history(session: Session, task_id: int, job_id: str) -> list[Lesson]:
    """The searched trials to learn from: all of a short run, the latest and best of a long one."""
    connection, own = session.connection(), {"task": task_id, "job": job_id}
    found = as_lessons(connection.execute(_LATEST, own))
    if len(found) == _HISTORY_LATEST:
        found += as_lessons(connection.execute(_FASTEST_EARLIER, own | {"cut": found[-1].id}))
    return found[::-1]


def as_lessons(rows: Result[*tuple[Any, ...]]) -> list[Lesson]:
    return list(map(Lesson._make, rows.all()))


def _terms_of(link: Link) -> dict[str, float]:
    tolerance = link.tolerance
    return {"task": link.task_id, "rtol": tolerance.rtol, "atol": tolerance.atol}
