"""Claiming a batch, holding it, and moving it on: waiting, sent, claimed, through both stages.

Rows are locked in the order job, batch, link or task, trial.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from sqlalchemy import Text, and_, bindparam, select, update
from sqlalchemy.orm import Session

from tunefleet.protocol.queues import BatchKind
from tunefleet_db.columns import FromNow, IsAmong, Now, Unhurried, note_time, now
from tunefleet_db.prepared import Prepared
from tunefleet_db.queries import blobs, cluster, tallies
from tunefleet_db.tables import Batch, BatchState, Link, Stage, Task, Worker

_CHANGING = ("stage", "state", "losses", "binary_blob", "sent_at", "finished_at")

_ONE = update(Batch).where(Batch.id == bindparam("batch"))
_IF_FREE = (
    select(Batch.id)
    .filter_by(id=bindparam("batch"))
    .with_for_update(key_share=True, skip_locked=True)
)
_SEND = Prepared(
    _ONE.filter_by(stage=bindparam("in_stage"), state=bindparam("was"))
    .where(Batch.id.in_(_IF_FREE.correlate(None)))
    .where(Batch.sent_at.is_not_distinct_from(bindparam("last_sent")))
    .values(state="sent", sent_at=Now())
)
_CLAIM = Prepared(
    _ONE.filter_by(stage=bindparam("in_stage"), state="sent")
    .where(Batch.link_id.in_(select(Link.id).filter_by(job_id=bindparam("of_job"))))
    .where(cluster.accepts(bindparam("own_version", type_=Text)))
    .values(state="claimed", attempt=Batch.attempt + 1, worker_id=bindparam("worker"))
    .values(claimed_at=Now(), lease_expires_at=FromNow("lease_s"))
    .returning(Batch.attempt, Batch.claimed_at)
)
_IS_STILL_CLAIMED = and_(
    Batch.state == "claimed",
    Batch.attempt == bindparam("held_attempt"),
    Batch.claimed_at == bindparam("held_since"),
)
RENEWAL = _ONE.where(_IS_STILL_CLAIMED).values(lease_expires_at=FromNow("lease_s"))
_RENEW = Prepared(RENEWAL.returning(Unhurried()))
_MOVE = Prepared(
    _ONE.values({name: bindparam(f"new_{name}") for name in _CHANGING}).values(
        worker_id=None, lease_expires_at=None
    )
)
_LOCKED = (
    select(Now(), Batch.id, Batch.kind, Batch.among_rivals, Batch.attempt, Batch.claimed_at)
    .add_columns(Batch.link_id, Link.job_id, Link.task_id, Task.class_name)
    .add_columns(select(Worker.device_id).where(Worker.id == Batch.worker_id).scalar_subquery())
    .add_columns(*(getattr(Batch, name) for name in _CHANGING))
    .select_from(Batch)
    .join(Link)
    .join(Task)
    .with_for_update(key_share=True, of=Batch)
)
_LOCK = Prepared(_LOCKED.where(IsAmong(Batch.id, "batches")).order_by(Batch.id))
_HOLD = Prepared(_LOCKED.where(Batch.id == bindparam("batch"), _IS_STILL_CLAIMED))
_CANCEL = (
    update(Batch)
    .where(IsAmong(Batch.id, "batches"))
    .values(state="cancelled", finished_at=Now(), binary_blob=None)
    .values(worker_id=None, lease_expires_at=None)
)


class LeaseLost(Exception):
    """The batch was cancelled, or has passed to another worker."""


@dataclass(frozen=True)
class Claim:
    batch_id: int
    attempt: int
    claimed_at: datetime
    """SQLite gives a deleted batch's id to the next one, so the attempt alone may repeat."""

    @property
    def parameters(self) -> dict[str, object]:
        return {"batch": self.batch_id, "held_attempt": self.attempt, "held_since": self.claimed_at}


@dataclass
class Held:
    """A batch that this transaction has locked. Moving it writes the fields from `stage` on."""

    id: int
    kind: BatchKind
    among_rivals: bool
    attempt: int
    claimed_at: datetime | None
    link_id: int
    job_id: str
    task_id: int
    class_name: str
    device_id: int | None
    stage: Stage
    state: BatchState
    losses: int
    binary_blob: str | None
    sent_at: datetime | None
    finished_at: datetime | None
    worked_s: float | None = None
    """If it has not had its worker's slot for all of its claim."""

    def link(self, session: Session) -> Link:
        return session.get_one(Link, self.link_id)


