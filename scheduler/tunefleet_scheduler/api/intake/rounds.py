"""Stores an offline round's results as a job that has already ended."""

from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session

from tunefleet.core import isas
from tunefleet.core.hardware import check_class_name
from tunefleet.errors import BadInput, TooMany
from tunefleet.protocol.views import JobError
from tunefleet.search.rounds import Results, TaskResults, read_results
from tunefleet_db.queries import fleet, jobs, round_results, tasks, trials
from tunefleet_db.tables import Blob, Job, Link, Workload
from tunefleet_scheduler.api.context import Services
from tunefleet_scheduler.api.intake.new_jobs import new_job
from tunefleet_scheduler.api.intake.request import JobRequest
from tunefleet_scheduler.kinds import kind_of

_ATTEMPTS = 3
_PREFIX = "round of "


def store_results(context: Services, content: bytes, token_name: str) -> str:
    """Returns the job's id, which is the same if these results were stored before."""
    results = read_results(content, "the results file")
    key = f"round {results.checksum}"
    for _ in range(_ATTEMPTS):
        try:
            with context.database.write() as session:
                earlier = jobs.with_idempotency_key(session, token_name, key)
                return (earlier or _insert(session, results, token_name, key)).id
        except IntegrityError:
            continue
    raise TooMany("other requests kept storing the same trials first; import the results again")


def _insert(session: Session, results: Results, token_name: str, key: str) -> Job:
    identity = results.host, results.device, results.cores
    offered = check_class_name(isas.offered_class(results.class_name))
    device = fleet.register_device(session, offered, results.hardware, *identity)
    fleet.add_if_restricted(session, results.class_name)
    name = (_PREFIX + results.job_name.removeprefix(_PREFIX))[:200]
    own = {"name": name, "device": offered, "isa": isas.isa_of(results.class_name)}
    spec = results.spec.model_copy(update=own | {"trials": None, "seconds": None, "plugins": []})
    job = new_job(JobRequest(spec, token_name, key), (), name)
    links = [_link(session, results, position) for position in range(len(results.tasks))]
    if len({link.name for link in links}) < len(links):
        raise BadInput("the results file is damaged: two of its tasks have one name")
    job.trials_reused = trials.count_finished(session, [link.task.id for link in links])
    job.links, job.stop_reason = links, "trials"
    session.add(job)
    session.flush()
    for link, found in zip(links, results.tasks, strict=True):
        round_results.record(session, link, device.id, found)
    if all(link.state == "failed" for link in links):
        cause = f"{links[0].name}: {links[0].error}"
        jobs.end(session, job, "failed", JobError(code="task_failed", message=cause))
    else:
        kind_of(job).finish(session)
    return job


def _link(session: Session, results: Results, position: int) -> Link:
    found: TaskResults = results.tasks[position]
    subject, inputs = found.subject, found.subject.conditions.inputs_blob
    workload = session.get(Workload, subject.workload_id)
    is_known = workload is not None and workload.structural_hash == subject.structural_hash
    if not is_known or (inputs and session.get(Blob, inputs) is None):
        raise BadInput(
            f"this cluster does not have the task '{subject.name}'; import the results into the "
            "cluster that packed them, before their job is deleted"
        )
    return Link(
        task=tasks.find_or_add(
            session, subject.workload_id, results.class_name, subject.conditions
        ),
        name=subject.name,
        weight=subject.weight,
        alternatives=position,
        argument_names=subject.argument_names,
        own_traces=[],
    )
