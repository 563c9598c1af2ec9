"""Accepts a job. Everything is parsed and checked first; then one transaction stores it."""

import secrets
from dataclasses import dataclass, field

from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session

from tunefleet import steps
from tunefleet.child.handle import Child
from tunefleet.child.protocol import Fault
from tunefleet.errors import BadInput, TooMany, suggest
from tunefleet.kernel import Conditions, content_key
from tunefleet.limits import MAX_TASKS, MODEL_COPIES
from tunefleet.spec import DEFAULT_TRIALS_PER_TASK, JobSpec, ToleranceSpec, WorkloadSpec
from tunefleet_db import blobs, fleet, job_models, jobs, tasks, trials
from tunefleet_db.models import Finalist, Job, Link
from tunefleet_scheduler.api.context import Services
from tunefleet_scheduler.api.naming import job_name, task_names

_PARSE_LIMIT_S = 60
_MODEL_LIMIT_S = 400
_INSERT_ATTEMPTS = 5


@dataclass(frozen=True)
class _Entry:
    workload: WorkloadSpec
    function: steps.ParsedFunction


@dataclass
class _Contents:
    entries: list[_Entry] = field(default_factory=list)
    model: tuple[str, steps.ParsedModel] | None = None
    """With the id of its upload."""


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
        contents = _parse(context, child, spec)
        for attempts_left in reversed(range(_INSERT_ATTEMPTS)):
            try:
                with context.database.write() as session:
                    return _repeated(session, spec, idempotency_key) or _insert(
                        session, child, spec, class_name, contents, token_name, idempotency_key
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


def _parse(context: Services, child: Child, spec: JobSpec) -> _Contents:
    contents = _Contents()
    sample_names: set[str] = set()
    dims: set[str] = set()
    parameters: set[str] = set()
    for position, workload in enumerate(spec.workloads):
        label = workload.filename or workload.name or workload.op or f"workloads[{position}]"
        parsed = _parse_workload(context, child, workload, label)
        contents.entries += [_Entry(workload, function) for function in parsed.functions]
        sample_names.update(parsed.sample_names)
        if workload.onnx and parsed.model:
            contents.model = workload.onnx, parsed.model
            dims.update(parsed.model.dims)
            parameters.update(argument.name for argument in parsed.model.arguments)
        else:
            dims.update(name for function in parsed.functions for name in function.dims)
            parameters.update(a.name for f in parsed.functions for a in f.signature.arguments)
        if len(contents.entries) > MAX_TASKS:
            raise BadInput(f"the job has over {MAX_TASKS} tasks; split it into several jobs")
    # Job-wide, because --dim and --inputs go to every workload of a command.
    _refuse_unused("symbolic dimension", {n for w in spec.workloads for n in w.dims}, dims)
    _refuse_unused("parameter for the sample input", sample_names, parameters)
    return contents


def _parse_workload(
    context: Services, child: Child, workload: WorkloadSpec, label: str
) -> steps.Parsed:
    samples = _upload(context, workload.inputs, f"{label}: 'inputs'", ".npz")
    model = _upload(context, workload.onnx, f"{label}: 'onnx'", ".onnx")
    limit_s = _MODEL_LIMIT_S if model is not None else _PARSE_LIMIT_S
    try:
        if model is None:
            return child.run(steps.PARSE, steps.ParseRequest(workload, label, samples), limit_s)
        with child.with_room(MODEL_COPIES * len(model)):
            request = steps.ModelRequest(workload, label, samples, model)
            return child.run(steps.PARSE_MODEL, request, limit_s)
    except Fault as fault:
        cause = f"it ran for over {limit_s} s" if fault.kind == "timeout" else fault
        raise BadInput(f"{label} could not be read: {cause}") from None


def _upload(context: Services, key: str | None, where: str, suffix: str) -> bytes | None:
    if key is None:
        return None
    with context.database.read() as session:
        content = blobs.get_upload(session, key)
    if content is None:
        raise BadInput(
            f"{where} names no upload ('{key}'); "
            f"send the {suffix} file to POST /v1/uploads, and give the id that comes back"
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
    contents: _Contents,
    token_name: str,
    idempotency_key: str | None,
) -> str:
    entries = contents.entries
    names = task_names([(entry.workload, entry.function) for entry in entries])
    groups = [entry.function.rivals or position for position, entry in enumerate(entries)]
    links = [
        _link(session, child, spec, class_name, entry, name, groups.index(group))
        for entry, name, group in zip(entries, names, groups, strict=True)
    ]
    tolerance = spec.tolerance or ToleranceSpec()
    unlimited = spec.trials is None and spec.seconds is None
    question = sorted((link.task.id, content_key(link.own_traces)) for link in links)
    job = Job(
        id=secrets.token_hex(6),
        name=spec.name or job_name(spec, names),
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
        model=contents.model and job_models.new_model(session, *contents.model),
        warnings=contents.model[1].warnings if contents.model else [],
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
        cold_constants=function.cold_constants,
    )
    workload_id = match.workload_id or tasks.add_workload(session, function, ordinal=len(stored))
    return Link(
        task=tasks.find_or_add(session, workload_id, class_name, conditions),
        name=name,
        weight=workload.weight * function.calls,
        alternatives=group,
        kernel=function.name if workload.onnx else None,
        argument_names=[argument.name for argument in function.signature.arguments],
        own_traces=match.traces,
    )


def _answer_from(session: Session, job: Job, earlier: Job) -> None:
    """The earlier job's final race stands for this one's, so nothing is tuned."""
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
    job.stop_reason = "reused"
    # A model with the same kernels may have other weights, so it is still built and checked.
    if job.model is None:
        job.warnings = earlier.warnings
        jobs.end(session, job, "succeeded")
