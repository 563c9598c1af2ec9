"""Accepts a job. Everything is parsed and checked first; then one transaction stores it."""

import secrets
from dataclasses import dataclass

from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session

from tunefleet import steps
from tunefleet.child.handle import Child
from tunefleet.child.protocol import Fault
from tunefleet.errors import BadInput, TooMany, suggest
from tunefleet.kernel import Conditions, content_key
from tunefleet.limits import MAX_TASKS
from tunefleet.spec import DEFAULT_TRIALS_PER_TASK, JobSpec, ToleranceSpec, WorkloadSpec
from tunefleet_db import blobs, fleet, jobs, tasks, trials
from tunefleet_db.models import Finalist, Job, Link
from tunefleet_scheduler.api.context import Services
from tunefleet_scheduler.api.naming import task_names

_PARSE_LIMIT_S = 60
_INSERT_ATTEMPTS = 5


@dataclass(frozen=True)
class _Entry:
    workload: WorkloadSpec
    function: steps.ParsedFunction


def submit(context: Services, spec: JobSpec, token_name: str, idempotency_key: str | None) -> str:
    """Returns the job's id."""
    with context.database.read() as session:
        if repeated := _repeated(session, spec, idempotency_key):
            return repeated
        if (active := jobs.count_active(session)) >= context.settings.max_jobs:
            raise TooMany(
                f"{active} jobs are queued or running, which is the limit; send it again when one "
                "has ended, or raise the server's TUNEFLEET_MAX_JOBS"
            )
        class_name = fleet.resolve_class(session, spec.device).name
    with context.child() as child:
        entries = _parse(context, child, spec)
        for attempts_left in reversed(range(_INSERT_ATTEMPTS)):
            try:
                with context.database.write() as session:
                    return _repeated(session, spec, idempotency_key) or _insert(
                        session, child, spec, class_name, entries, token_name, idempotency_key
                    )
            except IntegrityError:
                # Another request stored the same workload, task or key first.
                if not attempts_left:
                    raise
    raise AssertionError("the last attempt returns or raises")


def _repeated(session: Session, spec: JobSpec, key: str | None) -> str | None:
    if key is None or (job := jobs.with_idempotency_key(session, key)) is None:
        return None
    if job.spec != spec:
        raise BadInput(
            f"this Idempotency-Key was used for job {job.id}, which differs; use a new key"
        )
    return job.id


def _parse(context: Services, child: Child, spec: JobSpec) -> list[_Entry]:
    entries: list[_Entry] = []
    sample_names: set[str] = set()
    for position, workload in enumerate(spec.workloads):
        label = workload.filename or workload.name or workload.op or f"workloads[{position}]"
        request = steps.ParseRequest(workload, label, _samples(context, workload, label))
        try:
            parsed = child.run(steps.PARSE, request, _PARSE_LIMIT_S)
        except Fault as fault:
            cause = f"it ran for over {_PARSE_LIMIT_S} s" if fault.kind == "timeout" else fault
            raise BadInput(f"{label} could not be read: {cause}") from None
        entries += [_Entry(workload, function) for function in parsed.functions]
        sample_names.update(parsed.sample_names)
        if len(entries) > MAX_TASKS:
            raise BadInput(f"the job has over {MAX_TASKS} tasks; split it into several jobs")
    # Job-wide, because --dim and --inputs go to every workload of a command.
    dims = {name for entry in entries for name in entry.function.dims}
    parameters = {a.name for entry in entries for a in entry.function.signature.arguments}
    _refuse_unused("symbolic dimension", {n for w in spec.workloads for n in w.dims}, dims)
    _refuse_unused("parameter for the sample input", sample_names, parameters)
    return entries


def _samples(context: Services, workload: WorkloadSpec, label: str) -> bytes | None:
    if workload.inputs is None:
        return None
    with context.database.read() as session:
        content = blobs.get_upload(session, workload.inputs)
    if content is None:
        raise BadInput(
            f"{label}: 'inputs' names no upload ('{workload.inputs}'); "
            "send the .npz file to POST /v1/uploads, and give the id that comes back"
        )
    return content


def _refuse_unused(what: str, given: set[str], known: set[str]) -> None:
    for name in sorted(given - known):
        remedy = suggest(name, sorted(known)) if known else "they have none, so leave it out"
        raise BadInput(f"the workloads have no {what} '{name}' ({remedy})")


def _insert(
    session: Session,
    child: Child,
    spec: JobSpec,
    class_name: str,
    entries: list[_Entry],
    token_name: str,
    idempotency_key: str | None,
) -> str:
    names = task_names([(entry.workload, entry.function) for entry in entries])
    links = [
        _link(session, child, spec, class_name, entry, name, position)
        for position, (entry, name) in enumerate(zip(entries, names, strict=True))
    ]
    tolerance = spec.tolerance or ToleranceSpec()
    unlimited = spec.trials is None and spec.seconds is None
    question = sorted((link.task.id, content_key(link.own_traces)) for link in links)
    job = Job(
        id=secrets.token_hex(6),
        name=spec.name
        or (names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} more"),
        token_name=token_name,
        spec=spec,
        idempotency_key=idempotency_key,
        task_set=content_key([question, tolerance.rtol, float(tolerance.atol)]),
        priority=spec.priority,
        trial_budget=DEFAULT_TRIALS_PER_TASK * len(links) if unlimited else spec.trials,
        seconds=spec.seconds,
        rtol=tolerance.rtol,
        atol=tolerance.atol,
        build_timeout_s=spec.build_timeout_s,
        run_timeout_s=spec.run_timeout_s,
        trials_reused=trials.count_finished(session, [link.task.id for link in links]),
        links=links,
    )
    session.add(job)
    session.flush()
    if spec.reuse and (earlier := jobs.answered_by(session, job)):
        _answer_from(session, job, earlier)
    return job.id


def _link(
    session: Session,
    child: Child,
    spec: JobSpec,
    class_name: str,
    entry: _Entry,
    name: str,
    group: int,
) -> Link:
    function, workload = entry.function, entry.workload
    match = steps.Match(None, workload.traces)
    if stored := tasks.workloads_like(session, function):
        request = steps.MatchRequest(function.module_json, stored, workload.traces)
        try:
            match = child.run(steps.MATCH, request, _PARSE_LIMIT_S)
        except Fault as fault:
            raise BadInput(f"{name}: its traces could not be replayed: {fault}") from None
    conditions = Conditions(
        inputs_blob=workload.inputs if function.sample_names else None,
        sample_names=function.sample_names,
        ranges=function.ranges,
        constants=function.constants,
        flush_cache=spec.flush_cache,
    )
    workload_id = match.workload_id or tasks.add_workload(session, function, ordinal=len(stored))
    return Link(
        task=tasks.find_or_add(session, workload_id, class_name, conditions),
        name=name,
        weight=workload.weight,
        alternatives=group,
        argument_names=[argument.name for argument in function.signature.arguments],
        own_traces=match.traces,
    )


def _answer_from(session: Session, job: Job, earlier: Job) -> None:
    """The earlier job's final race stands for this one's, so no worker is needed."""
    theirs = {link.task_id: link for link in earlier.links}
    for link in job.links:
        session.add_all(
            Finalist(
                link_id=link.id,
                trial_id=f.trial_id,
                latency_s=f.latency_s,
                spread=f.spread,
                device_id=f.device_id,
            )
            for f in trials.finalists_of(session, theirs[link.task_id])
            if f.latency_s is not None
        )
        link.state = "done"
    job.stop_reason, job.warnings = "reused", earlier.warnings
    jobs.end(session, job, "succeeded")
