"""Runs a link's final race, or the playoff between its rivals' winners."""

from contextlib import suppress
from functools import partial

from tunefleet.protocol.children import Fault
from tunefleet.protocol.queues import BatchMessage
from tunefleet_db.queries import races, standings, trials
from tunefleet_db.tables import Batch
from tunefleet_workers.lease import Lease
from tunefleet_workers.measure import final_race
from tunefleet_workers.measure.messages import Setup
from tunefleet_workers.measure.station import Station


def race(station: Station, lease: Lease, message: BatchMessage) -> str:
    with station.database.read() as session:
        batch = session.get_one(Batch, message.batch)
        is_a_models = batch.among_rivals and batch.link.kernel is not None
    return (_race_implementations if is_a_models else _race_finalists)(station, lease, message)


def _race_implementations(station: Station, lease: Lease, message: BatchMessage) -> str:
    """A model's rivals differ in their layouts, so each runs on tensors of its own."""
    with station.database.read() as session:
        link = session.get_one(Batch, message.batch).link
        limit_s, rivals = link.job.run_timeout_s, {}
        for rival, winner in standings.winners_of(session, link.rivals).items():
            if winner.origin != "default" and (library := trials.library_of(session, winner)):
                task = rival.task
                rivals[rival.id] = (
                    Setup(task.workload.signature, task.conditions, None, None),
                    library,
                )
    times_s: dict[int, float] = {}
    # Their own times will then have to do.
    with suppress(Fault):
        if rivals:
            found = station.device.race_rivals(list(rivals.values()), limit_s)
            times_s = dict(zip(rivals, found, strict=True))
    lease.write(partial(races.record_rivals_times, times_s=times_s))
    return f"raced {len(times_s)} implementations"


def _race_finalists(station: Station, lease: Lease, message: BatchMessage) -> str:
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
