"""What becomes of a batch whose claim ends without a result: tried again, split, or failed."""

from collections.abc import Sequence
from datetime import datetime

from sqlalchemy import select
from sqlalchemy.orm import Session

from tunefleet.core.measurements import Outcome
from tunefleet_db.columns import Now
from tunefleet_db.queries import batches, blobs, job_models, leases, tallies
from tunefleet_db.queries.leases import Held
from tunefleet_db.tables import Batch, Model, Trial

LOSSES_TO_SPLIT = 2
MAX_LOSSES = 4

_EXPIRED = (
    select(Batch.id, Batch.lease_expires_at)
    .where(Batch.finished_at.is_(None), Batch.lease_expires_at <= Now())
    .with_for_update(key_share=True, skip_locked=True)
)


def give_back(session: Session, batch: Held, cause: str | None) -> None:
    """Return a claimed batch to its queue. With a cause, the loss counts against it."""
    batch.losses += cause is not None
    leases.put_back(session, batch)
    trials = batches.members(session, batch)
    if batch.losses >= LOSSES_TO_SPLIT and batch.kind == "trials" and len(trials) > 1:
        _split(session, batch, trials)
    elif batch.losses >= MAX_LOSSES:
        _fail(session, batch, trials, cause)


def expire_leases(session: Session, blameless_before: datetime) -> list[Held]:
    """Leases that ran out by that time did so during an outage, through no fault of the batch."""
    expired = []
    for batch_id, expired_at in session.execute(_EXPIRED).all():
        expired.append(batch := leases.lock(session, batch_id))
        tallies.add(session, "lease_expiries", batch.stage, batch.class_name)
        blameless = expired_at is None or expired_at <= blameless_before
        give_back(session, batch, None if blameless else "its worker stopped answering")
    return expired


def _split(session: Session, batch: Held, trials: Sequence[Trial]) -> None:
    """Give each trial a batch of its own, so that one which kills workers fails alone."""
    for trial in trials:
        alone = Batch(link_id=batch.link_id, kind="trials", size=1, stage=batch.stage)
        session.add(alone)
        session.flush()
        trial.batch_id = alone.id
    leases.finish(session, batch)


def _fail(session: Session, batch: Held, trials: Sequence[Trial], cause: str | None) -> None:
    message = f"its batch was lost {batch.losses} times while in the {batch.stage} stage: {cause}"
    outcome: Outcome = "build_error" if batch.stage == "build" else "run_error"
    if batch.kind != "race":
        binaries = [trial.binary_blob for trial in trials]
        for trial in trials:
            batches.end_trial(session, batch, trial, outcome, message)
            trial.binary_blob = None
        blobs.release(session, binaries)
    if batch.kind == "export":
        job_models.fail_draft(session.get_one(Model, batch.job_id), message)
    elif batch.kind != "trials" and not (batch.among_rivals and batch.link(session).kernel):
        batch.link(session).error = message
    leases.finish(session, batch)
