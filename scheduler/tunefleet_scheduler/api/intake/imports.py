"""Turns a stock database into a job that measures its traces."""

from tunefleet.errors import BadInput, PluginFailed
from tunefleet.protocol import steps
from tunefleet.protocol.children import Fault
from tunefleet.protocol.spec import ImportSpec, parse_job
from tunefleet_scheduler.api.context import Services
from tunefleet_scheduler.api.intake import contents, submission
from tunefleet_scheduler.api.intake.devices import resolve_class
from tunefleet_scheduler.api.intake.request import JobRequest

_IMPORT_LIMIT_S = 500


def submit_import(context: Services, spec: ImportSpec, token_name: str) -> str:
    with context.database.read() as session:
        kind = resolve_class(session, spec.device).kind if spec.device else None
    workloads = contents.read_upload(context, spec.workloads, "'workloads'", ".json")
    records = contents.read_upload(context, spec.records, "'records'", ".json")
    request = steps.ImportRequest(workloads, records, kind, spec.best)
    with context.child(contents.read_plugins(context, spec)) as child:
        try:
            found = child.run(steps.READ_DATABASE, request, _IMPORT_LIMIT_S)
        except (Fault, PluginFailed) as error:
            raise BadInput(f"the database could not be read: {error}") from None
    fields = spec.model_dump(include={"name", "priority", "plugins", "plugin_names"})
    fields |= {"workloads": found.workloads, "device": spec.device or found.device_kind}
    job = parse_job(fields | {"search": False, "reuse": False})
    return submission.submit(
        context, JobRequest(job, token_name, warnings=found.warnings, is_import=True)
    )
