"""Deletes jobs and frees stored files. Trials and measurements stay, for later jobs to build on."""

from collections.abc import Sequence
from datetime import datetime

from sqlalchemy import delete, exists, select
from sqlalchemy.orm import Session

from tunefleet.errors import Conflict
from tunefleet_db.queries import blobs, jobs, records, tallies, trials
from tunefleet_db.tables import Job, Link, StoredKernel, Task, Trial


def delete_job(session: Session, job_id: str) -> int:
    """Returns how many bytes that freed, without the pieces that are left to `Files.sweep`."""
    job = jobs.find(session, job_id, lock=True)
    if job.finished_at is None:
        raise Conflict(f"job {job.id} is {job.state}; cancel it first, or wait for it to end")
    task_ids = {link.task_id for link in job.links}
    uploads, model = job.spec.upload_ids, job.model
    files = [model.inputs_blob, model.module_blob, model.library_blob] if model else []
    files += [file.blob for file in model.files] if model else []
    submitted_at = job.created_at
    for link in job.links:
        is_latest = records.latest_link(session, link.task) is link
        link.task.name = records.name_of(session, link.task) if is_latest else link.name
    session.flush()
    session.execute(delete(Job).filter_by(id=job.id))
    freed = blobs.release(session, files)
    freed += sum(_free_task(session, task_id) for task_id in sorted(task_ids))
    # One that was sent again since then is meant for another job.
    freed += blobs.delete_uploads(session, submitted_at, among=uploads)[1]
    tallies.forget_job(session, job_id)
    return freed


def ended_before(session: Session, cutoff: datetime) -> Sequence[str]:
    return session.scalars(
        select(Job.id).where(Job.finished_at < cutoff).order_by(Job.number)
    ).all()


def _free_task(session: Session, task_id: int) -> int:
    """If no job uses it now. The next one computes its reference again."""
    task = session.get_one(Task, task_id, with_for_update=True, populate_existing=True)
    if session.scalar(select(exists().where(Link.task_id == task_id))):
        return 0
    files = [task.reference_blob, *trials.drop_binaries(session, Trial.task_id == task_id)]
    task.reference_blob = task.inputs_blob = None
    session.execute(delete(StoredKernel).filter_by(task_id=task_id))
    return blobs.release(session, files)
