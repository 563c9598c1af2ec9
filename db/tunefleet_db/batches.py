"""The life of a batch: waiting, sent, claimed, and so on through both stages.

Rows are locked in the order job, batch, link or task, trial.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from sqlalchemy import ColumnElement, and_, delete, select, update
from sqlalchemy.orm import Session

from tunefleet.kernel import EMPTY_TRACE, Outcome, TraceJson, content_key
from tunefleet_db import blobs, tallies
from tunefleet_db.columns import Now, now
from tunefleet_db.models import Batch, BatchState, Finalist, Job, Link, Stage, Trial, Worker

LOSSES_TO_SPLIT = 2
MAX_LOSSES = 4


class LeaseLost(Exception):
    """The batch was cancelled, or has passed to another worker."""


@dataclass(frozen=True)
class Claim:
    batch_id: int
    attempt: int
    claimed_at: datetime
    """SQLite gives a deleted batch's id to the next one, so the attempt alone may repeat."""


def add_reference(session: Session, link: Link) -> None:
    """A batch that computes the task's reference, and times the function as submitted."""
    batch = Batch(link=link, kind="reference", size=1)
    session.add(batch)
    session.flush()
    default = Trial(origin="default", trace=EMPTY_TRACE, trace_hash=content_key(EMPTY_TRACE))
    default.task_id, default.batch_id = link.task_id, batch.id
    session.add(default)


def add_trials(session: Session, link: Link, trials: Sequence[Trial]) -> None:
    """Reserves their budget, so the job's row must be locked."""
    batch = Batch(link=link, kind="trials", size=len(trials))
    session.add(batch)
    session.flush()
    for trial in trials:
        trial.task_id, trial.job_id = link.task_id, link.job_id
        trial.link_id, trial.batch_id = link.id, batch.id
    session.add_all(trials)
    _reserve(link, len(trials))


def add_race(session: Session, link: Link, finalists: Sequence[Trial]) -> None:
    stage = "measure" if all(trial.binary_blob for trial in finalists) else "build"
    session.add(Batch(link=link, kind="race", size=len(finalists), stage=stage))
    session.add_all(Finalist(link_id=link.id, trial_id=trial.id) for trial in finalists)


def open_batches(session: Session, job_id: str | None = None) -> Sequence[Batch]:
    query = select(Batch).where(Batch.finished_at.is_(None)).order_by(Batch.id)
    if job_id is not None:
        query = query.join(Link).where(Link.job_id == job_id)
    return session.scalars(query).all()


def members(session: Session, batch: Batch) -> Sequence[Trial]:
    """The trials that the batch has yet to finish."""
    return session.scalars(select(Trial).where(_is_member(batch)).order_by(Trial.id)).all()


def unbuilt_traces(session: Session, batch: Batch) -> dict[int, TraceJson]:
    """By trial."""
    query = select(Trial.id, Trial.trace).where(_is_member(batch), Trial.binary_blob.is_(None))
    return {row.id: row.trace for row in session.execute(query.order_by(Trial.id))}


def mark_sent(session: Session, seen: Batch) -> bool:
    """False if a worker or another scheduler has moved the batch since it was read."""
    unchanged = update(Batch).filter_by(
        id=seen.id, stage=seen.stage, state=seen.state, sent_at=seen.sent_at
    )
    return bool(session.scalar(unchanged.values(state="sent", sent_at=Now()).returning(Batch.id)))


def claim(
    session: Session, job_id: str, batch_id: int, stage: Stage, worker_id: str, lease_s: float
) -> Claim | None:
    """None for a message that is late or a duplicate."""
    batch = _lock(session, batch_id)
    if batch is None or (batch.link.job_id, batch.stage, batch.state) != (job_id, stage, "sent"):
        return None
    claimed_at = now(session)
    waited_s = (claimed_at - (batch.sent_at or claimed_at)).total_seconds()
    tallies.add(session, "queue_waits", stage, batch.link.task.class_name)
    tallies.add(session, "queue_wait_s", stage, batch.link.task.class_name, amount=waited_s)
    batch.state, batch.worker_id, batch.claimed_at = "claimed", worker_id, claimed_at
    batch.lease_expires_at = claimed_at + timedelta(seconds=lease_s)
    batch.attempt += 1
    return Claim(batch_id, batch.attempt, claimed_at)


def hold(session: Session, held: Claim) -> Batch:
    """Lock the batch for a write by the worker that claimed it."""
    batch = _lock(session, held.batch_id)
    if batch is None or batch.state != "claimed":
        raise LeaseLost
    if (batch.attempt, batch.claimed_at) != (held.attempt, held.claimed_at):
        raise LeaseLost
    return batch


def renew(session: Session, held: Claim, lease_s: float) -> None:
    hold(session, held).lease_expires_at = now(session) + timedelta(seconds=lease_s)


def end_trial(
    session: Session, batch: Batch, trial: Trial, outcome: Outcome, error: str | None, at: datetime
) -> None:
    if trial.origin != "default":
        tallies.add(session, "trials", outcome, batch.link.task.class_name)
    trial.outcome, trial.error, trial.finished_at = outcome, error, at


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
    unfinished = delete(Trial).filter_by(batch_id=batch.id, outcome=None)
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


def _is_member(batch: Batch) -> ColumnElement[bool]:
    if batch.kind == "race":
        return Trial.id.in_(select(Finalist.trial_id).filter_by(link_id=batch.link_id))
    return and_(Trial.batch_id == batch.id, Trial.outcome.is_(None))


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
    finished_at = now(session)
    if batch.kind != "race":
        binaries = [trial.binary_blob for trial in trials]
        for trial in trials:
            end_trial(session, batch, trial, outcome, message, finished_at)
            trial.binary_blob = None
        blobs.release(session, binaries)
    if batch.kind != "trials":
        batch.link.error = message
    finish(session, batch)


def _lock(session: Session, batch_id: int) -> Batch | None:
    session.flush()
    return session.get(Batch, batch_id, with_for_update={"key_share": True}, populate_existing=True)


def _move(session: Session, batch: Batch, state: BatchState) -> None:
    if batch.state == "claimed" and batch.claimed_at is not None:
        held_s = (now(session) - batch.claimed_at).total_seconds()
        tallies.add_stage(session, batch.stage, batch.link.task.class_name, held_s)
        if device_id := session.scalar(select(Worker.device_id).filter_by(id=batch.worker_id)):
            tallies.add(session, "device_s", str(device_id), amount=held_s)
    batch.state, batch.worker_id, batch.lease_expires_at = state, None, None


def _reserve(link: Link, count: int) -> None:
    job: Job = link.job
    link.trials_reserved += count
    job.trials_reserved += count
