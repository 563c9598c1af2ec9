"""Stops trusting what a faulty device has measured. Its measurements stay, as evidence."""

from collections.abc import Collection

from sqlalchemy import and_, or_, select, update
from sqlalchemy.orm import Session

from tunefleet.core.conditions import default_rtol
from tunefleet.errors import Conflict, NotFound
from tunefleet.protocol.views import Withdrawal
from tunefleet_db.queries import blobs, races, trials, workers
from tunefleet_db.tables import Device, Finalist, Job, Link, Task, Trial


def withdraw(session: Session, device_id: int) -> Withdrawal:
    device = session.get(Device, device_id)
    if device is None:
        raise NotFound(f"there is no device {device_id}; `tunefleet devices` lists them")
    if any(worker.device_id == device.id for worker in workers.live(session)):
        raise Conflict(f"device {device.id} is still measuring; stop its worker first")
    measured_there = and_(Trial.device_id == device.id, ~Trial.withdrawn)
    referenced_there = session.scalars(
        select(Trial.task_id).where(measured_there, Trial.origin == "default")
    ).all()
    # A wrong reference condemns right results. One that another device agreed with was right.
    condemned = and_(
        Trial.task_id.in_(referenced_there), Trial.outcome == "wrong_result", ~Trial.withdrawn
    )
    suspect = or_(measured_there, condemned)
    raced_there = select(Finalist.link_id).filter_by(device_id=device.id)
    links = session.scalars(
        select(Link).where(
            or_(Link.task_id.in_(select(Trial.task_id).where(suspect)), Link.id.in_(raced_there))
        )
    ).all()
    _refuse_while_running({link.job for link in links})

    races.forget_device(session, device.id)
    files = trials.drop_binaries(session, suspect)
    marked = update(Trial).where(suspect).values(withdrawn=True, anchor_ratio=None)
    count = len(session.scalars(marked.returning(Trial.id)).all())
    for task in session.scalars(select(Task).where(Task.id.in_(referenced_there))):
        files.append(task.reference_blob)
        task.reference_blob, task.default_rtol = None, default_rtol(task.workload.signature)
    blobs.release(session, files)
    for link in links:
        # With an error, its job no longer answers for later ones.
        link.error = f"the records of device {device.id} were withdrawn"
        link.job.warnings = [*link.job.warnings, f"{link.name}: {link.error}; tune it again"]
    return Withdrawal(trials=count, jobs=sorted({link.job_id for link in links}))


def _refuse_while_running(affected: Collection[Job]) -> None:
    if running := sorted(job.id for job in affected if job.finished_at is None):
        raise Conflict(
            f"these jobs are building on the device's records: {', '.join(running)}; "
            "cancel them first, or wait for them to end"
        )
