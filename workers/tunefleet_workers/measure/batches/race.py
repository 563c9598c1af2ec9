"""Runs a link's final race, or the playoff between its rivals' winners."""

from collections.abc import Sequence
from functools import partial

from sqlalchemy.orm import Session

from tunefleet.core.measurements import Placing
from tunefleet.protocol.queues import BatchMessage
from tunefleet_db.queries import leases, results, trials
from tunefleet_db.tables import Batch
from tunefleet_workers.lease import Lease
from tunefleet_workers.measure import final_race
from tunefleet_workers.measure.station import Station


def race(station: Station, lease: Lease, message: BatchMessage) -> str:
    with station.database.read() as session:
        batch = session.get_one(Batch, message.batch)
        record = _record_playoff if batch.among_rivals else results.record_race
        duration_s = final_race.duration_after(batch.link.trials_reserved)
    finalists = station.fetch(message).requests
    placings = final_race.run_race(station.device, finalists, message.batch, duration_s)
    station.before_storing(placing.measured for placing in placings)
    lease.write(partial(record, device_id=station.device_id, placings=placings))
    return f"raced {len(placings)} finalists"


def _record_playoff(
    session: Session, batch: leases.Held, device_id: int, placings: Sequence[Placing]
) -> None:
    """Each implementation's finalists keep their order, on the scale of this race."""
    by_trial = {placing.measured.trial_id: placing for placing in placings}
    for link, winner in trials.winners_of(session, batch.link(session).rivals).items():
        if (placing := by_trial.get(winner.id)) is None:
            continue
        finalists = trials.finalists_of(session, link)
        before_s = next((f.latency_s for f in finalists if f.trial_id == winner.id), None)
        if placing.latency_s and before_s:
            scale = placing.latency_s / before_s
            for finalist in finalists:
                finalist.latency_s = finalist.latency_s and finalist.latency_s * scale
        results.place(session, link.id, device_id, placing)
    results.end_race(session, batch, device_id, placings)
