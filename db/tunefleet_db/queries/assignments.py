"""What a measure worker reads before it can start on a batch."""

from typing import Any, NamedTuple

from sqlalchemy import bindparam, case, func, select
from sqlalchemy.orm import Session, aliased

from tunefleet.core.conditions import Tolerance
from tunefleet.core.libraries import Library
from tunefleet.protocol.queues import BatchKind
from tunefleet_db.columns import ONE
from tunefleet_db.prepared import Prepared
from tunefleet_db.queries import batches, blobs, standings, trials
from tunefleet_db.queries.leases import LeaseLost
from tunefleet_db.tables import Batch, Blob, Job, Link, Task, Trial

_Anchor = aliased(Trial)
_RTOL = func.coalesce(Job.rtol, Task.default_rtol, 0.0)
_BEST_RATIO = (
    select(Trial.anchor_ratio)
    .where(trials.is_accepted(Task.id, _RTOL, Job.atol))
    .order_by(Trial.anchor_ratio)
    .limit(ONE)
)
_TERMS = Prepared(
    select(Job.run_timeout_s, _RTOL, Job.atol, func.coalesce(_BEST_RATIO.scalar_subquery(), 1.0))
    .add_columns(Batch.binary_blob, Task.reference_blob, _Anchor.binary_blob, _Anchor.packed)
    .add_columns(case((~_Anchor.withdrawn, _Anchor.latency_s)), Task.integer_bits, Task.class_name)
    .select_from(Batch)
    .join(Link)
    .join(Job)
    .join(Task, Task.id == Link.task_id)
    .outerjoin(_Anchor, (_Anchor.task_id == Task.id) & _Anchor.is_anchor)
    .where(Batch.id == bindparam("batch"))
)
_BINARIES = Prepared(
    batches.UNFINISHED.with_only_columns(
        Trial.id, Trial.packed, Blob.key, Blob.content, Blob.size
    ).join(Blob, Blob.key == Trial.binary_blob)
)


class Terms(NamedTuple):
    limit_s: float
    rtol: float
    atol: float
    best_ratio: float
    widened_blob: str | None
    reference_blob: str | None
    anchor_blob: str | None
    anchor_packed: list[dict[str, Any]] | None
    anchor_s: float | None
    integer_bits: list[int] | None
    class_name: str

    @property
    def tolerance(self) -> Tolerance:
        return Tolerance(rtol=self.rtol, atol=self.atol)


def terms_of(session: Session, batch_id: int) -> Terms:
    if not (rows := _TERMS.rows(session, batch=batch_id)):
        raise LeaseLost
    return Terms(*rows[0])


def libraries_in(session: Session, batch_id: int, kind: BatchKind) -> dict[int, Library]:
    """By trial, for those that the batch has yet to finish."""
    if kind != "race":
        rows = _BINARIES.rows(session, batch=batch_id)
        return {
            trial_id: trials.as_library(blobs.completed(session, key, first, size), packed)
            for trial_id, packed, key, first, size in rows
        }
    race = session.get_one(Batch, batch_id)
    if race.among_rivals:
        winners = standings.winners_of(session, race.link.rivals)
        return trials.libraries_of(session, list(winners.values()))
    return trials.libraries_of(session, batches.members(session, race))
