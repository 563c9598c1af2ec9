"""What workers write. Each function takes a batch that `leases.hold` has locked."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from sqlalchemy import bindparam, select
from sqlalchemy.orm import Session

from tunefleet.core.libraries import Library
from tunefleet.core.measurements import Measured, Outcome
from tunefleet.core.rooflines import Work
from tunefleet_db import bulk
from tunefleet_db.columns import now
from tunefleet_db.prepared import Prepared
from tunefleet_db.queries import batches, binaries, blobs, leases, trials
from tunefleet_db.queries.leases import Held
from tunefleet_db.tables import Finalist, Measurement, Task, Trial

_LOCK_TASK = Prepared(
    select(Task.id).filter_by(id=bindparam("task")).with_for_update(key_share=True)
)
_UNFINISHED_BINARIES = Prepared(batches.UNFINISHED.with_only_columns(Trial.id, Trial.binary_blob))


@dataclass
class _Ending:
    """The columns that a measured trial's row is given, all in one write."""

    id: int
    outcome: Outcome
    error: str | None
    relative_error: float | None
    absolute_error: float | None
    latency_s: float | None
    anchor_ratio: float | None
    binary_blob: str | None
    device_id: int
    finished_at: datetime
    is_anchor: bool = False


@dataclass(frozen=True)
class Built:
    trial_id: int
    build_s: float | None
    binary: Library | None = None
    outcome: Outcome | None = None
    error: str | None = None


def record_builds(
    session: Session,
    batch: Held,
    builds: Sequence[Built],
    reference: bytes | None = None,
    integer_bits: list[int] | None = None,
    work: Work | None = None,
) -> None:
    if work is not None:
        session.get_one(Task, batch.task_id).work = work
    if integer_bits is not None:
        session.get_one(Task, batch.task_id).integer_bits = integer_bits
    # Only finalists have been built before, and some of them may still have their binaries.
    finalists = {t.id: t for t in batches.members(session, batch)} if batch.kind == "race" else {}
    keys = iter(blobs.put_all(session, [built.binary.content for built in builds if built.binary]))
    rows = []
    for built in builds:
        if built.binary is not None:
            packed = [tensor.model_dump(mode="json") for tensor in built.binary.packed]
            first = finalists.get(built.trial_id)
            build_s = (first and first.build_s) or built.build_s
            rows.append(
                {
                    "id": built.trial_id,
                    "binary_blob": next(keys),
                    "packed": packed,
                    "build_s": build_s,
                }
            )
        elif batch.kind == "race":
            # Not the trace's fault, as it has been built before: it only sits this race out.
            session.delete(session.get_one(Finalist, (batch.link_id, built.trial_id)))
        else:
            trial, outcome = session.get_one(Trial, built.trial_id), built.outcome or "build_error"
            batches.end_trial(session, batch, trial, outcome, built.error)
    bulk.update_rows(session, Trial, rows)
    if reference is not None:
        batch.binary_blob = blobs.put(session, reference)
    if batch.kind == "reference" and builds[0].binary is None:
        batch.link(session).error = f"the function as submitted does not build: {builds[0].error}"
    if rows or any(trial.binary_blob for trial in finalists.values()):
        leases.pass_to_measure(session, batch)
    else:
        leases.finish(session, batch)


def record_trials(
    session: Session, batch: Held, device_id: int, results: Sequence[Measured]
) -> None:
    """Store some of a batch's results. The first verified ones of a task choose its anchor."""
    task_id = batch.task_id
    endings, waiting = _endings(session, batch, device_id, results)
    _relate_to_anchor(session, task_id, endings)
    is_last = len(endings) == len(waiting)
    unused = _keep_leaders_binaries(session, task_id, endings) if is_last else []
    unused += _store(session, endings, waiting)
    for ending in endings:
        batches.count_outcome(session, batch, ending.outcome)
    if is_last:
        leases.finish(session, batch)
    blobs.release(session, unused)


def record_reference(
    session: Session,
    batch: Held,
    device_id: int,
    default: Measured,
    reference: bytes,
    default_rtol: float,
) -> None:
    task = session.get_one(Task, batch.task_id, with_for_update={"key_share": True})
    if task.reference_blob is None:
        task.reference_blob, task.default_rtol = blobs.put(session, reference), default_rtol
    record_default(session, batch, device_id, default)


def record_no_reference(
    session: Session, batch: Held, device_id: int, default: Measured, error: str
) -> None:
    record_default(session, batch, device_id, default)
    batch.link(session).error = error


def lock_task(session: Session, task_id: int) -> None:
    _LOCK_TASK.rows(session, task=task_id)


def record_default(session: Session, batch: Held, device_id: int, default: Measured) -> None:
    blobs.release(session, _store(session, *_endings(session, batch, device_id, [default])))
    leases.finish(session, batch)


def _endings(
    session: Session, batch: Held, device_id: int, results: Sequence[Measured]
) -> tuple[list[_Ending], dict[int, str | None]]:
    """Stores the measurements. Also returns the binaries of the trials that were unfinished."""
    waiting = dict(_UNFINISHED_BINARIES.rows(session, batch=batch.id))
    # Missing if this write is being repeated after a commit whose answer was lost.
    results = [result for result in results if result.trial_id in waiting]
    endings = [
        _Ending(
            id=result.trial_id,
            outcome=result.outcome,
            error=result.error,
            relative_error=result.relative_error,
            absolute_error=result.absolute_error,
            latency_s=result.latency_s,
            anchor_ratio=result.anchor_ratio,
            binary_blob=waiting[result.trial_id] if result.outcome == "ok" else None,
            device_id=device_id,
            finished_at=now(session),
        )
        for result in results
    ]
    add_measurements(session, batch, device_id, results)
    return endings, waiting


def _store(
    session: Session, endings: Sequence[_Ending], keys: dict[int, str | None]
) -> list[str | None]:
    """Returns the blobs that these trials have let go."""
    bulk.update_rows(session, Trial, [vars(ending) for ending in endings])
    return [keys[ending.id] for ending in endings if not ending.binary_blob]


def _relate_to_anchor(session: Session, task_id: int, endings: Sequence[_Ending]) -> None:
    """For those that were not timed beside one."""
    if not (unpaired := [each for each in endings if each.latency_s and each.anchor_ratio is None]):
        return
    lock_task(session, task_id)
    anchor: Trial | _Ending | None = trials.anchor_of(session, task_id)
    if anchor is None and (verified := [each for each in unpaired if each.outcome == "ok"]):
        anchor = min(verified, key=lambda ending: ending.latency_s or 0)
        anchor.is_anchor = True
    for ending in unpaired:
        if anchor is not None and anchor.latency_s and ending.latency_s:
            ending.anchor_ratio = ending.latency_s / anchor.latency_s


def add_measurements(
    session: Session, batch: Held, device_id: int, results: Sequence[Measured]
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
    bulk.insert_rows(session, Measurement, rows)


def _keep_leaders_binaries(
    session: Session, task_id: int, endings: Sequence[_Ending]
) -> list[str | None]:
    """The slow among these lose theirs. Returns the blobs that earlier trials have let go."""
    ratios = {
        ending.id: ending.anchor_ratio
        for ending in endings
        if ending.binary_blob and ending.anchor_ratio is not None and not ending.is_anchor
    }
    slow, unused = binaries.keep_leaders(session, task_id, ratios)
    for ending in endings:
        if ending.id in slow:
            ending.binary_blob = None
    return [*unused]