def mark_sent(session: Session, seen: Batch) -> bool:
    """False if someone has moved the batch since it was read, or is moving it now.

    A sender may lack the job's lock, so if it waited for a batch it could deadlock with a cancel.
    """
    was = {"in_stage": seen.stage, "was": seen.state, "last_sent": seen.sent_at}
    return _SEND.run(session, batch=seen.id, **was) == 1


def claim(
    session: Session,
    job_id: str,
    batch_id: int,
    stage: Stage,
    worker_id: str,
    lease_s: float,
    version: str | None = None,
) -> Claim | None:
    """None for a message that is late or a duplicate, and for a worker of another version."""
    terms = {"worker": worker_id, "lease_s": lease_s, "own_version": version}
    claimed = _CLAIM.rows(session, batch=batch_id, of_job=job_id, in_stage=stage, **terms)
    return Claim(batch_id, *claimed[0]) if claimed else None


def renew(session: Session, own: Claim, lease_s: float) -> None:
    if not _RENEW.rows(session, lease_s=lease_s, **own.parameters):
        raise LeaseLost


def hold(session: Session, own: Claim) -> Held:
    """Lock the batch for a write by the worker that claimed it."""
    return _held(session, _HOLD.rows(session, **own.parameters))


def lock(session: Session, batch_id: int) -> Held:
    """Whoever has claimed it. Raises `LeaseLost` if it has been deleted."""
    session.flush()
    return _held(session, _LOCK.rows(session, batches=[batch_id]))


def cancel_open(session: Session, batch_ids: Sequence[int]) -> list[Held]:
    """Returns those that were still open, as they were. Their blobs are the caller's to release."""
    session.flush()
    locked = [_held(session, [row]) for row in _LOCK.rows(session, batches=list(batch_ids))]
    cancelled = [batch for batch in locked if batch.finished_at is None]
    session.connection().execute(_CANCEL, {"batches": [batch.id for batch in cancelled]})
    for batch in cancelled:
        _end_claim(session, batch)
        _expire(session, batch)
    return cancelled


def pass_to_measure(session: Session, batch: Held) -> None:
    _end_claim(session, batch)
    batch.stage, batch.state, batch.sent_at = "measure", "waiting", None
    _write(session, batch)


def put_back(session: Session, batch: Held) -> None:
    _end_claim(session, batch)
    batch.state = "waiting"
    _write(session, batch)


def take_all_back(session: Session) -> None:
    """With no blame. What their workers have yet to write is refused."""
    claimed = update(Batch).where(Batch.worker_id.is_not(None))
    session.execute(claimed.values(state="waiting", worker_id=None, lease_expires_at=None))


def finish(session: Session, batch: Held) -> None:
    _end_claim(session, batch)
    binary, batch.binary_blob = batch.binary_blob, None
    batch.state, batch.finished_at = "done", now(session)
    _write(session, batch)
    blobs.release(session, [binary])


def _held(session: Session, rows: Sequence[Any]) -> Held:
    if not rows:
        raise LeaseLost
    moment, *fields = rows[0]
    note_time(session, moment)
    return Held(*fields)


def _write(session: Session, batch: Held) -> None:
    _MOVE.run(session, batch=batch.id, **{f"new_{n}": getattr(batch, n) for n in _CHANGING})
    _expire(session, batch)


def _expire(session: Session, batch: Held) -> None:
    if loaded := session.identity_map.get(session.identity_key(Batch, batch.id)):
        session.expire(loaded)


def _end_claim(session: Session, batch: Held) -> None:
    """Counts the time that it has waited and been held, if it is claimed."""
    if batch.state != "claimed" or batch.claimed_at is None:
        return
    labels = batch.stage, batch.class_name
    waited_s = (batch.claimed_at - (batch.sent_at or batch.claimed_at)).total_seconds()
    held_s = max(0, (now(session) - batch.claimed_at).total_seconds())
    held_s = min(held_s, batch.worked_s or held_s)
    tallies.add(session, "queue_waits", *labels)
    tallies.add(session, "queue_wait_s", *labels, amount=waited_s)
    tallies.add_stage(session, *labels, held_s)
    tallies.add_to_job(session, batch.job_id, "queue", waited_s)
    work = batch.stage if batch.kind == "trials" else batch.kind
    tallies.add_to_job(session, batch.job_id, work, held_s)
    if batch.stage == "measure" and batch.device_id:
        tallies.add(session, "device_s", str(batch.device_id), amount=held_s)
