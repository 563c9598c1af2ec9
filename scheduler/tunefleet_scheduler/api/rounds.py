"""Tells `tunefleet pack` all that it needs to search and build a job's next candidates."""

from sqlalchemy.orm import Session

from tunefleet.core import isas
from tunefleet.core.hardware import Hardware
from tunefleet.errors import BadInput, Conflict
from tunefleet.host.typical_gpus import typical_gpu
from tunefleet.search.messages import SearchRequest
from tunefleet.search.rounds import Round, RoundTask, Subject
from tunefleet_db.queries import blobs, fleet, standings, tasks, trials
from tunefleet_db.queries.search_requests import task_request
from tunefleet_db.tables import DeviceClass, Job, Link, Workload

_HOLDERS = 2


def round_for(session: Session, job: Job, capability: int | None) -> Round:
    """For the job's own class, or else for GPUs of this compute capability."""
    if job.plugins:
        raise BadInput(f"job {job.id} has plugins, which a pack cannot carry; give it a worker")
    if (known := _class_for(session, job, capability)) is None:
        assert capability is not None
        offered = hardware = typical_gpu(capability)
    elif known.described is None:
        raise BadInput(
            f"no device of class {known.name} has described itself yet; for a GPU, give --arch"
        )
    else:
        hardware = known.hardware
        offered = session.get_one(DeviceClass, isas.offered_class(known.name)).hardware
    return Round(
        job_name=job.name,
        spec=job.spec,
        class_name=known.name if known else None,
        hardware=offered,
        tasks=[_task(session, link, known, hardware) for link in job.links],
    )


def _class_for(session: Session, job: Job, capability: int | None) -> DeviceClass | None:
    if capability is None:
        return job.device_class
    fitting = [
        each
        for each in fleet.offered_classes(session)
        if each.described and each.described.gpu and each.described.gpu.capability == capability
    ]
    if job.device_class in fitting:
        return job.device_class
    return fitting[0] if len(fitting) == 1 else None


def _task(session: Session, link: Link, known: DeviceClass | None, hardware: Hardware) -> RoundTask:
    workload, conditions, job = link.task.workload, link.task.conditions, link.job
    task = tasks.find(session, workload.id, known.name, conditions) if known else None
    search = SearchRequest(
        workload.module_json, hardware, 0, job.spec.seed, constants=conditions.constants
    )
    anchor, holders = None, []
    if task is not None:
        search, anchor = task_request(session, task, job, 0), trials.anchor_of(session, task.id)
        raced = standings.raced_of(session, [task.id], standings.Terms.of(job))[task.id]
        holders = [each.trial.trace for each in raced if each.trial.origin != "default"]
    if conditions.inputs_blob and not blobs.is_upload(session, conditions.inputs_blob):
        raise Conflict(f"the sample inputs of {link.name} have been freed; send the job again")
    rival = conditions.rival_of and session.get_one(Workload, conditions.rival_of)
    return RoundTask(
        subject=Subject(
            workload_id=workload.id,
            structural_hash=workload.structural_hash,
            conditions=conditions,
            name=link.name,
            weight=link.weight,
            argument_names=link.argument_names,
        ),
        signature=workload.signature,
        samples=blobs.get(session, conditions.inputs_blob) if conditions.inputs_blob else None,
        rival_json=rival.module_json if rival else None,
        search=search,
        anchor=anchor.trace if anchor else None,
        holders=holders[:_HOLDERS],
    )
