"""The commands that start jobs, or follow them."""

import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from tunefleet.cli.options import (
    AsJson,
    JobId,
    Out,
    Overwrite,
    Plugins,
    Server,
    client_settings,
    complete_workload,
)
from tunefleet.client import display
from tunefleet.client.connection import Connection
from tunefleet.client.following import follow
from tunefleet.client.servers import find_server, own_cpu_class, require_server
from tunefleet.errors import Conflict, TunefleetError
from tunefleet.formats import exports, job_files
from tunefleet.formats.job_files import Submission
from tunefleet.host.gpus import HostGpu
from tunefleet.local import devices
from tunefleet.local.cluster import LocalCluster
from tunefleet.local.home import ClusterBusy
from tunefleet.protocol.spec import ImportSpec, JobSpec
from tunefleet.protocol.views import JobView
from tunefleet.service.settings import Settings

commands = typer.Typer()


def _tune_or_submit(
    context: typer.Context,
    workloads: Annotated[
        list[str],
        typer.Argument(
            metavar="WORKLOAD...",
            help="An operator (matmul:m=512,n=512,k=512), an ONNX model, a TVMScript file, "
            "IR JSON or a job file.",
            autocompletion=complete_workload,
        ),
    ],
    device: Annotated[str | None, typer.Option(help="cpu, cuda or a device class's name.")] = None,
    trials: Annotated[
        int | None, typer.Option(help="At most this many trials. Default: 256 a task.")
    ] = None,
    seconds: Annotated[float | None, typer.Option(help="Search for at most this long.")] = None,
    seed: Annotated[int | None, typer.Option(help="Seeds the search.")] = None,
    no_reuse: Annotated[
        bool, typer.Option("--no-reuse", help="Spend the budget even if an earlier job has.")
    ] = False,
    name: Annotated[str | None, typer.Option(help="The job's name.")] = None,
    priority: Annotated[int | None, typer.Option(help="Higher goes first.")] = None,
    shape: Annotated[
        list[str] | None,
        typer.Option(metavar="INPUT=1x128", help="The shape of a model's input."),
    ] = None,
    dim: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=1,128", help="Bind a symbolic dimension: one task a value."),
    ] = None,
    inputs: Annotated[
        Path | None, typer.Option(metavar="FILE.npz", help="Sample inputs, by parameter name.")
    ] = None,
    plugin: Plugins = None,
    out: Out = None,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
    server: Server = None,
) -> None:
    fields = {"device": device, "trials": trials, "seconds": seconds, "seed": seed, "name": name}
    fields |= {"priority": priority, "reuse": False if no_reuse else None}
    submission = job_files.assemble(workloads, fields, dim or (), inputs, shape or (), plugin or ())
    settings = client_settings(context, server)
    if context.info_name == "tune":
        exports.check_folder(out or exports.default_folder("next"), overwrite)
        _run(settings, submission, partial(_report, out=out, as_json=as_json))
        return
    with require_server(settings) as connection:
        job = connection.send(submission)
    if as_json:
        display.print_json(job)
    else:
        print(job.id)
    if job.error is not None:
        _say(f"The job has already failed: {job.error.message}")
    if out is not None:
        _say(f"`submit` writes no files; fetch them with `tunefleet export {job.id} --out {out}`.")


commands.command("tune", help="Tune workloads, show progress, and write the results.")(
    _tune_or_submit
)
commands.command("submit", help="Send a job to the cluster, print its id, and return.")(
    _tune_or_submit
)


@commands.command()
def watch(
    context: typer.Context, job: JobId, as_json: AsJson = False, server: Server = None
) -> None:
    """Show a job's progress until it ends. Ctrl-C leaves it running."""
    with require_server(client_settings(context, server)) as connection:
        found = connection.job(job)
        try:
            with display.Progress() as progress:
                if not found.finished:
                    progress.show(found)
                found = follow(connection, found, progress.show)
        except KeyboardInterrupt:
            _say_it_goes_on(found)
            raise
    display.show(found, as_json)
    if not as_json and any(task.file for task in found.tasks):
        print(f"`tunefleet export {found.id}` writes its files.")
    _exit_as(found)


