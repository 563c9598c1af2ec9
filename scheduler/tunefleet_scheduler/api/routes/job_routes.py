"""Routes under /v1/jobs."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from typing import IO, Annotated

from fastapi import APIRouter, Header, Query, Request, Response
from sqlalchemy.orm import Session

from tunefleet.core.limits import MAX_JOB_BYTES
from tunefleet.protocol.spec import JobSpec, ResumeSpec, parse_job
from tunefleet.protocol.validation import parse
from tunefleet.protocol.views import JobState, JobView, Page, TrialView
from tunefleet.service import logs
from tunefleet_db.queries import jobs, trials
from tunefleet_db.tables import Job
from tunefleet_scheduler.api import bodies, export, presentation, waiting
from tunefleet_scheduler.api.callers import Caller, Submitter
from tunefleet_scheduler.api.context import Context, Paged, Services, Text
from tunefleet_scheduler.api.downloads import A_ZIP, Download
from tunefleet_scheduler.api.intake import resuming, submission
from tunefleet_scheduler.api.intake.request import JobRequest

_Key = Annotated[str | None, Header(min_length=1, max_length=255)]

router = APIRouter(prefix="/jobs", tags=["jobs"])

log = logging.getLogger(__name__)


@router.post("", status_code=201, openapi_extra=bodies.described_as("JobSpec"))
async def submit_job(
    context: Context,
    caller: Submitter,
    request: Request,
    response: Response,
    idempotency_key: _Key = None,
) -> JobView:
    """The body is read as JSON whatever its Content-Type."""

    def submit(body: IO[bytes]) -> str:
        return _submit(context, caller, parse_job(bodies.as_json(body, "the job")), idempotency_key)

    return await accept(context, caller, request, response, submit)


@router.post("/{job_id}/resume", status_code=201, openapi_extra=bodies.described_as("ResumeSpec"))
async def resume_job(
    context: Context,
    caller: Submitter,
    request: Request,
    response: Response,
    job_id: str,
    idempotency_key: _Key = None,
) -> JobView:
    """Starts a job like this one, which spends the given budget on top of its trials."""

    def submit(body: IO[bytes]) -> str:
        more = parse(ResumeSpec, bodies.as_json(body, "the request"))
        with context.database.read() as session:
            spec = resuming.spec_after(jobs.find(session, job_id), more)
        return _submit(context, caller, spec, idempotency_key)

    return await accept(context, caller, request, response, submit)


def _submit(context: Services, caller: Caller, spec: JobSpec, key: str | None) -> str:
    if spec.is_code:
        caller.require("code", "sending TVMScript, IR JSON, traces or plugins")
    return submission.submit(context, JobRequest(spec, caller.name, key))


async def accept(
    context: Services,
    caller: Caller,
    request: Request,
    response: Response,
    submit: Callable[[IO[bytes]], str],
    limit_bytes: int = MAX_JOB_BYTES,
) -> JobView:
    """For each route that starts a job. `submit` turns the request's body into the job's id."""

    def store(body: IO[bytes]) -> JobView:
        caller.confirm(context)
        return get_job(context, submit(body))

    async with bodies.received(context, request, limit_bytes) as body:
        job = await context.lanes.submits.run(store, body)
    with logs.about(job=job.id, token=caller.name):
        log.info("the job was accepted")
    response.headers["Location"] = f"/v1/jobs/{job.id}"
    return job


@router.get("")
def list_jobs(
    context: Context,
    paging: Paged,
    name: Text = None,
    state: JobState | None = None,
    token: Text = None,
) -> Page[JobView]:
    """Newest first. `name` is a part of the job's, and `token` the name of its sender's."""
    with context.database.read() as session:
        wanted = jobs.JobFilter(name, state, token)
        found = jobs.newest(session, paging.cursor, paging.limit + 1, wanted)
        return paging.page(found, lambda j: j.number, lambda j: _view(context, session, j))


@router.get("/{job_id}")
def get_job(context: Context, job_id: str) -> JobView:
    with context.database.read() as session:
        return _view(context, session, jobs.find(session, job_id))


def _view(context: Services, session: Session, job: Job) -> JobView:
    view = presentation.job_view(session, job)
    if context.leaves_alone(job):
        view.waiting_for = waiting.LEFT_ALONE
    return view


@router.get("/{job_id}/trials")
def list_trials(context: Context, job_id: str, paging: Paged) -> Page[TrialView]:
    """The finished trials that the job paid for, oldest first."""
    with context.database.read() as session:
        job = jobs.find(session, job_id)
        found = trials.finished_by_job(session, job.id, paging.cursor or 0, paging.limit + 1)
        return paging.page(found, lambda trial: trial.id, presentation.trial_view)


@router.get("/{job_id}/export", response_class=Response, responses=A_ZIP)
async def export_job(
    context: Context,
    job_id: str,
    only: Annotated[list[str] | None, Query(description="Leaves out every other file.")] = None,
) -> Response:
    """A zip of the output files: the best so far, or 409 if there is none."""
    with ExitStack() as resources:
        lanes, wanted = context.lanes, only or ()
        archive = await lanes.exports.run(export.build_archive, context, job_id, wanted, resources)
        return Download(archive, resources.pop_all(), lanes.downloads, f"tunefleet-{job_id}.zip")


@router.post("/{job_id}/cancel")
async def cancel_job(context: Context, caller: Submitter, job_id: str) -> JobView:
    """Keeps what was measured. A job that has ended stays as it is."""
    return await context.lanes.cancels.run(_cancel, context, caller, job_id)


def _cancel(context: Services, caller: Caller, job_id: str) -> JobView:
    with context.database.write() as session:
        caller.require_control_of(jobs.find(session, job_id, lock=True))
        jobs.cancel(session, job_id)
    with logs.about(job=job_id, token=caller.name):
        log.info("the job was told to stop")
    return get_job(context, job_id)
