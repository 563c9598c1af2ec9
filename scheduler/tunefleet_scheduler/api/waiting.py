"""What an unfinished job is waiting for, in words."""

from collections.abc import Sequence

from sqlalchemy.orm import Session

from tunefleet_db.engine import database_of
from tunefleet_db.queries import cluster, jobs, workers
from tunefleet_db.tables import Job
from tunefleet_scheduler.kinds.interface import JobKind

LEFT_ALONE = "`tunefleet up` or `tunefleet watch`; it is left from a cluster that has stopped"


def waiting_for(session: Session, job: Job, kind: JobKind) -> str | None:
    if job.finished_at is not None:
        return None
    # First, since no worker or scheduler can then show that it is alive.
    if refusal := database_of(session).write_refusal():
        return f"a database that takes writes: {refusal}"
    crews = workers.crews(session)
    if cause := _why_nobody_takes(job.queue("measure"), crews):
        return f"a measure worker of class {job.offered_class}; {cause}"
    if cause := _why_nobody_takes(job.queue("build"), crews):
        hardware = job.device_class.hardware
        needs = ", with a CUDA compiler" if hardware.gpu else ""
        return f"a build worker for {hardware.architecture}{needs}; {cause}"
    if not cluster.has_scheduler(session):
        return "a scheduler; none is running"
    if job.checking:
        return "its plugins to be checked"
    if ahead := jobs.ahead_of(session, job):
        return f"job {ahead}, which has a higher priority"
    if last_steps := kind.waiting_for():
        return last_steps
    return "the scheduler to send its first batch" if job.state == "queued" else None


def _why_nobody_takes(queue: str, crews: Sequence[workers.Crew]) -> str | None:
    theirs = [crew for crew in crews if queue in crew.queues]
    if any(crew.fault is None for crew in theirs):
        return None
    reasons = (f"the one on {crew.host} takes no work: {crew.fault}" for crew in theirs)
    return next(reasons, "none is running")
