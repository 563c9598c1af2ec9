"""Which measured trials keep their binaries: the leaders, so that the best can be exported."""

from collections.abc import Mapping

from sqlalchemy import bindparam, select, update
from sqlalchemy.orm import Session

from tunefleet_db.columns import IsAmong
from tunefleet_db.prepared import Prepared
from tunefleet_db.queries import trials
from tunefleet_db.tables import Trial

_KEPT = 16
_SPARE = Prepared(
    select(Trial.anchor_ratio, Trial.id, Trial.binary_blob).where(
        Trial.task_id == bindparam("task"), Trial.anchor_ratio.is_not(None), trials.HAS_SPARE_BINARY
    )
)
_NOT_BEING_DROPPED = (
    select(Trial.id)
    .where(IsAmong(Trial.id, "trials"), trials.HAS_SPARE_BINARY)
    .with_for_update(key_share=True, skip_locked=True)
)
_DROP = Prepared(
    update(Trial)
    .where(Trial.id.in_(_NOT_BEING_DROPPED.correlate(None)))
    .values(binary_blob=None)
    .returning(Trial.id)
)


def keep_leaders(
    session: Session, task_id: int, coming: Mapping[int, float] = {}
) -> tuple[set[int], list[str]]:
    """`coming` has the ratios of trials that are about to be stored.

    Returns which of those are too slow, and the blobs that the stored ones have let go.
    """
    stored = _SPARE.rows(session, task=task_id)
    ratios = {trial_id: ratio for ratio, trial_id, _ in stored} | dict(coming)
    slow = set(sorted(ratios, key=lambda trial_id: (ratios[trial_id], trial_id))[_KEPT:])
    overtaken = {trial_id: binary for _, trial_id, binary in stored if trial_id in slow}
    dropped = _DROP.rows(session, trials=list(overtaken)) if overtaken else ()
    return slow & coming.keys(), [overtaken[trial_id] for (trial_id,) in dropped]
