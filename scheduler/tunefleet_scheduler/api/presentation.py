"""Rows, as the objects that the API returns."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import get_args

from sqlalchemy.orm import Session

from tunefleet.core.measurements import Outcome
from tunefleet.protocol.views import JobError, JobView, RecordView, TaskView, TrialView
from tunefleet_db.columns import now
from tunefleet_db.queries import jobs, records, standings, trials
from tunefleet_db.queries.standings import Standing
from tunefleet_db.tables import Job, Link, Task, Trial
from tunefleet_scheduler import rechecks
from tunefleet_scheduler.api.waiting import waiting_for
from tunefleet_scheduler.kinds import kind_of


def job_view(session: Session, job: Job) -> JobView:
    """It takes as many statements for a thousand tasks as for one."""
    jobs.load_tasks(session, job)
    counts, ranked = (
        trials.outcome_counts(session, job.links),
        standings.of_links(session, job.links),
    )
    defaults = trials.defaults_of(session, [link.task_id for link in job.links])
    tasks = [_task_view(k, ranked[k], defaults.get(k.task_id), counts[k.id]) for k in job.links]
    _add_later_times(session, job, tasks, defaults)
    kind = kind_of(job)
    kind.annotate(dict(zip(job.links, tasks, strict=True)))
    error, held_back = None, rechecks.warnings(session, ranked)
    if job.error_code is not None:
        error = JobError(code=job.error_code, message=job.error_message or "")
    return JobView(
        id=job.id,
        name=job.name,
        token_name=job.token_name,
        spec=_spec_of(job),
        state=job.state,
        created_at=job.created_at,
        started_at=job.started_at,
        finished_at=job.finished_at,
        waiting_for=waiting_for(session, job, kind),
        warnings=job.warnings + held_back,
        awaits_recheck=bool(held_back),
        error=error,
        # The row has it from the end of the search, but users take it for the end of the job.
        stop_reason=job.stop_reason if job.finished_at else None,
        trial_budget=job.trial_budget,
        trials=sum(task.trials for task in tasks),
        trials_reused=job.trials_reused,
        seconds_left=_seconds_left(session, job, sum(task.trials for task in tasks)),
        speed_up=_speed_up(tasks),
        tasks=tasks,
        model=kind.model_view(),
    )


def trial_view(trial: Trial) -> TrialView:
    is_ok = trial.outcome == "ok"
    return TrialView.model_validate(
        {
            "id": str(trial.id),
            "task": str(trial.task_id),
            "trace": trial.trace,
            "origin": trial.origin,
            "outcome": trial.outcome,
            "latency_s": trial.latency_s if is_ok else None,
            "anchor_ratio": trial.anchor_ratio if is_ok else None,
            "relative_error": trial.relative_error,
            "error": trial.error,
            "device": trial.device_id and str(trial.device_id),
            "withdrawn": trial.withdrawn,
            "finished_at": trial.finished_at,
        }
    )


def record_views(session: Session, task: Task, served: Sequence[Standing]) -> list[RecordView]:
    workload, name = task.workload, records.name_of(session, task)
    default = trials.default_of(session, task.id)
    ranked = [*served, *standings.raced_of(session, [task.id], standings.Terms())[task.id]]
    return [
        RecordView(
            id=str(standing.trial.id),
            task=str(task.id),
            name=name,
            workload=str(workload.id),
            plugin_set=workload.plugin_set,
            arguments=list(workload.signature.arguments),
            constants=list(task.conditions.constants),
            flop_count=workload.signature.flop_count,
            device_class=task.class_name,
            target=task.device_class.hardware.target,
            job=standing.trial.job_id,
            trace=standing.trial.trace,
            latency_s=standing.latency_s,
            default_latency_s=default and default.latency_s,
            record_default_s=records.times_among(standing, ranked, default).default_latency_s,
            spread=standing.spread,
            relative_error=standing.trial.relative_error,
        )
        for standing in served
    ]


def _add_later_times(
    session: Session, job: Job, tasks: Sequence[TaskView], defaults: Mapping[int, Trial]
) -> None:
    """Other jobs' races may have timed its winners again."""
    task_ids = [link.task_id for link in job.links]
    raced = standings.raced_of(session, task_ids, standings.Terms.of(job))
    for task_id, view in zip(task_ids, tasks, strict=True):
        if own := next((s for s in raced[task_id] if str(s.trial.id) == view.best_trial), None):
            times = records.times_among(own, raced[task_id], defaults.get(task_id))
            view.record_latency_s, view.record_default_s = times.latency_s, times.default_latency_s


def _seconds_left(session: Session, job: Job, finished: int) -> float | None:
    if job.started_at is None or job.finished_at is not None:
        return None
    elapsed_s = (now(session) - job.started_at).total_seconds()
    ceilings = [link.trial_budget or math.inf for link in job.links]
    budget = min(job.trial_budget or math.inf, sum(ceilings))
    by_trials_s = elapsed_s * (budget - finished) / finished if finished else math.inf
    left_s = 0 if job.stop_reason else min(by_trials_s, (job.seconds or math.inf) - elapsed_s)
    return round(max(left_s, 0), 1) if math.isfinite(left_s) else None


def _speed_up(tasks: Sequence[TaskView]) -> float | None:
    default_s = best_s = 0.0
    for task in tasks:
        if task.default_latency_s and task.best_latency_s and task.chosen is not False:
            weight = task.weight if task.calls is None else task.calls
            default_s += weight * task.default_latency_s
            best_s += weight * task.best_latency_s
    return default_s / best_s if best_s else None


def _spec_of(job: Job) -> dict[str, object]:
    """The job's fields in full, and of each workload only those that say something."""
    workloads = [w.model_dump(mode="json", exclude_defaults=True) for w in job.spec.workloads]
    return {"workloads": workloads, **job.spec.model_dump(mode="json", exclude={"workloads"})}


def _task_view(
    link: Link, ranked: list[Standing], default: Trial | None, outcomes: Counter[Outcome]
) -> TaskView:
    best = ranked[0] if ranked else None
    default_s = default and default.latency_s
    if best is not None:
        default_s = records.times_among(best, ranked, default).default_latency_s
    hardware = link.task.device_class.described
    view = TaskView(
        id=str(link.task_id),
        name=link.name,
        workload=str(link.task.workload_id),
        device_class=link.task.class_name,
        target=hardware.target if hardware else {},
        weight=link.weight,
        source="default",
        file=best and f"{link.name}.so",
        trials=outcomes.total(),
        arguments=list(link.task.workload.signature.arguments),
        flop_count=link.task.workload.signature.flop_count,
        default_latency_s=default_s,
        best_latency_s=best and best.latency_s,
        spread=best and best.spread,
        best_trial=best and str(best.trial.id),
        outcomes={outcome: outcomes[outcome] for outcome in get_args(Outcome)},
    )
    if best is not None and (limit := link.task.limit):
        view.share_of_limit, view.bound = limit.share_in(best.latency_s), limit.bound
    if best is not None and best.trial.origin != "default":
        view.source = "tuned" if best.trial.job_id == link.job_id else "reused"
    return view
