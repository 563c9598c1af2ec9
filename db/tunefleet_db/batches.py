"""The life of a batch: waiting, sent, claimed, and so on through both stages.

Rows are locked in the order job, batch, link or task, trial.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple

from sqlalchemy import Text, and_, bindparam, delete, select, update
from sqlalchemy.orm import Session, joinedload

from tunefleet.kernel import EMPTY_TRACE, Outcome, TraceJson, content_key
from tunefleet_db import blobs, bulk, cluster, tallies
from tunefleet_db.columns import FromNow, IsAmong, Now, note_time, now, unindexed
from tunefleet_db.models import (
    Batch,
    BatchState,
    Finalist,
    Job,
    Link,
    Model,
    Origin,
    Stage,
    Trial,
    Worker,
)

LOSSES_TO_SPLIT = 2
MAX_LOSSES = 4

# Every batch needs these, and building a statement takes as long as running it.
UNFINISHED = (
    select(Trial).filter_by(batch_id=bindparam("batch"), finished_at=None).order_by(Trial.id)
)
_FINALISTS = (
    select(Trial).join(Finalist).where(Finalist.link_id == bindparam("link")).order_by(Trial.id)
)
_PROGRESS = Trial.id, Trial.binary_blob, Trial.build_s
_PROGRESS_OF_UNFINISHED = UNFINISHED.with_only_columns(*_PROGRESS)
_PROGRESS_OF_FINALISTS = _FINALISTS.with_only_columns(*_PROGRESS)
_UNBUILT = select(Trial.batch_id, Trial.id, Trial.trace).where(
    unindexed(Trial.binary_blob).is_(None)
)
_UNBUILT_IN_BATCHES = _UNBUILT.where(
    IsAmong(Trial.batch_id, "batches"), Trial.finished_at.is_(None)
)
_UNBUILT_FINALISTS = _UNBUILT.join(Finalist).where(Finalist.link_id == bindparam("link"))
_OPEN = select(Batch).where(Batch.finished_at.is_(None)).order_by(Batch.id)
_OPEN_OF_JOB = _OPEN.join(Link).where(Link.job_id == bindparam("job"))
_SEND = (
    update(Batch)
    .filter_by(id=bindparam("batch"), stage=bindparam("in_stage"), state=bindparam("was"))
    .where(Batch.sent_at.is_not_distinct_from(bindparam("last_sent")))
    .values(state="sent", sent_at=Now())
)
_CLAIM = (
    update(Batch)
    .filter_by(id=bindparam("batch"), stage=bindparam("in_stage"), state="sent")
    .where(Batch.link_id.in_(select(Link.id).filter_by(job_id=bindparam("of_job"))))
    .where(cluster.accepts_tvm(bindparam("own_tvm", type_=Text)))
    .values(state="claimed", attempt=Batch.attempt + 1)
    .values(claimed_at=Now(), lease_expires_at=FromNow("lease_s"))
    .returning(Batch.attempt, Batch.claimed_at)
)
_IS_HELD = and_(
    Batch.id == bindparam("batch"),
    Batch.state == "claimed",
    Batch.attempt == bindparam("held_attempt"),
    Batch.claimed_at == bindparam("held_since"),
)
_HOLD = (
    select(Batch, Now())
    .where(_IS_HELD)
    .options(joinedload(Batch.link, innerjoin=True))
    .with_for_update(key_share=True, of=Batch)
    .execution_options(populate_existing=True)
)
_RENEW = update(Batch).where(_IS_HELD).values(lease_expires_at=FromNow("lease_s"))
_DEVICE = select(Worker.device_id).filter_by(id=bindparam("worker"))


class LeaseLost(Exception):
    """The batch was cancelled, or has passed to another worker."""


@dataclass(frozen=True)
class Claim:
    batch_id: int
    attempt: int
    claimed_at: datetime
    """SQLite gives a deleted batch's id to the next one, so the attempt alone may repeat."""


class Progress(NamedTuple):
    binary_blob: str | None
    build_s: float | None


@dataclass(frozen=True)
class NewTrial:
    origin: Origin
    trace: TraceJson
    trace_hash: str
    space: str | None = None
    decisions: dict[str, int] = field(default_factory=dict)
    features: dict[str, float] = field(default_factory=dict)
    predicted_s: float | None = None


def add_reference(session: Session, link: Link) -> None:
    """A batch that computes the task's reference, and times the function as submitted."""
    batch = Batch(link=link, kind="reference", size=1)
    session.add(batch)
    session.flush()
    default = Trial(origin="default", trace=EMPTY_TRACE, trace_hash=content_key(EMPTY_TRACE))
    default.task_id, default.batch_id = link.task_id, batch.id
    session.add(default)


