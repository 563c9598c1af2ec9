"""Packs a job's results into files that stock TVM uses."""

import json
import tempfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

from tunefleet.core.conditions import Conditions
from tunefleet.core.libraries import Library
from tunefleet.core.limits import PIECE_BYTES
from tunefleet.core.signatures import Signature
from tunefleet.errors import Conflict, TunefleetError
from tunefleet.formats import zip_streams
from tunefleet.formats.zip_streams import Member
from tunefleet.protocol import steps
from tunefleet.protocol.children import Fault
from tunefleet_db.files import Files
from tunefleet_db.queries import job_models, job_plugins, jobs, standings, trials
from tunefleet_scheduler import rechecks
from tunefleet_scheduler.api import insights
from tunefleet_scheduler.api.context import Services
from tunefleet_scheduler.api.presentation import job_view
from tunefleet_scheduler.dashboard.report import write_report
from tunefleet_scheduler.kinds import kind_of

_WRITE_LIMIT_S = 600
_REPORT_FILE = "report.html"


def build_archive(
    context: Services, job_id: str, only: Collection[str], resources: ExitStack
) -> Iterator[bytes]:
    """A zip of all files, or of those in `only`. It can be read until `resources` are closed.

    Each library is the very binary that was verified and timed.
    """
    rechecks.await_for(context.database, job_id)
    files: dict[str, bytes] = {}
    records: dict[int, steps.Records] = {}
    kernels = []
    with context.database.read() as session:
        job = jobs.find(session, job_id)
        plugins = job_plugins.of_job(session, job.id)
        own, view = kind_of(job).exports(session), job_view(session, job)
        file_names = {task.name: task.file for task in view.tasks}
        for link, ranked in standings.of_links(session, job.links).items():
            if not ranked or not (library := trials.library_of(session, ranked[0].trial)):
                continue
            if link not in own.replaces:
                files[f"{link.name}.so"] = library.content
            if file := file_names[link.name]:
                task = link.task.workload.signature, link.task.conditions
                kernels.append(
                    describe_kernel(link.name, link.argument_names, *task, library, file)
                )
            records[link.task_id] = steps.Records(
                link.task.workload.module_json,
                link.task.device_class.hardware.target,
                [(standing.trial.trace, standing.latency_s) for standing in ranked],
            )
        if not (files or own.files or own.blobs):
            remedy = "wait for its first results" if job.finished_at is None else "see its status"
            raise Conflict(f"job {job.id} is {job.state} and has no verified kernel; {remedy}")
        result = view.model_dump(mode="json")
        result |= {
            "tvm_version": job.carrier.task.workload.tvm_version,
            "plugins": [{"id": plugin.id, "name": plugin.name} for plugin in plugins],
            "kernels": kernels,
        }
        for name, facts in own.facts.items():
            result[name] = result.get(name, {}) | facts
        plots = [insights.progress_of(session, link) for link in job.links]
        hardware = job.device_class.hardware
        summary = insights.summary_of(session, job)
        profile = job_models.profile_of(session, job.model)
    files["result.json"] = json.dumps(result, indent=2).encode() + b"\n"
    files |= own.files
    if not only or _REPORT_FILE in only:
        files[_REPORT_FILE] = write_report(view, result, hardware, summary, plots, profile)
    written: dict[str, Path] = {}

    def lacks_any() -> bool:
        return not only or bool(set(only) - files.keys() - own.blobs.keys())

    if lacks_any():
        with context.child(plugins) as child:
            folder = Path(resources.enter_context(tempfile.TemporaryDirectory(prefix="export-")))
            try:
                files |= child.run(steps.WRITE_DATABASE, list(records.values()), _WRITE_LIMIT_S)
                written = own.write(child, folder) if lacks_any() else {}
            except Fault as fault:
                raise TunefleetError(
                    f"the records of job {job_id} were not written: {fault}"
                ) from None
    members = [
        # The report and a model's files hardly shrink, and trying takes many seconds.
        *(Member(n, len(c), [c], deflate=n != _REPORT_FILE) for n, c in files.items()),
        *(Member(name, path.stat().st_size, _chunks_of(path)) for name, path in written.items()),
        *(_stored(context, name, key) for name, key in own.blobs.items()),
    ]
    return zip_streams.write(member for member in members if not only or member.name in only)


def _stored(context: Services, name: str, key: str) -> Member:
    files = Files(context.database)
    # While an outage can still be answered with its cause.
    files.require_readable(key)
    return Member(name, files.size(key), files.chunks(key))


def _chunks_of(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from iter(lambda: file.read(PIECE_BYTES), b"")


def describe_kernel(
    name: str,
    argument_names: Sequence[str],
    signature: Signature,
    conditions: Conditions,
    library: Library,
    file: str,
) -> dict[str, object]:
    return {
        "name": name,
        "file": file,
        "entry": "main",
        "arguments": [
            {"name": own, "shape": argument.shape, "dtype": argument.dtype, "role": argument.role}
            for own, argument in zip(argument_names, signature.arguments, strict=True)
        ],
        "constants": [argument_names[position] for position in conditions.constants],
        "conditions": conditions.model_dump(mode="json", exclude_defaults=True),
        "packed": [{"shape": tensor.shape, "dtype": tensor.dtype} for tensor in library.packed],
    }
