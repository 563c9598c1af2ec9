"""Accepts a job. Everything is parsed and checked first; then one transaction stores it."""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session

from tunefleet.core.conditions import Conditions
from tunefleet.core.keys import content_key
from tunefleet.core.traces import TraceJson
from tunefleet.errors import BadInput, PluginFailed, TooMany
from tunefleet.protocol import steps
from tunefleet.protocol.children import Fault
from tunefleet.protocol.plugin_files import PluginSet, key_of
from tunefleet.protocol.spec import DEFAULT_TRIALS_PER_TASK, JobSpec, ToleranceSpec
from tunefleet.protocol.views import JobError
from tunefleet.service.children.handle import Child
from tunefleet_db.queries import fleet, job_models, job_plugins, jobs, tasks, trials
from tunefleet_db.tables import Finalist, Job, Link
from tunefleet_scheduler.api.context import Services
from tunefleet_scheduler.api.intake.contents import (
    PARSE_LIMIT_S,
    Contents,
    Entry,
    read_contents,
    read_plugins,
)
from tunefleet_scheduler.api.intake.naming import job_name, task_names

_INSERT_ATTEMPTS = 5


@dataclass(frozen=True)
class Request:
    spec: JobSpec
    token_name: str
    idempotency_key: str | None = None
    warnings: Sequence[str] = ()
    is_import: bool = False


def submit(context: Services, request: Request) -> str:
    """Returns the job's id."""
    spec = request.spec
    with context.database.read() as session:
        if repeated := _repeated(session, request):
            return repeated
        if (active := jobs.count_active(session)) >= context.settings.max_jobs:
            raise TooMany(
                f"{active} jobs are queued or running, which is the limit; send it again when one "
                "has ended, or raise the server's TUNEFLEET_MAX_JOBS"
            )
        class_name = fleet.resolve_class(session, spec.device).name
    plugins = read_plugins(context, spec)
    with context.child(plugins) as child:
        try:
            contents = read_contents(context, child, spec, plugins)
        except PluginFailed as error:
            return _store(context, request, partial(_insert_failed, request, plugins, error))
        return _store(context, request, partial(_insert, request, child, class_name, contents))


def _store(context: Services, request: Request, insert: Callable[[Session], Job]) -> str:
    for attempts_left in reversed(range(_INSERT_ATTEMPTS)):
        try:
            with context.database.write() as session:
                return _repeated(session, request) or insert(session).id
        except IntegrityError:
            # Another request stored the same workload, task or key first.
            if not attempts_left:
                raise
    raise AssertionError("the last attempt returns or raises")


def _repeated(session: Session, request: Request) -> str | None:
    key = request.idempotency_key
    if key is None or (job := jobs.with_idempotency_key(session, key)) is None:
        return None
    if job.spec != request.spec:
        raise BadInput(
            f"this Idempotency-Key was used for job {job.id}, which differs; use a new key"
        )
    return job.id


def _new_job(request: Request, plugins: PluginSet, name: str) -> Job:
    spec, tolerance = request.spec, request.spec.tolerance or ToleranceSpec()
    if request.is_import:
        # Its links have the traces, and every answer about the job would repeat all of this.
        omitted = {"traces": [], "ir_json": "imported"}
        workloads = [workload.model_copy(update=omitted) for workload in spec.workloads]
        spec = spec.model_copy(update={"workloads": workloads})
    return Job(
        id=secrets.token_hex(6),
        name=spec.name or name,
        token_name=request.token_name,
        spec=spec,
        idempotency_key=request.idempotency_key,
        task_set="",
        priority=spec.priority,
        trial_budget=spec.trials,
        seconds=spec.seconds,
        rtol=tolerance.rtol,
        atol=tolerance.atol,
        build_timeout_s=spec.build_timeout_s,
        run_timeout_s=spec.run_timeout_s,
        batch_size=spec.batch_size,
        plugins=job_plugins.rows_for(plugins),
    )


def _insert_failed(request: Request, plugins: PluginSet, error: Exception, session: Session) -> Job:
    """So that a plugin's failure looks the same wherever it shows first. The job has no tasks."""
    first = request.spec.workloads[0]
    job = _new_job(request, plugins, first.name or first.filename or first.op or "job")
    session.add(job)
    session.flush()
    jobs.end(session, job, "failed", JobError(code="plugin_failed", message=str(error)))
    return job


def _insert(
    request: Request, child: Child, class_name: str, contents: Contents, session: Session
) -> Job:
    spec, links = request.spec, _links(session, child, request.spec, class_name, contents)
    job = _new_job(request, contents.plugins, job_name(spec, [link.name for link in links]))
    if spec.trials is None and spec.seconds is None and spec.search:
        job.trial_budget = sum(link.trial_budget or DEFAULT_TRIALS_PER_TASK for link in links)
    question = sorted((link.task.id, content_key(link.own_traces)) for link in links)
    # A job that was held back in these ways does not answer one that is not.
    limits = [link.trial_budget for link in links if link.trial_budget] + [0] * (not spec.search)
    job.task_set = content_key([question, job.rtol, float(job.atol), *limits])
    job.trials_reused = trials.count_finished(session, [link.task.id for link in links])
    job.warnings = [*request.warnings, *contents.warnings]
    job.model = contents.model and job_models.new_model(session, *contents.model)
    job.links = links
    session.add(job)
    session.flush()
    if spec.reuse and (earlier := jobs.answered_by(session, job)):
        _answer_from(session, job, earlier)
    if contents.plugins and job.finished_at is None:
        job_plugins.add_check(session, job)
    return job


def _links(
    session: Session, child: Child, spec: JobSpec, class_name: str, contents: Contents
) -> list[Link]:
    entries, links = contents.entries, list[Link]()
    plugin_set = key_of(contents.plugins)
    names = task_names([(entry.workload, entry.function) for entry in entries])
    groups = [(id(e.workload), e.function.rivals or n) for n, e in enumerate(entries)]
    for entry, name, group in zip(entries, names, map(groups.index, groups), strict=True):
        function, workload = entry.function, entry.workload
        workload_id, traces = _match(session, child, entry, name, plugin_set)
        is_rival = group < len(links) and not workload.onnx and function.reference is None
        conditions = Conditions(
            inputs_blob=workload.inputs if function.sample_names else None,
            sample_names=function.sample_names,
            ranges=function.ranges,
            constants=function.constants,
            flush_cache=spec.flush_cache,
            cold_constants=function.cold_constants,
            generator=function.generator,
            reference=function.reference,
            params=function.params,
            rival_of=links[group].task.workload_id if is_rival else None,
        )
        link = Link(
            task=tasks.find_or_add(session, workload_id, class_name, conditions),
            name=name,
            weight=workload.weight * function.calls,
            alternatives=group,
            kernel=function.name if workload.onnx else None,
            argument_names=[argument.name for argument in function.signature.arguments],
            own_traces=traces,
            trial_budget=workload.trials,
        )
        links.append(link)
    return links


def _match(
    session: Session, child: Child, entry: Entry, name: str, plugin_set: str
) -> tuple[int, list[TraceJson]]:
    """The stored workload's id, and the user's traces with its names."""
    function, match = entry.function, steps.Match(None, entry.workload.traces)
    if stored := tasks.workloads_like(session, function, plugin_set):
        request = steps.MatchRequest(function.module_json, stored, match.traces)
        try:
            match = child.run(steps.MATCH, request, PARSE_LIMIT_S)
        except Fault as fault:
            raise BadInput(f"{name}: its traces could not be replayed: {fault}") from None
    known = match.workload_id or tasks.add_workload(session, function, len(stored), plugin_set)
    return known, match.traces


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
