"""Routes that carry records from one cluster to another."""

from collections.abc import Iterator
from contextlib import ExitStack

from fastapi import APIRouter, Depends, Request, Response

from tunefleet.formats import dumps as dump_files
from tunefleet.formats.dumps import DumpedTask, Setting
from tunefleet.protocol.spec import LoadSpec
from tunefleet.protocol.validation import parse
from tunefleet.protocol.views import Loaded
from tunefleet_db.files import Files
from tunefleet_db.queries import dumps, records
from tunefleet_db.tables import Task
from tunefleet_scheduler.api import bodies, callers
from tunefleet_scheduler.api.context import Context, Services, Text
from tunefleet_scheduler.api.downloads import A_ZIP, Download
from tunefleet_scheduler.api.intake import loads

_MAX_BODY_BYTES = 1 << 20

router = APIRouter(tags=["records"])


@router.get(
    "/dump", response_class=Response, responses=A_ZIP, dependencies=[Depends(callers.admin)]
)
async def dump_records(context: Context, search: Text = None) -> Response:
    """Every task's trials, with its samples and plugins. `search` is as for the records."""
    settings, lost = await context.lanes.exports.run(_settings, context, search)

    def content_of(key: str) -> bytes:
        return b"".join(Files(context.database).chunks(key))

    chunks = dump_files.write(_tasks(context, settings), content_of)
    download = Download(chunks, ExitStack(), context.lanes.downloads, "tunefleet-dump.zip")
    download.headers["Tunefleet-Left-Out"] = str(lost)
    return download


def _settings(context: Services, search: str | None) -> tuple[list[tuple[int, Setting]], int]:
    """By task, with like ones together, and the number of tasks that have none."""
    with context.database.read() as session:
        found = dumps.with_trials(session, records.Wanted(search=search))
        usable = [(task.id, own) for task in found if (own := dumps.setting_of(session, task))]
    return sorted(usable, key=lambda pair: pair[1].model_dump_json()), len(found) - len(usable)


def _tasks(context: Services, settings: list[tuple[int, Setting]]) -> Iterator[DumpedTask]:
    for task_id, setting in settings:
        with context.database.read() as session:
            task = dumps.dumped(session, session.get_one(Task, task_id), setting)
        yield task


@router.post("/loads", openapi_extra=bodies.described_as("LoadSpec"))
async def load_dump(context: Context, caller: callers.Submitter, request: Request) -> Loaded:
    """Starts the jobs that verify a dump's records. Those that are here already need none."""
    caller.require("code", "loading a dump")
    async with bodies.received(context, request, _MAX_BODY_BYTES) as body:
        spec = parse(LoadSpec, bodies.as_json(body, "the request"))
    return await context.lanes.submits.run(loads.load, context, spec, caller.name)
