"""Routes that remove things: jobs, old files, and a faulty device's records."""

import logging
from contextlib import suppress
from datetime import timedelta
from typing import Annotated

from fastapi import APIRouter, Depends, Path, Query

from tunefleet.errors import NotFound
from tunefleet.protocol.views import MAX_PRUNE_DAYS, PRUNE_DAYS, Pruned, Withdrawal
from tunefleet.service import logs
from tunefleet_db.columns import now
from tunefleet_db.files import Files
from tunefleet_db.queries import blobs, pruning, withdrawal
from tunefleet_db.queries.jobs import find as find_job
from tunefleet_scheduler.api import callers
from tunefleet_scheduler.api.context import Context, Services

router = APIRouter(tags=["upkeep"])

log = logging.getLogger(__name__)


@router.delete("/jobs/{job_id}", status_code=204)
async def delete_job(context: Context, caller: callers.Submitter, job_id: str) -> None:
    """A job that has ended, with the files that only it needs. Its trials stay."""

    def delete() -> None:
        with context.database.read() as session:
            caller.require_control_of(find_job(session, job_id))
        _delete(context, job_id)

    await context.lanes.upkeep.run(delete)


@router.post("/prune", dependencies=[Depends(callers.admin)])
async def prune(
    context: Context,
    days: Annotated[float, Query(ge=0, le=MAX_PRUNE_DAYS)] = PRUNE_DAYS,
    jobs: bool = False,
    dry_run: bool = False,
) -> Pruned:
    """Unused uploads older than `days`. With `jobs`, also the jobs that ended before then."""
    return await context.lanes.upkeep.run(_prune, context, days, jobs, dry_run)


def _prune(context: Services, days: float, jobs: bool, dry_run: bool) -> Pruned:
    with context.database.read() as session:
        cutoff = now(session) - timedelta(days=days)
        old = pruning.ended_before(session, cutoff) if jobs else []
        if dry_run:
            return Pruned(jobs=len(old), uploads=blobs.count_uploads(session, cutoff), bytes=None)
    freed = 0
    # One at a time, so that workers' writes need not wait for all of it.
    for job_id in old:
        with suppress(NotFound):
            freed += _delete(context, job_id)
    with context.database.write(notify=False) as session:
        uploads, size = blobs.delete_uploads(session, cutoff)
    freed += size + Files(context.database).sweep()
    return Pruned(jobs=len(old), uploads=uploads, bytes=freed)


@router.post("/devices/{device_id}/withdraw", dependencies=[Depends(callers.admin)])
async def withdraw_device(
    context: Context, device_id: Annotated[int, Path(ge=0, lt=2**63)]
) -> Withdrawal:
    """What the device measured is no longer served, reused or learnt from."""

    def withdraw() -> Withdrawal:
        with context.database.write() as session:
            return withdrawal.withdraw(session, device_id)

    withdrawn = await context.lanes.upkeep.run(withdraw)
    with logs.about(device=device_id):
        log.info("%s trials were withdrawn", withdrawn.trials)
    return withdrawn


def _delete(context: Services, job_id: str) -> int:
    with context.database.write(notify=False) as session:
        freed = pruning.delete_job(session, job_id)
    freed += Files(context.database).sweep()
    with logs.about(job=job_id):
        log.info("the job was deleted, which freed %s bytes", freed)
    return freed
