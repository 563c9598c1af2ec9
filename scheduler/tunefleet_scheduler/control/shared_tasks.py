"""Keeps one job's unmeasured trials from being lost to the other jobs of the same task.

No search proposes a trace that is already in a batch, and those are its best guesses.
"""

from collections.abc import Collection

from tunefleet_db.engine import Database
from tunefleet_db.queries import batch_groups, batches, jobs
from tunefleet_scheduler.control.snapshot import Snapshot


def take_back(
    database: Database, snapshot: Snapshot, job_id: str, task_ids: Collection[int]
) -> None:
    """Before a search for this job, free the traces that would not be measured while it runs.

    Their own jobs get the budget back, and spend it when their turn comes.
    """
    priority = next(job.priority for job in snapshot.jobs if job.id == job_id)
    outranked = [
        group
        for group in snapshot.groups
        if group.state == "waiting" and group.link.job.priority < priority
    ]
    for group in (*snapshot.left_alone, *outranked):
        if group.kind == "trials" and group.link.task_id in task_ids:
            with database.write() as session:
                jobs.find(session, group.link.job_id, lock=True)
                members = batch_groups.oldest(snapshot.session, group, group.count)
                batches.cancel(session, *(batch.id for batch in members))


def still_held_up(snapshot: Snapshot, link_ids: Collection[int]) -> set[int]:
    """Those of these links whose task has another job's trials in flight."""
    out = [group.link for group in snapshot.groups if group.kind == "trials"]
    return {
        link.id
        for job in snapshot.jobs
        for link in job.links
        if link.id in link_ids
        and any(other.task_id == link.task_id and other.job_id != job.id for other in out)
    }
