"""What a race leaves behind: its link's result, and a new ranking of the task's trials."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from sqlalchemy import delete, func, select
from sqlalchemy.orm import Session

from tunefleet.core.measurements import Placing, Race
from tunefleet.core.ranking import on_one_scale
from tunefleet_db.queries import leases, results, standings, trials
from tunefleet_db.queries.leases import Held
from tunefleet_db.tables import Finalist, Link, RaceResult, Trial


def record_race(session: Session, batch: Held, device_id: int, race: Race) -> None:
    link = batch.link(session)
    link.disturbed = race.is_disturbed
    _add_results(session, link.task_id, device_id, race.placings, not race.is_spoilt)
    for placing in _as_known_before(session, link, race) if race.is_spoilt else race.placings:
        _place(session, link, device_id, placing)
    _end(session, batch, device_id, race)


def record_playoff(session: Session, batch: Held, device_id: int, race: Race) -> None:
    """Each implementation's finalists keep their order, on the scale of this race."""
    by_trial = {placing.measured.trial_id: placing for placing in race.placings}
    winners = standings.winners_of(session, batch.link(session).rivals)
    for link, winner in sorted(winners.items(), key=lambda pair: pair[0].task_id):
        if (placing := by_trial.get(winner.id)) is None:
            continue
        link.disturbed |= race.is_disturbed
        _add_results(session, link.task_id, device_id, [placing], not race.is_spoilt)
        if race.is_spoilt:
            continue
        finalists = trials.finalists_of(session, link)
        before_s = next((f.latency_s for f in finalists if f.trial_id == winner.id), None)
        if placing.latency_s and before_s:
            scale = placing.latency_s / before_s
            for finalist in finalists:
                finalist.latency_s = finalist.latency_s and finalist.latency_s * scale
        _place(session, link, device_id, placing)
    _end(session, batch, device_id, race)


def record_rivals_times(session: Session, batch: Held, times_s: Mapping[int, float]) -> None:
    """By link, for the implementations of one of a model's operators."""
    for link_id, seconds in times_s.items():
        session.get_one(Link, link_id).playoff_s = seconds
    leases.finish(session, batch)


def forget_device(session: Session, device_id: int) -> None:
    """As if its races had never been run."""
    session.execute(delete(Finalist).filter_by(device_id=device_id))
    forgotten = delete(RaceResult).filter_by(device_id=device_id).returning(RaceResult.task_id)
    for task_id in sorted(set(session.scalars(forgotten))):
        results.lock_task(session, task_id)
        _rank(session, task_id)


def _add_results(
    session: Session, task_id: int, device_id: int, placings: Sequence[Placing], timed: bool
) -> None:
    """A timeout says nothing against a trial, since another job may allow it longer."""
    results.lock_task(session, task_id)
    latest = session.scalar(select(func.max(RaceResult.race)).filter_by(task_id=task_id)) or 0
    for placing in placings:
        measured = placing.measured
        trial = session.get_one(Trial, measured.trial_id)
        if measured.outcome == "ok" and trial.weakly_verified:
            trial.weakly_verified = False
            trial.relative_error = measured.relative_error
            trial.absolute_error = measured.absolute_error
        if timed if measured.outcome == "ok" else measured.outcome != "run_timeout":
            session.add(
                RaceResult(
                    task_id=task_id,
                    race=latest + 1,
                    trial_id=trial.id,
                    device_id=device_id,
                    latency_s=placing.latency_s,
                    spread=placing.spread,
                    error=measured.error,
                )
            )
    _rank(session, task_id)


def _rank(session: Session, task_id: int) -> None:
    query = select(RaceResult).filter_by(task_id=task_id).order_by(RaceResult.race)
    rows = session.scalars(query.where(RaceResult.error.is_(None))).all()
    races: dict[int, dict[int, float]] = defaultdict(dict)
    for row in rows:
        races[row.race][row.trial_id] = row.latency_s or 0
    ratios = {row.trial_id: ratio for row in rows if (ratio := row.trial.anchor_ratio)}
    times = on_one_scale(races.values(), ratios)
    for row in reversed(rows):
        row.standing_s = times.pop(row.trial_id, None)


def _as_known_before(session: Session, link: Link, race: Race) -> list[Placing]:
    """The race has only verified its finalists, so they keep the times that they came with."""
    terms = standings.Terms.of(link.job, built=True)
    ranked = standings.of_tasks(session, [link.task_id], terms, len(race.placings))[link.task_id]
    known_s = {standing.trial.id: standing.latency_s for standing in ranked}
    return [
        Placing(p.measured, known_s.get(p.measured.trial_id), p.spread) if p.latency_s else p
        for p in race.placings
    ]


def _place(session: Session, link: Link, device_id: int, placing: Placing) -> None:
    """Give a link's finalist its time, or the reason why it has none."""
    trial_id = placing.measured.trial_id
    if (finalist := session.get(Finalist, (link.id, trial_id))) is None:
        session.add(finalist := Finalist(link_id=link.id, trial_id=trial_id))
    finalist.latency_s, finalist.spread = placing.latency_s, placing.spread
    finalist.device_id = device_id
    if placing.measured.outcome != "run_timeout":
        finalist.error = placing.measured.error


def _end(session: Session, batch: Held, device_id: int, race: Race) -> None:
    if not race.is_spoilt:
        results.add_measurements(session, batch, device_id, [p.measured for p in race.placings])
    leases.finish(session, batch)
