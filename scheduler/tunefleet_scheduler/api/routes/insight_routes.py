"""Routes for watching a job, and for seeing how it went."""

import asyncio
import json
import time
from collections.abc import AsyncIterator

from fastapi import APIRouter
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse

from tunefleet.core.profiles import WHEN_THERE_IS_ONE, Profile
from tunefleet.errors import Conflict, NotFound, TokenRefused, TunefleetError, suggest
from tunefleet.protocol.views import JobSummary, TaskProgress
from tunefleet_db.queries import job_models, jobs
from tunefleet_scheduler.api import insights
from tunefleet_scheduler.api.callers import Reader
from tunefleet_scheduler.api.context import Context
from tunefleet_scheduler.api.routes.job_routes import get_job

_EVENTS = "text/event-stream"
_SHORTEST_PAUSE_S, _LONGEST_PAUSE_S = 0.5, 5.0
_PAUSE_PER_SECOND_OF_WORK = 20

router = APIRouter(tags=["jobs"])


@router.get(
    "/jobs/{job_id}/events",
    response_class=StreamingResponse,
    responses={200: {"content": {_EVENTS: {}}}},
)
def watch_job(context: Context, caller: Reader, job_id: str) -> StreamingResponse:
    """Server-sent events: `job`, with the job object, whenever that changes, and then `end`."""
    first = get_job(context, job_id)

    async def events() -> AsyncIterator[str]:
        job, sent, pause_s, ending = first, None, _SHORTEST_PAUSE_S, {}
        while True:
            # A comment keeps proxies from closing a quiet stream.
            yield ":\n\n" if job == sent else f"event: job\ndata: {job.model_dump_json()}\n\n"
            if (sent := job).finished:
                break
            await asyncio.sleep(pause_s)
            asked = time.monotonic()
            try:
                await context.lanes.checks.run(caller.confirm, context)
                job = await run_in_threadpool(get_job, context, job_id)
            except (NotFound, TokenRefused) as error:
                ending = {"error": str(error)}
                break
            except TunefleetError:
                continue
            pause_s = _PAUSE_PER_SECOND_OF_WORK * (time.monotonic() - asked)
            pause_s = min(max(pause_s, _SHORTEST_PAUSE_S), _LONGEST_PAUSE_S)
        yield f"event: end\ndata: {json.dumps(ending)}\n\n"

    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return StreamingResponse(events(), media_type=_EVENTS, headers=headers)


@router.get("/jobs/{job_id}/summary")
def summarise_job(context: Context, job_id: str) -> JobSummary:
    """Its failures by cause, and the time that each stage spent on it."""
    with context.database.read() as session:
        return insights.summary_of(session, jobs.find(session, job_id))


@router.get("/jobs/{job_id}/profile")
def profile_job(context: Context, job_id: str) -> Profile:
    """The time of each call inside a run of its model, as the library's check measured it."""
    with context.database.read() as session:
        job = jobs.find(session, job_id)
        if profile := job_models.profile_of(session, job.model):
            return profile
        if job.model is not None and job.finished_at is None:
            raise Conflict(f"job {job.id} has no checked library yet; ask again in a moment")
        raise Conflict(f"job {job.id} has no profile; {WHEN_THERE_IS_ONE}")


@router.get("/jobs/{job_id}/tasks/{name}/progress")
def task_progress(context: Context, job_id: str, name: str) -> TaskProgress:
    with context.database.read() as session:
        links = {link.name: link for link in jobs.find(session, job_id).links}
        if name not in links:
            raise NotFound(f"job {job_id} has no task {name!r} ({suggest(name, links)})")
        return insights.progress_of(session, links[name])
