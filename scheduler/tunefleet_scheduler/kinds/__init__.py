"""The kinds of job. The control loop and the API treat both through `JobKind`."""

from tunefleet_db.tables import Job
from tunefleet_scheduler.kinds.interface import JobKind
from tunefleet_scheduler.kinds.model_job import ModelJob
from tunefleet_scheduler.kinds.operator_job import OperatorJob
from tunefleet_scheduler.kinds.ranged_job import RangedJob


def kind_of(job: Job) -> JobKind:
    """It is good for as long as the job's session is."""
    if job.model is None:
        return OperatorJob(job, job.links)
    return (RangedJob if job.model.is_ranged_function else ModelJob)(job, job.model)