def add_trials(session: Session, link: Link, trials: Sequence[NewTrial], size: int) -> list[Batch]:
    """In batches of this size. Reserves their budget, so the job's row must be locked."""
    groups = [trials[start : start + size] for start in range(0, len(trials), size)]
    added = [Batch(link=link, kind="trials", size=len(group)) for group in groups]
    session.add_all(added)
    _reserve(link, len(trials))
    session.flush()
    owners = {"task_id": link.task_id, "job_id": link.job_id, "link_id": link.id}
    rows = [
        vars(trial) | owners | {"batch_id": batch.id}
        for batch, group in zip(added, groups, strict=True)
        for trial in group
    ]
    bulk.insert_rows(session, Trial, rows)
    return added


def add_race(session: Session, link: Link, finalists: Sequence[Trial]) -> None:
    stage = "measure" if all(trial.binary_blob for trial in finalists) else "build"
    session.add(Batch(link=link, kind="race", size=len(finalists), stage=stage))
    session.add_all(Finalist(link_id=link.id, trial_id=trial.id) for trial in finalists)


def open_batches(session: Session, job_id: str | None = None) -> Sequence[Batch]:
    return session.scalars(_OPEN if job_id is None else _OPEN_OF_JOB, {"job": job_id}).all()


def members(session: Session, batch: Batch) -> Sequence[Trial]:
    """The trials that the batch has yet to finish."""
    if batch.kind == "race":
        return session.scalars(_FINALISTS, {"link": batch.link_id}).all()
    return session.scalars(UNFINISHED, {"batch": batch.id}).all()


def progress_of(session: Session, batch: Batch) -> dict[int, Progress]:
    """By trial, for its `members`, which take much longer to load."""
    session.flush()
    query = _PROGRESS_OF_FINALISTS if batch.kind == "race" else _PROGRESS_OF_UNFINISHED
    rows = session.connection().execute(query, {"link": batch.link_id, "batch": batch.id}).all()
    return {trial_id: Progress(binary, build_s) for trial_id, binary, build_s in rows}


def unbuilt_traces(session: Session, wanted: Sequence[Batch]) -> dict[int, dict[int, TraceJson]]:
    """By batch, and then by trial, in order."""
    connection = session.connection()
    found: list[Sequence[Any]] = []
    if ids := [batch.id for batch in wanted if batch.kind != "race"]:
        found += connection.execute(_UNBUILT_IN_BATCHES, {"batches": ids}).all()
    for race in (batch for batch in wanted if batch.kind == "race"):
        finalists = connection.execute(_UNBUILT_FINALISTS, {"link": race.link_id})
        found += [(race.id, trial_id, trace) for _, trial_id, trace in finalists]
    traces: dict[int, dict[int, TraceJson]] = {batch.id: {} for batch in wanted}
    for batch_id, trial_id, trace in sorted(found, key=lambda row: row[1]):
        traces[batch_id][trial_id] = trace
    return traces


def mark_sent(session: Session, seen: Batch) -> bool:
    """False if a worker or another scheduler has moved the batch since it was read."""
    was = {"batch": seen.id, "in_stage": seen.stage, "was": seen.state, "last_sent": seen.sent_at}
    return session.connection().execute(_SEND, was).rowcount == 1


def claim(
    session: Session,
    job_id: str,
    batch_id: int,
    stage: Stage,
    worker_id: str,
    lease_s: float,
    tvm_version: str | None = None,
) -> Claim | None:
    """None for a message that is late or a duplicate, and for a worker with another TVM."""
    named = {"of_job": job_id, "batch": batch_id, "in_stage": stage}
    terms = {"worker_id": worker_id, "lease_s": lease_s, "own_tvm": tvm_version}
    claimed = session.connection().execute(_CLAIM, named | terms).first()
    return None if claimed is None else Claim(batch_id, claimed.attempt, claimed.claimed_at)


def hold(session: Session, held: Claim) -> Batch:
    """Lock the batch for a write by the worker that claimed it."""
    if (found := session.execute(_HOLD, _naming(held)).first()) is None:
        raise LeaseLost
    batch, moment = found
    note_time(session, moment)
    return batch


def renew(session: Session, held: Claim, lease_s: float) -> None:
    if not session.connection().execute(_RENEW, _naming(held) | {"lease_s": lease_s}).rowcount:
        raise LeaseLost


def end_trial(
    session: Session, batch: Batch, trial: Trial, outcome: Outcome, error: str | None
) -> None:
    if trial.origin != "default":
        count_outcome(session, batch, outcome)
    trial.finished_at, trial.outcome, trial.error = now(session), outcome, error


def count_outcome(session: Session, batch: Batch, outcome: Outcome) -> None:
    tallies.add(session, "trials", outcome, batch.link.task.class_name)


def pass_to_measure(session: Session, batch: Batch) -> None:
    _move(session, batch, "waiting")
    batch.stage, batch.sent_at = "measure", None


