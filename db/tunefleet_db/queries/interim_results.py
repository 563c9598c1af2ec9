"""Right results from the middle of a batch, stored on PostgreSQL in one statement.

Slow trials are written one by one, so these are most of a large fleet's writes. A transaction would
keep one of a pooler's few connections for seven round trips, however far or slow its worker is.
"""

from collections.abc import Sequence
from typing import Any, cast

from sqlalchemy import Table, Text, bindparam, exists, insert, literal, select, update
from sqlalchemy.orm import Session

from tunefleet.core.measurements import Measured
from tunefleet_db import bulk
from tunefleet_db.columns import Now, RowId
from tunefleet_db.prepared import Prepared
from tunefleet_db.queries import leases, tallies
from tunefleet_db.tables import Batch, JournalEntry, Measurement, Trial

_TRIALS, _MEASUREMENTS = cast(Table, Trial.__table__), cast(Table, Measurement.__table__)
_FIGURES = ("relative_error", "absolute_error", "latency_s", "anchor_ratio")
_SAMPLES = ("trial_id", "samples_s", "anchor_samples_s")


def _statement() -> Any:
    device = bindparam("device", type_=RowId)
    held = leases.RENEWAL.returning(Batch.id).cte("held")
    figures = dict(bulk.unnested(_TRIALS, ("id", *_FIGURES)).c.items())
    ended = (
        update(_TRIALS)
        .where(Trial.id == figures.pop("id"), Trial.batch_id == select(held).scalar_subquery())
        # They have ended if this is repeated after a commit whose answer was lost.
        .where(Trial.finished_at.is_(None))
        .values(outcome="ok", device_id=device, finished_at=Now(), **figures)
        .returning(Trial.id)
        .cte("ended")
    )
    samples = bulk.unnested(_MEASUREMENTS, _SAMPLES)
    measured = insert(Measurement).from_select(
        [*_SAMPLES, "device_id", "kind"],
        select(samples, device, literal("trials")).where(samples.c.trial_id.in_(select(ended))),
    )
    entry = select(bindparam("amounts", type_=Text)).where(exists(select(ended)))
    counted = insert(JournalEntry).from_select(["tallies"], entry)
    return select(held).add_cte(measured.cte("measured"), counted.cte("counted"))


_STORE = Prepared(_statement())


def suits(results: Sequence[Measured]) -> bool:
    """Any other result may let a binary go or choose an anchor, as in `results.record_trials`."""
    return all(result.outcome == "ok" and result.anchor_ratio is not None for result in results)


def record(
    session: Session,
    own: leases.Claim,
    lease_s: float,
    class_name: str,
    device_id: int,
    results: Sequence[Measured],
) -> None:
    """Not for a batch's last results. It also renews the lease, or else raises `LeaseLost`."""
    figures = [{"id": r.trial_id} | {name: getattr(r, name) for name in _FIGURES} for r in results]
    samples = [{name: getattr(result, name) for name in _SAMPLES} for result in results]
    arrays = bulk.as_arrays(_TRIALS, figures) | bulk.as_arrays(_MEASUREMENTS, samples)
    amounts = tallies.as_entry({("trials", ("ok", class_name)): len(results)})
    terms = {"lease_s": lease_s, "device": device_id, "amounts": amounts}
    if not _STORE.rows(session, **terms, **arrays, **own.parameters):
        raise leases.LeaseLost
