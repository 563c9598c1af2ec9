"""What workers write. Each function takes a batch that `batches.hold` has locked."""

from collections.abc import Sequence
from dataclasses import dataclass

from sqlalchemy import bindparam, insert, select, update
from sqlalchemy.orm import Session

from tunefleet.kernel import Library, Outcome
from tunefleet.measurements import Measured, Placing
from tunefleet_db import batches, blobs, playoffs, trials
from tunefleet_db.columns import now
from tunefleet_db.models import Batch, Finalist, Measurement, Task, Trial

_BINARIES_KEPT = 16
_SLOW = (
    select(Trial.id, Trial.binary_blob)
    .where(Trial.task_id == bindparam("task"), Trial.anchor_ratio.is_not(None))
    .where(trials.HAS_SPARE_BINARY)
    .order_by(Trial.anchor_ratio)
    .offset(_BINARIES_KEPT)
)
_DROP_BINARIES = (
    update(Trial)
    .where(Trial.id.in_(bindparam("trials", expanding=True)), trials.HAS_SPARE_BINARY)
    .values(binary_blob=None)
)


@dataclass(frozen=True)
class Built:
    trial_id: int
    build_s: float | None
    binary: Library | None = None
    outcome: Outcome | None = None
    error: str | None = None


def record_builds(
    session: Session, batch: Batch, builds: Sequence[Built], reference: bytes | None = None
) -> None:
    finished_at = now(session)
    waiting = {trial.id: trial for trial in batches.members(session, batch)}
    keys = iter(blobs.put_all(session, [built.binary.content for built in builds if built.binary]))
    for built in builds:
        trial = waiting[built.trial_id]
        if built.binary is not None:
            trial.binary_blob = next(keys)
            trial.packed = [tensor.model_dump(mode="json") for tensor in built.binary.packed]
            trial.build_s = trial.build_s or built.build_s
        elif batch.kind == "race":
            # Not the trace's fault, as it has been built before: it only sits this race out.
            session.delete(session.get_one(Finalist, (batch.link_id, trial.id)))
        else:
            outcome = built.outcome or "build_error"
            batches.end_trial(session, batch, trial, outcome, built.error, finished_at)
    if reference is not None:
        batch.binary_blob = blobs.put(session, reference)
    if batch.kind == "reference" and builds[0].binary is None:
        batch.link.error = f"the function as submitted does not build: {builds[0].error}"
    if any(trial.binary_blob for trial in waiting.values()):
        batches.pass_to_measure(session, batch)
    else:
        batches.finish(session, batch)


def record_trials(
    session: Session, batch: Batch, device_id: int, results: Sequence[Measured]
) -> None:
    """Store some of a batch's results. The first verified ones of a task choose its anchor."""
    task_id = batch.link.task_id
    _lock_task(session, task_id)
    finished, left = _finish_trials(session, batch, device_id, results)
    unpaired = [trial for trial in finished if trial.latency_s and trial.anchor_ratio is None]
    anchor = trials.anchor_of(session, task_id) if unpaired else None
    if anchor is None and (verified := [trial for trial in unpaired if trial.outcome == "ok"]):
        anchor = min(verified, key=lambda trial: trial.latency_s or 0)
        anchor.is_anchor = True
    for trial in unpaired:
        if anchor is not None and anchor.latency_s and trial.latency_s:
            trial.anchor_ratio = trial.latency_s / anchor.latency_s
    _drop_slow_binaries(session, task_id)
    if not left:
        batches.finish(session, batch)


def record_reference(
    session: Session,
    batch: Batch,
    device_id: int,
    default: Measured,
    reference: bytes,
    default_rtol: float,
) -> None:
    task = _lock_task(session, batch.link.task_id)
    if task.reference_blob is None:
        task.reference_blob, task.default_rtol = blobs.put(session, reference), default_rtol
    _finish_trials(session, batch, device_id, [default])
    batches.finish(session, batch)


def record_no_reference(
    session: Session, batch: Batch, device_id: int, default: Measured, error: str
) -> None:
    _finish_trials(session, batch, device_id, [default])
    batch.link.error = error
    batches.finish(session, batch)


def record_race(
    session: Session, batch: Batch, device_id: int, placings: Sequence[Placing]
) -> None:
    record = playoffs.record if batch.among_rivals else _place_finalists
    record(session, batch, device_id, placings)
    _add_measurements(session, batch, device_id, [placing.measured for placing in placings])
    batches.finish(session, batch)


def _place_finalists(
    session: Session, batch: Batch, device_id: int, placings: Sequence[Placing]
) -> None:
    for placing in placings:
        finalist = session.get_one(Finalist, (batch.link_id, placing.measured.trial_id))
        finalist.latency_s, finalist.spread = placing.latency_s, placing.spread
        finalist.device_id = device_id
        if placing.measured.outcome != "run_timeout":
            finalist.error = placing.measured.error


def _lock_task(session: Session, task_id: int) -> Task:
    session.flush()
    return session.get_one(
        Task, task_id, with_for_update={"key_share": True}, populate_existing=True
    )


def _finish_trials(
    session: Session, batch: Batch, device_id: int, results: Sequence[Measured]
) -> tuple[list[Trial], int]:
    """Returns them, and how many of the batch's trials are left."""
    finished_at, finished, dropped = now(session), [], []
    waiting = {trial.id: trial for trial in batches.members(session, batch)}
    for result in results:
        # Missing if this write is being repeated after a commit whose answer was lost.
        if (trial := waiting.get(result.trial_id)) is None:
            continue
        batches.end_trial(session, batch, trial, result.outcome, result.error, finished_at)
        trial.device_id = device_id
        trial.relative_error, trial.absolute_error = result.relative_error, result.absolute_error
        trial.latency_s, trial.anchor_ratio = result.latency_s, result.anchor_ratio
        if result.outcome != "ok":
            dropped.append(trial.binary_blob)
            trial.binary_blob = None
        finished.append(trial)
    _add_measurements(session, batch, device_id, [r for r in results if r.trial_id in waiting])
    blobs.release(session, dropped)
    return finished, len(waiting) - len(finished)


def _add_measurements(
    session: Session, batch: Batch, device_id: int, results: Sequence[Measured]
) -> None:
    rows = [
        {
            "trial_id": result.trial_id,
            "device_id": device_id,
            "kind": batch.kind,
            "samples_s": result.samples_s,
            "anchor_samples_s": result.anchor_samples_s,
        }
        for result in results
        if result.samples_s
    ]
    if rows:
        session.connection().execute(insert(Measurement), rows)


def _drop_slow_binaries(session: Session, task_id: int) -> None:
    """Keep the leaders', so that the best so far can be exported at any time."""
    session.flush()
    if slow := session.connection().execute(_SLOW, {"task": task_id}).all():
        session.connection().execute(_DROP_BINARIES, {"trials": [row.id for row in slow]})
        blobs.release(session, [row.binary_blob for row in slow])
