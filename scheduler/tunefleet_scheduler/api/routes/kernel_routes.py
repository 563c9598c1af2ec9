"""Routes for one kernel, whichever job found it."""

import json
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Annotated

from fastapi import APIRouter, Path, Response
from sqlalchemy import select
from sqlalchemy.orm import Session

from tunefleet.core.libraries import Library
from tunefleet.errors import Conflict, NotFound, TunefleetError
from tunefleet.formats import zip_streams
from tunefleet.protocol import steps
from tunefleet.protocol.children import Fault
from tunefleet.protocol.plugin_files import PluginSet
from tunefleet.protocol.views import KernelView
from tunefleet.service.children.handle import Child
from tunefleet_db.queries import histories, job_plugins, records, trials
from tunefleet_db.tables import Task, Trial
from tunefleet_scheduler.api.context import Context, Services
from tunefleet_scheduler.api.downloads import A_ZIP, Download
from tunefleet_scheduler.api.export import describe_kernel

_STEP_LIMIT_S = 60
_TrialId = Annotated[int, Path(ge=0, lt=2**63)]

router = APIRouter(prefix="/kernels", tags=["records"])


@dataclass(frozen=True)
class _Kernel:
    trial: Trial
    task: Task
    name: str
    argument_names: list[str]
    plugins: PluginSet
    request: steps.BuildRequest
    times: records.Times


def _find(session: Session, trial_id: int) -> _Kernel:
    if (trial := session.get(Trial, trial_id)) is None or trial.latency_s is None:
        raise NotFound(f"no timed trial has the id {trial_id}; /v1/records lists the best")
    task = session.get_one(Task, trial.task_id)
    latest, arguments = records.latest_link(session, task), task.workload.signature.arguments
    if task.workload.plugin_set and latest is None:
        raise Conflict("this kernel needs plugins that were deleted with its last job")
    target, constants = task.device_class.hardware.target, task.conditions.constants
    return _Kernel(
        trial,
        task,
        records.name_of(session, task),
        latest.argument_names if latest else [each.name for each in arguments],
        job_plugins.of_job(session, latest.job_id) if latest else (),
        steps.BuildRequest(task.workload.module_json, target, trial.trace, constants),
        records.times_of(session, trial),
    )


@router.get("/{trial_id}")
async def get_kernel(context: Context, trial_id: _TrialId) -> KernelView:
    """A verified trial, such as a task's `best_trial` or a record's `id`, in readable form."""
    return await context.lanes.kernel_listings.run(_kernel_view, context, trial_id)


def _kernel_view(context: Services, trial_id: int) -> KernelView:
    with context.database.read() as session:
        kernel = _find(session, trial_id)
        trial, task = kernel.trial, kernel.task
        measurement = histories.latest_samples(session, trial)
        facts = kernel.times._asdict() | {
            "id": str(trial.id),
            "name": kernel.name,
            "job": trial.job_id,
            "origin": trial.origin,
            "device_class": task.class_name,
            "arguments": task.workload.signature.arguments,
            "flop_count": task.workload.signature.flop_count,
            "samples_s": measurement.samples_s if measurement else [trial.latency_s],
            "raced": measurement is not None and measurement.kind == "race",
            "relative_error": trial.relative_error,
            "absolute_error": trial.absolute_error,
            "default_rtol": task.default_rtol,
        }
    with context.child(kernel.plugins) as child:
        try:
            facts |= child.run(steps.PRINT, kernel.request, _STEP_LIMIT_S)._asdict()
        except Fault as fault:
            raise TunefleetError(f"trial {trial_id} could not be printed: {fault}") from None
    return KernelView.model_validate(facts)


@router.get("/{trial_id}/export", response_class=Response, responses=A_ZIP)
async def export_kernel(context: Context, trial_id: _TrialId) -> Response:
    """A zip of its library, its record as a stock database, and `kernel.json`."""
    chunks = await context.lanes.exports.run(_archive, context, trial_id)
    return Download(chunks, ExitStack(), context.lanes.downloads, f"kernel-{trial_id}.zip")


def _archive(context: Services, trial_id: int) -> Iterator[bytes]:
    with context.database.read() as session:
        kernel = _find(session, trial_id)
        is_sound = trials.IS_TRUSTED & ~Trial.weakly_verified & (Trial.outcome == "ok")
        if not session.scalar(select(is_sound).where(Trial.id == trial_id)):
            raise Conflict(f"trial {trial_id} is not verified, or was withdrawn; see /v1/records")
        task, stored = kernel.task, trials.library_of(session, kernel.trial)
        signature, conditions, request = task.workload.signature, task.conditions, kernel.request
        facts = {"trial": str(trial_id), "device_class": task.class_name, "target": request.target}
        facts |= kernel.times._asdict() | {"tvm_version": task.workload.tvm_version}
    record = steps.Records(
        request.module_json, request.target, [(request.trace, kernel.times.latency_s)]
    )
    with context.child(kernel.plugins) as child:
        library = stored or _built_again(child, request, trial_id)
        try:
            files = child.run(steps.WRITE_DATABASE, [record], _STEP_LIMIT_S)
        except Fault as fault:
            raise TunefleetError(
                f"the record of trial {trial_id} was not written: {fault}"
            ) from None
    file = f"{kernel.name}.so"
    described = describe_kernel(
        kernel.name, kernel.argument_names, signature, conditions, library, file
    )
    described |= facts | {"built_again": stored is None}
    files |= {file: library.content, "kernel.json": json.dumps(described, indent=2).encode()}
    return zip_streams.write(zip_streams.Member(n, len(c), [c], True) for n, c in files.items())


def _built_again(child: Child, request: steps.BuildRequest, trial_id: int) -> Library:
    """Only a task's best trials keep their binaries, and only while it has a job."""
    refusal = f"the library of trial {trial_id} was freed, and the API cannot build it again"
    if request.target["kind"] != "llvm":
        raise Conflict(f"{refusal} for a GPU; tune its workload again, which will")
    try:
        return child.run(steps.BUILD, request, _STEP_LIMIT_S)
    except Fault as fault:
        raise Conflict(f"{refusal} ({fault}); tune its workload again, which will") from None
