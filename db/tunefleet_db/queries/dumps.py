"""A task's whole history, as it leaves one cluster and as it enters another."""

import math
from collections.abc import Sequence

from sqlalchemy import exists, select
from sqlalchemy.orm import Session, undefer

from tunefleet.core.keys import content_key
from tunefleet.core.traces import TraceJson
from tunefleet.formats.dumps import DumpedPlugin, DumpedTask, DumpedTrial, Setting
from tunefleet.protocol.spec import JobSpec, ToleranceSpec
from tunefleet_db import bulk
from tunefleet_db.queries import records, results, standings, trials
from tunefleet_db.tables import TIMEOUTS, RaceResult, Task, Trial

_IS_TUNED = Trial.origin != "default"


def setting_of(session: Session, task: Task) -> Setting | None:
    """That of its latest job. None if it cannot be run without the files that went with that."""
    job = link.job if (link := records.latest_link(session, task)) else None
    if job is None and (task.workload.plugin_set or task.conditions.inputs_blob):
        return None
    limits = {
        name: getattr(job, name) if job else JobSpec.model_fields[name].default
        for name in ("build_timeout_s", "run_timeout_s")
    }
    return Setting(
        device_class=task.class_name,
        kind=task.device_class.hardware.kind,
        target=task.device_class.hardware.target,
        plugins=[DumpedPlugin(name=p.name, id=p.blob) for p in (job.plugins if job else ())],
        tolerance=ToleranceSpec(rtol=job.rtol, atol=job.atol) if job else ToleranceSpec(),
        **limits,
    )


def with_trials(session: Session, wanted: records.Wanted) -> list[Task]:
    """Oldest first."""
    query = select(Trial.task_id).where(_IS_TUNED, Trial.anchor_ratio.is_not(None)).distinct()
    tuned = set(session.scalars(query))
    return [task for task in records.matching(session, wanted) if task.id in tuned][::-1]


def dumped(session: Session, task: Task, setting: Setting) -> DumpedTask:
    query = select(Trial).filter_by(task_id=task.id).where(_IS_TUNED, trials.IS_TRUSTED)
    query = query.where(Trial.outcome.is_not(None), Trial.outcome.not_in(TIMEOUTS))
    query = query.options(*map(undefer, (Trial.trace, Trial.decisions, Trial.features)))
    found = {
        trial.id: DumpedTrial.model_validate(trial, from_attributes=True)
        for trial in session.scalars(query.order_by(Trial.id))
    }
    _rank_as_raced(session, task, found)
    link = records.latest_link(session, task)
    arguments = task.workload.signature.arguments
    return DumpedTask(
        name=records.name_of(session, task),
        setting=setting,
        workload=task.workload_id,
        module_json=task.workload.module_json,
        argument_names=link.argument_names if link else [each.name for each in arguments],
        conditions=task.conditions,
        trials=sorted(
            found.values(), key=lambda t: (t.outcome != "ok", t.anchor_ratio or math.inf)
        ),
    )


def _rank_as_raced(session: Session, task: Task, found: dict[int, DumpedTrial]) -> None:
    """Its races stay behind, so the ratios are made to say who won them."""
    terms = standings.Terms(weakly_verified=True)
    raced = [
        s for s in standings.raced_of(session, [task.id], terms)[task.id] if s.trial.id in found
    ]
    lowest = min((t.anchor_ratio for t in found.values() if t.anchor_ratio), default=1)
    for standing in raced:
        if not (trial := found[standing.trial.id]).is_anchor:
            trial.anchor_ratio = lowest * standing.latency_s / raced[0].latency_s


def lacks_any(session: Session, task: Task, traces: Sequence[TraceJson]) -> bool:
    """Whether it has yet to get any of these, or to verify those that it got."""
    keys, own = set(map(content_key, traces)), Trial.task_id == task.id
    known = select(Trial.trace_hash).where(own, Trial.trace_hash.in_(keys), ~Trial.withdrawn)
    is_due = exists().where(own, Trial.weakly_verified) & ~exists().where(
        RaceResult.task_id == task.id
    )
    return keys != set(session.scalars(known)) or bool(session.scalar(select(is_due)))


def adopt(session: Session, task: Task, history: Sequence[DumpedTrial]) -> None:
    """If the task is new. No trial is served before it has passed a race here."""
    results.lock_task(session, task.id)
    if session.scalar(select(exists().where(Trial.task_id == task.id, _IS_TUNED))):
        return
    distinct = {content_key(trial.trace): trial for trial in history}
    anchor = next((trial for trial in distinct.values() if trial.is_anchor), None)
    rows = [
        dict(trial)
        | {"task_id": task.id, "trace_hash": key, "packed": [], "is_anchor": trial is anchor}
        | {"weakly_verified": trial.relative_error is not None or trial.absolute_error is not None}
        for key, trial in sorted(distinct.items(), key=lambda pair: pair[1].finished_at)
    ]
    bulk.insert_rows(session, Trial, rows)