@commands.command("import")
def import_database(
    context: typer.Context,
    folder: Annotated[
        Path, typer.Argument(metavar="DIR", help="An export, or a stock run's work_dir.")
    ],
    device: Annotated[
        str | None, typer.Option(help="A device class. Default: the kind that its records are for.")
    ] = None,
    best: Annotated[
        int | None, typer.Option(min=1, help="Only each workload's fastest. Default: all.")
    ] = None,
    inputs: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE.npz", help="The sample inputs that the export's job had."),
    ] = None,
    plugin: Plugins = None,
    as_json: AsJson = False,
    server: Server = None,
) -> None:
    """Verify and time the traces of an export or a stock JSONDatabase, to serve and reuse them."""
    plugins = [job_files.read_plugin(path) for path in plugin or ()]
    fields = {"device": device, "best": best}
    submission = job_files.assemble_import(folder, fields, plugins, inputs or ())
    _run(client_settings(context, server), submission, lambda _, job: display.show(job, as_json))


def _run(
    settings: Settings,
    submission: Submission[JobSpec] | Submission[ImportSpec],
    report: Callable[[Connection, JobView], None],
) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    device = submission.spec.device or "cpu"
    with _server_or_own_cluster(settings, device) as (connection, cluster):
        if cluster is not None and isinstance(gpu := cluster.devices[0], HostGpu):
            submission.spec.device = gpu.hardware.class_name
        elif cluster is not None and device.lower() in ("cpu", "llvm"):
            submission.spec.device = own_cpu_class(connection, settings)
        job, interrupted = connection.send(submission), False
        try:
            with display.Progress() as progress:
                job = follow(
                    connection, job, progress.show, cluster.check if cluster else lambda: None
                )
        except KeyboardInterrupt:
            if cluster is None:
                _say_it_goes_on(job)
                raise
            _say("\nInterrupted. What was measured is kept, and the next run builds on it.")
            job, interrupted = connection.cancel(job.id), True
        report(connection, job)
        if interrupted:
            raise KeyboardInterrupt
    _exit_as(job)


def _say_it_goes_on(job: JobView) -> None:
    _say(
        f"\nJob {job.id} goes on. Attach again with `tunefleet watch {job.id}`, "
        f"or stop it with `tunefleet cancel {job.id}`."
    )


def _exit_as(job: JobView) -> None:
    if job.error is not None:
        raise TunefleetError(job.error.message)
    if job.state != "succeeded":
        raise typer.Exit(1)


@contextmanager
def _server_or_own_cluster(
    settings: Settings, device: str
) -> Iterator[tuple[Connection, LocalCluster | None]]:
    own = settings.model_copy(update={"host": "127.0.0.1", "port": 0})
    while True:
        with find_server(settings) as connection:
            if connection is not None:
                yield connection, None
                return
        # Elsewhere, the cluster itself says what to do.
        measured = devices.for_job(settings, device) if sys.platform == "linux" else []
        if not any(isinstance(each, HostGpu) for each in measured):
            # Trying a compiler would hold up the start.
            own.cuda_compiler = "none"
        with ExitStack() as stack:
            try:
                cluster = stack.enter_context(LocalCluster(own, measured, temporary=True))
            except ClusterBusy:
                continue
            running = cluster.running
            connection = stack.enter_context(Connection(running.url, running.token, False))
            cluster.wait_until_ready()
            try:
                yield connection, cluster
            except TunefleetError:
                _stay_for_visitors(cluster)
                raise
            _stay_for_visitors(cluster)
            return


def _stay_for_visitors(cluster: LocalCluster) -> None:
    notices = ["Another command is using this cluster; it stops when that one is done."]

    def meanwhile() -> None:
        if notices:
            _say(notices.pop())
        cluster.check()

    cluster.home.wait_for_visitors(meanwhile)


def _report(connection: Connection, job: JobView, out: Path | None, as_json: bool) -> None:
    folder = out or exports.default_folder(job.id)
    display.show(job, as_json)
    if job.state == "failed":
        return
    if job.model is not None and job.model.latency_s is None:
        _say("There is no model.so yet. Tune again with --seconds 1 to build it from these trials.")
    with suppress(Conflict):
        names = exports.write_export(connection.export(job.id), folder)
        if job.model is not None:
            kernels = {task.file for task in job.tasks} & set(names)
            names = [
                *sorted(set(names) - kernels),
                f"and the kernels' own libraries ({len(kernels)})",
            ]
        print(f"Files in {folder}: {', '.join(names)}", file=sys.stderr if as_json else sys.stdout)


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
