"""Runs a link's final race, or the playoff between its rivals' winners."""

from functools import partial

from tunefleet.protocol.queues import BatchMessage
from tunefleet_db.queries import races, trials
from tunefleet_db.tables import Batch
from tunefleet_workers.lease import Lease
from tunefleet_workers.measure import final_race
from tunefleet_workers.measure.station import Station


def race(station: Station, lease: Lease, message: BatchMessage) -> str:
    finalists = station.fetch(message).requests
    with station.database.read() as session:
        batch = session.get_one(Batch, message.batch)
        record = races.record_playoff if batch.among_rivals else races.record_race
        duration_s = final_race.duration_after(batch.link.trials_reserved)
        known_s = trials.clock_times(session, finalists)
    found = final_race.run_race(station.device, finalists, known_s, message.batch, duration_s)
    station.before_storing(placing.measured for placing in found.placings)
    lease.write(partial(record, device_id=station.device_id, race=found))
    return f"raced {len(found.placings)} finalists" + ", on a busy device" * found.is_disturbed
