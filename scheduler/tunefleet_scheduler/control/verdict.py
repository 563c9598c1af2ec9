"""Ends a job whose work is done: whether it succeeded, and what its user should know."""

from sqlalchemy.orm import Session

from tunefleet.protocol.views import JobError
from tunefleet_db.queries import jobs, trials
from tunefleet_db.tables import Job, Link, Model
from tunefleet_scheduler.control import model_phases

_NAMED_KERNELS = 5


def conclude(session: Session, job: Job) -> None:
    failures, warnings = [], _notes_on_model(session, job.model) if job.model else []
    for link in job.links:
        if link.kernel is not None:
            continue
        if failure := _failure_of(session, link):
            failures.append(failure)
        elif note := _note_on(session, link):
            warnings.append(note)
    if job.model is not None and job.model.state == "failed":
        job.warnings = [*job.warnings, *(failure.message for failure in failures), *warnings]
        message = f"the model was not exported: {job.model.error}"
        jobs.end(session, job, "failed", JobError(code="model_failed", message=message))
    elif len(failures) == len(job.links):
        job.stop_reason = job.stop_reason if job.trials_reserved == job.trial_budget else None
        more = f" ({len(failures) - 1} more tasks failed too)" if len(failures) > 1 else ""
        job.warnings = [*job.warnings, *(failure.message for failure in failures[1:])]
        error = JobError(code=failures[0].code, message=failures[0].message + more)
        jobs.end(session, job, "failed", error)
    else:
        job.warnings = [*job.warnings, *(failure.message for failure in failures), *warnings]
        jobs.end(session, job, "succeeded")


def _notes_on_model(session: Session, model: Model) -> list[str]:
    """No kernel fails a model, but no miss is silent."""
    recipe, notes = model.recipe, []
    for name, link in model.links.items():
        if (link.error or link.trials_reserved) and (failure := _failure_of(session, link)):
            used = recipe is not None and name in recipe.calls
            notes.append(failure.message + "; the model has its default schedule" * used)
    if untried := [link.name for link in model_phases.untried(model)]:
        more = len(untried) - _NAMED_KERNELS
        notes.append(
            f"the budget did not reach {len(untried)} of the model's kernels, which have default "
            f"schedules: {', '.join(untried[:_NAMED_KERNELS])}" + f" and {more} more" * (more > 0)
        )
    return notes


def _failure_of(session: Session, link: Link) -> JobError | None:
    if link.state == "failed":
        return JobError(code="task_failed", message=f"{link.name}: {link.error}")
    if link.trials_reserved and not trials.leaders(session, link, 1):
        example = trials.commonest_failure(session, link)
        cause = (
            f"trial {example.id} is typical ({example.outcome}): {example.error}"
            if example
            else "the fastest ones failed when checked again"
        )
        message = f"{link.name}: all {link.trials_reserved} trials failed; {cause}"
        return JobError(code="all_trials_failed", message=message)
    if not trials.standings(session, link):
        default = trials.default_of(session, link.task_id)
        cause = (default and default.error) or "it is outside the job's tolerance"
        message = f"{link.name}: no trial was verified, nor was the function as submitted: {cause}"
        return JobError(code="no_kernel", message=message)
    return None


def _note_on(session: Session, link: Link) -> str | None:
    if link.error is not None:
        return f"{link.name}: its time is not from a final race: {link.error}"
    if not trials.leaders(session, link, 1):
        if any(warning.startswith(f"{link.name}: its search") for warning in link.job.warnings):
            return None
        if link.stop_reason == "exhausted" and not link.job.spec.search:
            return f"{link.name}: with no right trace and no search, it is kept as submitted"
        if link.stop_reason == "exhausted":
            return (
                f"{link.name}: it offers nothing to schedule, so it is kept as submitted; "
                "put its loop bodies in T.sblock"
            )
        return f"{link.name}: the budget ended before its first trial, so it is kept as submitted"
    default = trials.default_of(session, link.task_id)
    if default is not None and default.outcome != "ok":
        return f"{link.name}: the function as submitted has no time, as it {default.error}"
    return None
