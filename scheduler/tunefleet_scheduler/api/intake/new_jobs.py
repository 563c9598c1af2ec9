"""Makes a job's rows from its request and its contents."""

import secrets

from sqlalchemy.orm import Session

from tunefleet.core.limits import MAX_JOB_TRIALS
from tunefleet.protocol.plugin_files import PluginSet, key_of
from tunefleet.protocol.spec import DEFAULT_TRIALS_PER_TASK, ToleranceSpec
from tunefleet.protocol.views import JobError
from tunefleet_db.queries import dumps, fleet, job_plugins, jobs, trials
from tunefleet_db.tables import DeviceClass, Job
from tunefleet_scheduler.api.intake import reuse
from tunefleet_scheduler.api.intake.contents import Contents
from tunefleet_scheduler.api.intake.links import links_for
from tunefleet_scheduler.api.intake.matching import Matched
from tunefleet_scheduler.api.intake.naming import job_name
from tunefleet_scheduler.api.intake.request import JobRequest


def new_job(request: JobRequest, plugins: PluginSet, name: str) -> Job:
    spec, tolerance = request.spec, request.spec.tolerance or ToleranceSpec()
    key = request.idempotency_key
    return Job(
        id=secrets.token_hex(6),
        name=spec.name or name,
        token_name=request.token_name,
        spec=spec,
        idempotency_key=key and jobs.own_key(request.token_name, key),
        task_set="",
        priority=spec.priority,
        trial_budget=spec.trials,
        seconds=spec.seconds,
        rtol=tolerance.rtol,
        atol=tolerance.atol,
        build_timeout_s=spec.build_timeout_s,
        run_timeout_s=spec.run_timeout_s,
        batch_size=spec.batch_size,
        plugins=job_plugins.rows_for(plugins),
    )


def insert_failed(
    request: JobRequest, plugins: PluginSet, error: Exception, session: Session
) -> Job:
    """So that a plugin's failure looks the same wherever it shows first. The job has no tasks."""
    first = request.spec.workloads[0]
    job = new_job(request, plugins, first.name or first.filename or first.op or "job")
    session.add(job)
    session.flush()
    # A plugin may raise any text, and the database stores neither NUL nor half of a character.
    message = str(error).replace("\0", "").encode(errors="replace").decode()
    jobs.end(session, job, "failed", JobError(code="plugin_failed", message=message))
    return job


def insert_job(
    request: JobRequest,
    class_name: str,
    contents: Contents,
    matches: list[Matched],
    session: Session,
) -> Job:
    fleet.add_if_restricted(session, class_name)
    spec, links = request.spec, links_for(session, matches, class_name, key_of(contents.plugins))
    name = job_name(spec, [link.name for link in links], contents.entries[0].function.signature)
    job = new_job(request, contents.plugins, name)
    job.warnings = list(contents.warnings)
    if (hardware := session.get_one(DeviceClass, class_name).described) and hardware.is_emulated:
        job.warnings.append("its device is emulated, so its times say nothing of a real one")
    if spec.trials is None and spec.seconds is None and spec.search:
        wanted = sum(link.trial_budget or DEFAULT_TRIALS_PER_TASK for link in links)
        job.trial_budget = min(wanted, MAX_JOB_TRIALS)
        if wanted > MAX_JOB_TRIALS:
            job.warnings.append(
                f"the workloads' trials add up to {wanted:,}, and one job stops at "
                f"{MAX_JOB_TRIALS:,}; split it into several jobs to spend more"
            )
    job.task_set = reuse.question_of(job, links)
    for link, match in zip(links, matches, strict=True):
        entry = match.entry
        # Its traces would all have to be rewritten for a workload whose blocks have other names.
        if entry.history and match.traces == entry.workload.traces:
            dumps.adopt(session, link.task, entry.history)
        if entry.keeps_its_name:
            link.task.name = entry.workload.name
    job.trials_reused = trials.count_finished(session, [link.task.id for link in links])
    job.model = contents.model.row(session) if contents.model else None
    job.links = links
    session.add(job)
    session.flush()
    if spec.reuse and reuse.answer_to(session, job):
        reuse.answer(session, job)
    if contents.plugins and job.finished_at is None:
        job_plugins.add_check(session, job)
    return job
