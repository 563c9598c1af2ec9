"""Making and cancelling batches, and the trials in them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any

from sqlalchemy import bindparam, delete, select
from sqlalchemy.orm import Session

from tunefleet.core.keys import content_key
from tunefleet.core.measurements import Outcome
from tunefleet.core.traces import EMPTY_TRACE, TraceJson
from tunefleet_db import bulk
from tunefleet_db.columns import IsAmong, now, unindexed
from tunefleet_db.prepared import Prepared
from tunefleet_db.queries import binaries, blobs, leases, tallies
from tunefleet_db.queries.leases import Held
from tunefleet_db.tables import Batch, Finalist, Job, Link, Origin, Trial

UNFINISHED = (
    select(Trial).filter_by(batch_id=bindparam("batch"), finished_at=None).order_by(Trial.id)
)
_FINALISTS = (
    select(Trial).join(Finalist).where(Finalist.link_id == bindparam("link")).order_by(Trial.id)
)
_UNBUILT = select(Trial.batch_id, Trial.id, Trial.trace).where(
    unindexed(Trial.binary_blob).is_(None)
)
_UNBUILT_IN_BATCHES = Prepared(
    _UNBUILT.where(IsAmong(Trial.batch_id, "batches"), Trial.finished_at.is_(None))
)
_UNBUILT_FINALISTS = _UNBUILT.join(Finalist).where(Finalist.link_id == bindparam("link"))
_DROP_UNFINISHED = (
    delete(Trial)
    .where(IsAmong(Trial.batch_id, "batches"), Trial.finished_at.is_(None))
    .returning(Trial.batch_id, Trial.binary_blob)
)
_OPEN = select(Batch).where(Batch.finished_at.is_(None)).order_by(Batch.id)
_OPEN_OF_JOB = _OPEN.join(Link).where(Link.job_id == bindparam("job"))


@dataclass(frozen=True)
class NewTrial:
    origin: Origin
    trace: TraceJson
    trace_hash: str
    space: str | None = None
    decisions: dict[str, int] = field(default_factory=dict)
    features: dict[str, float] = field(default_factory=dict)
    predicted_s: float | None = None


def add_reference(session: Session, link: Link) -> Batch:
    """A batch that computes the task's reference, and times the function as submitted."""
    batch = Batch(link=link, kind="reference", size=1)
    session.add(batch)
    session.flush()
    default = Trial(origin="default", trace=EMPTY_TRACE, trace_hash=content_key(EMPTY_TRACE))
    default.task_id, default.batch_id = link.task_id, batch.id
    session.add(default)
    return batch


def add_trials(session: Session, link: Link, trials: Sequence[NewTrial], size: int) -> list[Batch]:
    """In batches of this size. Reserves their budget, so the job's row must be locked."""
    groups = [trials[start : start + size] for start in range(0, len(trials), size)]
    added = [Batch(link=link, kind="trials", size=len(group)) for group in groups]
    session.add_all(added)
    _reserve(link, len(trials))
    session.flush()
    owners = {"task_id": link.task_id, "job_id": link.job_id, "link_id": link.id}
    rows = [
        vars(trial) | owners | {"batch_id": batch.id, "packed": []}
        for batch, group in zip(added, groups, strict=True)
        for trial in group
    ]
    bulk.insert_rows(session, Trial, rows)
    return added


def add_race(session: Session, link: Link, finalists: Sequence[Trial]) -> Batch:
    stage = "measure" if all(trial.binary_blob for trial in finalists) else "build"
    session.add(batch := Batch(link=link, kind="race", size=len(finalists), stage=stage))
    session.add_all(Finalist(link_id=link.id, trial_id=trial.id) for trial in finalists)
    session.flush()
    return batch


def add_playoff(session: Session, link: Link, size: int) -> Batch:
    """A race between the winners of the link's rivals, which all have their binaries."""
    session.add(
        batch := Batch(link=link, kind="race", among_rivals=True, size=size, stage="measure")
    )
    return batch


def playoffs_of(session: Session, job_id: str) -> Sequence[Batch]:
    query = select(Batch).join(Link).where(Link.job_id == job_id, Batch.among_rivals)
    return session.scalars(query).all()


def open_batches(session: Session, job_id: str | None = None) -> Sequence[Batch]:
    return session.scalars(_OPEN if job_id is None else _OPEN_OF_JOB, {"job": job_id}).all()


def others_have_trials_out(session: Session, link: Link) -> bool:
    """Whether another job has unmeasured trials of the link's task."""
    theirs = _OPEN.join(Link).where(Link.task_id == link.task_id, Link.job_id != link.job_id)
    return session.scalar(theirs.where(Batch.kind == "trials").limit(1)) is not None


def members(session: Session, batch: Batch | Held) -> Sequence[Trial]:
    """The trials that the batch has yet to finish."""
    if batch.kind == "race":
        return session.scalars(_FINALISTS, {"link": batch.link_id}).all()
    return session.scalars(UNFINISHED, {"batch": batch.id}).all()


def unbuilt_traces(session: Session, wanted: Sequence[Batch]) -> dict[int, dict[int, TraceJson]]:
    """By batch, and then by trial, in order."""
    found: list[Sequence[Any]] = []
    if ids := [batch.id for batch in wanted if batch.kind != "race"]:
        found += _UNBUILT_IN_BATCHES.rows(session, batches=ids)
    for race in (batch for batch in wanted if batch.kind == "race"):
        finalists = session.execute(_UNBUILT_FINALISTS, {"link": race.link_id})
        found += [(race.id, trial_id, trace) for _, trial_id, trace in finalists]
    traces: dict[int, dict[int, TraceJson]] = {batch.id: {} for batch in wanted}
    for batch_id, trial_id, trace in sorted(found, key=itemgetter(1)):
        traces[batch_id][trial_id] = trace
    return traces


def end_trial(
    session: Session, batch: Held, trial: Trial, outcome: Outcome, error: str | None
) -> None:
    if trial.origin != "default":
        count_outcome(session, batch, outcome)
    trial.finished_at, trial.outcome, trial.error = now(session), outcome, error


def count_outcome(session: Session, batch: Held, outcome: Outcome) -> None:
    tallies.add(session, "trials", outcome, batch.class_name)


def cancel(session: Session, *batch_ids: int) -> None:
    """Drop their unfinished trials and give the budget back. The job's row must be locked."""
    if not (cancelled := batch_ids and {b.id: b for b in leases.cancel_open(session, batch_ids)}):
        return
    dropped: Sequence[Any] = session.execute(_DROP_UNFINISHED, {"batches": list(cancelled)}).all()
    for batch_id, count in Counter(batch_id for batch_id, _ in dropped).items():
        if cancelled[batch_id].kind == "trials":
            _reserve(cancelled[batch_id].link(session), -count)
    unused = [batch.binary_blob for batch in cancelled.values()] + [key for _, key in dropped]
    # Only a batch's last write does this otherwise.
    for task_id in sorted({b.task_id for b in cancelled.values() if b.stage == "measure"}):
        unused += binaries.keep_leaders(session, task_id)[1]
    blobs.release(session, unused)


def _reserve(link: Link, count: int) -> None:
    job: Job = link.job
    link.trials_reserved += count
    job.trials_reserved += count