def finish(session: Session, batch: Batch, state: BatchState = "done") -> None:
    finished_at, binary = now(session), batch.binary_blob
    _move(session, batch, state)
    batch.finished_at, batch.binary_blob = finished_at, None
    blobs.release(session, [binary])


def cancel(session: Session, batch_id: int) -> None:
    """Drop its unfinished trials and give their budget back. The job's row must be locked."""
    batch = _lock(session, batch_id)
    if batch is None or batch.finished_at is not None:
        return
    unfinished = delete(Trial).filter_by(batch_id=batch.id, finished_at=None)
    binaries = session.scalars(unfinished.returning(Trial.binary_blob)).all()
    if batch.kind == "trials":
        _reserve(batch.link, -len(binaries))
    finish(session, batch, "cancelled")
    blobs.release(session, binaries)


def give_back(session: Session, batch: Batch, cause: str | None) -> None:
    """Return a claimed batch to its queue. With a cause, the loss counts against it."""
    _move(session, batch, "waiting")
    batch.losses += cause is not None
    trials = members(session, batch)
    if batch.losses >= LOSSES_TO_SPLIT and batch.kind == "trials" and len(trials) > 1:
        _split(session, batch, trials)
    elif batch.losses >= MAX_LOSSES:
        _fail(session, batch, trials, cause)


def expire_leases(session: Session, blameless_before: datetime) -> Sequence[Batch]:
    """Leases that ran out by that time did so during an outage, through no fault of the batch."""
    expired = select(Batch).where(Batch.finished_at.is_(None), Batch.lease_expires_at <= Now())
    found = session.scalars(expired.with_for_update(key_share=True, skip_locked=True)).all()
    for batch in found:
        tallies.add(session, "lease_expiries", batch.stage, batch.link.task.class_name)
        blameless = batch.lease_expires_at is None or batch.lease_expires_at <= blameless_before
        give_back(session, batch, None if blameless else "its worker stopped answering")
    return found


def _naming(held: Claim) -> dict[str, object]:
    return {"batch": held.batch_id, "held_attempt": held.attempt, "held_since": held.claimed_at}


def _split(session: Session, batch: Batch, trials: Sequence[Trial]) -> None:
    """Give each trial a batch of its own, so that one which kills workers fails alone."""
    for trial in trials:
        alone = Batch(link_id=batch.link_id, kind="trials", size=1, stage=batch.stage)
        session.add(alone)
        session.flush()
        trial.batch_id = alone.id
    finish(session, batch)


def _fail(session: Session, batch: Batch, trials: Sequence[Trial], cause: str | None) -> None:
    message = f"its batch was lost {batch.losses} times while in the {batch.stage} stage: {cause}"
    outcome: Outcome = "build_error" if batch.stage == "build" else "run_error"
    if batch.kind != "race":
        binaries = [trial.binary_blob for trial in trials]
        for trial in trials:
            end_trial(session, batch, trial, outcome, message)
            trial.binary_blob = None
        blobs.release(session, binaries)
    if batch.kind == "export":
        model = session.get_one(Model, batch.link.job_id)
        model.state, model.error = "failed", message
    elif batch.kind != "trials":
        batch.link.error = message
    finish(session, batch)


def _lock(session: Session, batch_id: int) -> Batch | None:
    session.flush()
    return session.get(Batch, batch_id, with_for_update={"key_share": True}, populate_existing=True)


def _move(session: Session, batch: Batch, state: BatchState) -> None:
    if batch.state == "claimed" and batch.claimed_at is not None:
        _count_times(session, batch, batch.claimed_at)
    batch.state, batch.worker_id, batch.lease_expires_at = state, None, None


def _count_times(session: Session, batch: Batch, claimed_at: datetime) -> None:
    labels = batch.stage, batch.link.task.class_name
    waited_s = (claimed_at - (batch.sent_at or claimed_at)).total_seconds()
    held_s = max(0, (now(session) - claimed_at).total_seconds())
    tallies.add(session, "queue_waits", *labels)
    tallies.add(session, "queue_wait_s", *labels, amount=waited_s)
    tallies.add_stage(session, *labels, held_s)
    job_id = batch.link.job_id
    tallies.add_to_job(session, job_id, "queue", waited_s)
    tallies.add_to_job(
        session, job_id, batch.stage if batch.kind == "trials" else batch.kind, held_s
    )
    holder = {"worker": batch.worker_id}
    if batch.stage == "measure" and (device_id := session.connection().scalar(_DEVICE, holder)):
        tallies.add(session, "device_s", str(device_id), amount=held_s)


def _reserve(link: Link, count: int) -> None:
    job: Job = link.job
    link.trials_reserved += count
    job.trials_reserved += count
