"""Routes for what the cluster knows, whichever job found it: records, and imports of more."""

from typing import IO, Annotated

from fastapi import APIRouter, Path, Query, Request, Response

from tunefleet.errors import NotFound
from tunefleet.protocol.spec import ImportSpec
from tunefleet.protocol.validation import parse
from tunefleet.protocol.views import JobView, Page, RecordView, WorkloadView
from tunefleet_db.queries import records
from tunefleet_db.tables import Workload
from tunefleet_scheduler.api import bodies, presentation
from tunefleet_scheduler.api.callers import Submitter
from tunefleet_scheduler.api.context import Context, Paged, Text
from tunefleet_scheduler.api.intake.imports import submit_import
from tunefleet_scheduler.api.routes.job_routes import accept

router = APIRouter(tags=["records"])


@router.get("/records")
def list_records(
    context: Context,
    paging: Paged,
    device: Text = None,
    search: Text = None,
    family: Text = None,
    plugin_set: Text = None,
    shapes: Annotated[str | None, Query(description="Of all arguments: 8x4,4x2,8x2")] = None,
    best: Annotated[int, Query(ge=1, le=100, description="For each task.")] = 1,
) -> Page[RecordView]:
    """Each task's fastest verified traces. The newest task is first, and `limit` counts tasks."""
    wanted = records.Wanted(device, search, family, plugin_set, shapes)
    with context.database.read() as session:
        found = records.find(session, wanted, best, paging.cursor, paging.limit + 1)
        page = paging.page(found, lambda pair: pair[0].id, lambda pair: pair)
        views = [presentation.record_views(session, *pair) for pair in page.items]
    return Page(items=[view for group in views for view in group], next=page.next)


@router.get("/workloads/{workload_id}")
def get_workload(
    context: Context, workload_id: Annotated[int, Path(ge=0, lt=2**63)]
) -> WorkloadView:
    """The module on which a record's trace replays."""
    with context.database.read() as session:
        if (workload := session.get(Workload, workload_id)) is None:
            raise NotFound(f"there is no workload {workload_id}; /v1/records names them")
        return WorkloadView(
            id=str(workload.id), tvm_version=workload.tvm_version, ir_json=workload.module_json
        )


@router.post("/imports", status_code=201, openapi_extra=bodies.described_as("ImportSpec"))
async def import_database(
    context: Context, caller: Submitter, request: Request, response: Response
) -> JobView:
    """Starts a job that verifies and times a stock database's traces, and searches no further."""
    caller.require("code", "importing a database")

    def submit(body: IO[bytes]) -> str:
        return submit_import(
            context, parse(ImportSpec, bodies.as_json(body, "the import")), caller.name
        )

    return await accept(context, caller, request, response, submit)
