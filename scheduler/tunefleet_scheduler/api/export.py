"""Packs a job's results into files that stock TVM uses."""

import io
import json
import zipfile

from tunefleet.core.libraries import Library
from tunefleet.errors import Conflict, TunefleetError
from tunefleet.protocol import steps
from tunefleet.protocol.children import Fault
from tunefleet_db.queries import job_plugins, jobs, standings, trials
from tunefleet_db.tables import Link
from tunefleet_scheduler import rechecks
from tunefleet_scheduler.api import insights
from tunefleet_scheduler.api.context import Services
from tunefleet_scheduler.api.presentation import job_view
from tunefleet_scheduler.dashboard.report import write_report
from tunefleet_scheduler.kinds import kind_of

_WRITE_LIMIT_S = 600
_REPORT_FILE = "report.html"


def build_archive(context: Services, job_id: str) -> bytes:
    """Each library is the very binary that was verified and timed."""
    rechecks.await_for(context.database, job_id)
    files: dict[str, bytes] = {}
    records: dict[int, steps.Records] = {}
    kernels = []
    with context.database.read() as session:
        job = jobs.find(session, job_id)
        plugins = job_plugins.of_job(session, job.id)
        for link, ranked in standings.of_links(session, job.links).items():
            if not ranked or not (library := trials.library_of(session, ranked[0].trial)):
                continue
            files[f"{link.name}.so"] = library.content
            kernels.append(_describe_kernel(link, library))
            records[link.task_id] = steps.Records(
                link.task.workload.module_json,
                link.task.device_class.hardware.target,
                [(standing.trial.trace, standing.latency_s) for standing in ranked],
            )
        own = kind_of(job).exports(session)
        if not (files or own.files):
            remedy = "wait for its first results" if job.finished_at is None else "see its status"
            raise Conflict(f"job {job.id} is {job.state} and has no verified kernel; {remedy}")
        result = (view := job_view(session, job)).model_dump(mode="json")
        result |= {
            "tvm_version": job.carrier.task.workload.tvm_version,
            "plugins": [{"id": plugin.id, "name": plugin.name} for plugin in plugins],
            "kernels": kernels,
        }
        for name, facts in own.facts.items():
            result[name] |= facts
        plots = [insights.progress_of(session, link) for link in job.links]
        hardware = job.device_class.hardware
        summary = insights.summary_of(session, job)
    files[_REPORT_FILE] = write_report(view, result, hardware, summary, plots)
    with context.child(plugins) as child:
        try:
            files |= child.run(steps.WRITE_DATABASE, list(records.values()), _WRITE_LIMIT_S)
            own_files = own.files | own.write(child)
        except Fault as fault:
            raise TunefleetError(f"the records of job {job_id} were not written: {fault}") from None
    files |= own_files
    files["result.json"] = json.dumps(result, indent=2).encode() + b"\n"
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            # The report and a model's files hardly shrink, and trying takes many seconds.
            is_dense = name == _REPORT_FILE or name in own_files
            method = zipfile.ZIP_STORED if is_dense else None
            archive.writestr(name, content, method)
    return stream.getvalue()


def _describe_kernel(link: Link, library: Library) -> dict[str, object]:
    arguments = zip(link.argument_names, link.task.workload.signature.arguments, strict=True)
    return {
        "name": link.name,
        "file": f"{link.name}.so",
        "entry": "main",
        "arguments": [
            {"name": name, "shape": argument.shape, "dtype": argument.dtype, "role": argument.role}
            for name, argument in arguments
        ],
        "constants": [link.argument_names[position] for position in link.task.conditions.constants],
        "conditions": link.task.conditions.model_dump(mode="json", exclude_defaults=True),
        "packed": [{"shape": tensor.shape, "dtype": tensor.dtype} for tensor in library.packed],
    }
