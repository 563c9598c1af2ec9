"""The job that goes on where another has ended."""

from tunefleet.core import isas
from tunefleet.errors import Conflict
from tunefleet.protocol.spec import JobSpec, ResumeSpec
from tunefleet_db.tables import Job


def spec_after(job: Job, more: ResumeSpec) -> JobSpec:
    if job.finished_at is None:
        raise Conflict(f"job {job.id} is still {job.state}; wait for it to end, or cancel it")
    if not job.spec.search:
        raise Conflict(
            f"job {job.id} only verified traces that it was given; tune its workloads themselves, "
            "which builds on those"
        )
    where = {"device": job.offered_class, "isa": isas.isa_of(job.class_name)} if job.links else {}
    # A workload's own ceiling is a part of the budget that is replaced.
    workloads = [each.model_copy(update={"trials": None}) for each in job.spec.workloads]
    changes = more.model_dump() | where | {"workloads": workloads, "reuse": False}
    return job.spec.model_copy(update=changes)
