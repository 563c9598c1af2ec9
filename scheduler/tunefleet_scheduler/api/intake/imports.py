"""Turns a stock database, or an export, into a job that measures its traces."""

from tunefleet.core import isas
from tunefleet.errors import BadInput, PluginFailed
from tunefleet.protocol import steps
from tunefleet.protocol.children import Fault
from tunefleet.protocol.plugin_files import PluginSet
from tunefleet.protocol.spec import ImportSpec, JobSpec, parse_job
from tunefleet_scheduler.api.context import Services
from tunefleet_scheduler.api.intake import submission
from tunefleet_scheduler.api.intake.contents import (
    Contents,
    Entry,
    check_plugins,
    read_plugins,
    read_upload,
)
from tunefleet_scheduler.api.intake.devices import resolve_class
from tunefleet_scheduler.api.intake.request import JobRequest

_IMPORT_LIMIT_S = 500


def submit_import(context: Services, spec: ImportSpec, token_name: str) -> str:
    plugins = read_plugins(context, spec)
    request = _request_for(context, spec, plugins)
    with context.child(plugins) as child:
        try:
            found = child.run(steps.READ_DATABASE, request, _IMPORT_LIMIT_S)
            job = _job_for(spec, found)
            contents = Contents(plugins, _entries_of(job, found), warnings=found.warnings)
            check_plugins(child, contents)
        except (Fault, PluginFailed) as error:
            raise BadInput(f"the database could not be read: {error}") from None
        with context.database.read() as session:
            class_name = submission.admit(context, session, job)
        return submission.store(context, JobRequest(job, token_name), child, class_name, contents)


def _request_for(context: Services, spec: ImportSpec, plugins: PluginSet) -> steps.ImportRequest:
    with context.database.read() as session:
        kind = resolve_class(session, isas.offered_class(spec.device)).kind if spec.device else None
    return steps.ImportRequest(
        read_upload(context, spec.workloads, "'workloads'", ".json"),
        read_upload(context, spec.records, "'records'", ".json"),
        kind,
        spec.best,
        None if spec.result is None else read_upload(context, spec.result, "'result'", ".json"),
        {key: read_upload(context, key, "'inputs'", ".npz") for key in set(spec.inputs)},
        tuple(plugin.id for plugin in plugins),
    )


def _job_for(spec: ImportSpec, found: steps.Imported) -> JobSpec:
    """Without the modules and traces, which every answer about the job would repeat."""
    workloads = [
        {
            "ir_json": "imported",
            "name": task.name,
            "constants": [task.argument_names[n] for n in task.conditions.constants],
            "inputs": task.conditions.inputs_blob,
        }
        for task in found.tasks
    ]
    fields = spec.model_dump(include={"name", "priority", "plugins", "plugin_names"})
    fields |= {"workloads": workloads, "device": spec.device or found.device_kind}
    return parse_job(found.job_fields | fields | {"search": False, "reuse": False})


def _entries_of(job: JobSpec, found: steps.Imported) -> list[Entry]:
    return [
        Entry(
            workload.model_copy(update={"traces": task.traces}),
            task.function,
            task.conditions,
            task.argument_names,
            position if task.leader is None else task.leader,
        )
        for position, (workload, task) in enumerate(zip(job.workloads, found.tasks, strict=True))
    ]
