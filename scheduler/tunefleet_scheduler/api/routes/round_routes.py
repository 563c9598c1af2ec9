"""Routes for offline rounds, which `tunefleet pack` and `tunefleet import` use."""

from typing import IO, Annotated

from fastapi import APIRouter, Query, Request, Response

from tunefleet.core.limits import MAX_RESULTS_BYTES
from tunefleet.protocol.views import JobView
from tunefleet_db.queries import jobs
from tunefleet_scheduler.api import bodies, rounds
from tunefleet_scheduler.api.callers import Submitter
from tunefleet_scheduler.api.context import Context
from tunefleet_scheduler.api.intake.rounds import store_results
from tunefleet_scheduler.api.routes.job_routes import accept

router = APIRouter(tags=["rounds"])


@router.get("/jobs/{job_id}/round")
def describe_round(
    context: Context,
    _: Submitter,
    job_id: str,
    capability: Annotated[int | None, Query(ge=0, lt=1000, description="90 for sm_90.")] = None,
) -> Response:
    """The job's tasks and all that is known of them. Only `tunefleet pack` should rely on it."""
    with context.database.read() as session:
        described = rounds.round_for(session, jobs.find(session, job_id), capability)
    return Response(described.model_dump_json(), media_type="application/json")


@router.post("/rounds", status_code=201, openapi_extra=bodies.described_as(None))
async def import_round(
    context: Context, caller: Submitter, request: Request, response: Response
) -> JobView:
    """The body is a pack's results file. It becomes a job that has already ended."""
    caller.require("code", "importing a round's kernels")

    def submit(body: IO[bytes]) -> str:
        body.seek(0)
        return store_results(context, body.read(), caller.name)

    return await accept(context, caller, request, response, submit, MAX_RESULTS_BYTES)
