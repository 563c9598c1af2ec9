"""Writes what an offline round found, through the same steps as a worker's results."""

from dataclasses import replace

from sqlalchemy import select
from sqlalchemy.orm import Session

from tunefleet.core.keys import content_key
from tunefleet.core.measurements import Measured
from tunefleet.search.rounds import Entrant, TaskResults
from tunefleet_db.queries import batches, blobs, leases, races, results, trials
from tunefleet_db.queries.leases import Held
from tunefleet_db.tables import TIMEOUTS, Link, Trial


def record(session: Session, link: Link, device_id: int, found: TaskResults) -> None:
    """Ends the link. A trace that the task has measured meanwhile keeps its first result."""
    if found.default_rtol is None:
        link.state, link.error = "failed", found.error or "it was not measured"
        return
    results.lock_task(session, link.task_id)
    if link.task.default_rtol is None:
        link.task.default_rtol = found.default_rtol
    default, *others = found.entrants
    held = leases.lock(session, batches.add_reference(session, link).id)
    (own_default,) = batches.members(session, held)
    (measured,) = _built(session, [(own_default, default)])
    results.record_default(session, held, device_id, measured)

    keys = [content_key(entrant.trace) for entrant in others]
    known = _by_trace(session, link, keys)
    fresh = {k: e for k, e in zip(keys, others, strict=True) if e.measured and k not in known}
    if fresh:
        _record_trials(session, link, device_id, fresh, found.anchor_key)
    stored = _by_trace(session, link, keys)
    _record_race(session, link, device_id, found, [own_default, *map(stored.get, keys)])
    link.state, link.stop_reason = "done", "trials"
    session.flush()


def _record_trials(
    session: Session, link: Link, device_id: int, fresh: dict[str, Entrant], anchor_key: str | None
) -> None:
    new = [
        batches.NewTrial(
            "search",
            each.trace,
            key,
            **(vars(each.point) if each.point else {}),
            predicted_s=each.predicted_s,
        )
        for key, each in fresh.items()
    ]
    (batch,) = batches.add_trials(session, link, new, len(new))
    held: Held = leases.lock(session, batch.id)
    measured = _built(session, [(t, fresh[t.trace_hash]) for t in batches.members(session, held)])
    anchor = trials.anchor_of(session, link.task_id)
    if anchor is None or anchor.trace_hash != anchor_key:
        # They are then related to the task's anchor by the clock.
        measured = [replace(each, anchor_samples_s=[]) for each in measured]
    results.record_trials(session, held, device_id, measured)


def _record_race(
    session: Session, link: Link, device_id: int, found: TaskResults, stored: list[Trial | None]
) -> None:
    """`stored` has each entrant's trial."""
    finalists = {}
    for placing in found.race.placings:
        position = placing.measured.trial_id
        if (trial := stored[position]) is not None and trial.outcome == "ok":
            _give_binary(session, trial, found.entrants[position])
            finalists[trial] = replace(
                placing, measured=replace(placing.measured, trial_id=trial.id)
            )
    if finalists:
        held = leases.lock(session, batches.add_race(session, link, [*finalists]).id)
        races.record_race(
            session, held, device_id, replace(found.race, placings=[*finalists.values()])
        )


def _built(session: Session, pairs: list[tuple[Trial, Entrant]]) -> list[Measured]:
    """Returns their results, under their trials' ids."""
    for trial, entrant in pairs:
        trial.build_s = entrant.build_s
        _give_binary(session, trial, entrant)
    session.flush()
    return [replace(e.measured, trial_id=trial.id) for trial, e in pairs if e.measured]


def _give_binary(session: Session, trial: Trial, entrant: Entrant) -> None:
    if entrant.binary and trial.binary_blob is None:
        trial.binary_blob = blobs.put(session, entrant.binary)
        trial.packed = [tensor.model_dump(mode="json") for tensor in entrant.packed]


def _by_trace(session: Session, link: Link, keys: list[str]) -> dict[str, Trial]:
    """Those of the task's trials that may not be measured again."""
    # Results are written past the rows that the session has loaded.
    session.flush()
    session.expire_all()
    query = select(Trial).filter_by(task_id=link.task_id, withdrawn=False)
    query = query.where(Trial.trace_hash.in_(keys), Trial.origin != "default")
    return {t.trace_hash: t for t in session.scalars(query) if t.outcome not in TIMEOUTS}
