"""The commands that start jobs, or follow them."""

import sys
from collections.abc import Callable
from contextlib import suppress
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
    command_line,
    complete_workload,
)
from tunefleet.cli.own_cluster import own_class, own_cluster, take_signals_as_ctrl_c
from tunefleet.cli.saving import save
from tunefleet.cli.streams import say
from tunefleet.client import display
from tunefleet.client.attachment import Attachment
from tunefleet.client.connection import Connection
from tunefleet.client.following import follow
from tunefleet.client.servers import require_server
from tunefleet.core import isas
from tunefleet.core.limits import MAX_RESULTS_BYTES
from tunefleet.errors import BadInput, Conflict, TooLarge, TunefleetError
from tunefleet.formats import exports, job_files
from tunefleet.formats.job_files import Submission
from tunefleet.formats.uploads import read_whole
from tunefleet.protocol.spec import ImportSpec, JobSpec, ResumeSpec
from tunefleet.protocol.validation import parse
from tunefleet.protocol.views import JobView
from tunefleet.service.settings import Settings

_TELLING_BYTES = 100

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
    isa: Annotated[
        str | None,
        typer.Option(metavar="x86-64-v3", help="Tune for older CPUs: use no newer instruction."),
    ] = None,
    trials: Annotated[
        int | None, typer.Option(help="At most this many new trials. Default: 256 a task.")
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
        typer.Option(
            metavar="NAME=1,128",
            help="Bind a symbolic dimension: one task a value, or one result for a range, 1..512.",
        ),
    ] = None,
    inputs: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE.npz", help="Sample inputs, by name. A model may have several."),
    ] = None,
    precision: Annotated[
        str | None,
        typer.Option(
            metavar="model|bf16|int8|auto",
            help="What matmuls and convolutions multiply in. int8 and auto need --inputs.",
        ),
    ] = None,
    max_error: Annotated[
        float | None,
        typer.Option(metavar="0.01", help="For auto: how far each output may be from float32's."),
    ] = None,
    plugin: Plugins = None,
    out: Out = None,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
    server: Server = None,
) -> None:
    fields = {"device": device, "trials": trials, "seconds": seconds, "seed": seed, "name": name}
    fields |= {"isa": isa, "priority": priority, "reuse": False if no_reuse else None}
    fields |= {"precision": precision, "max_error": max_error}
    submission = job_files.assemble(
        workloads, fields, dim or (), inputs or (), shape or (), plugin or ()
    )
    settings = client_settings(context, server)
    if context.info_name == "tune":
        exports.check_folder(out or exports.default_folder("next"), overwrite)
        _run(settings, submission, partial(_report, out=out, as_json=as_json))
        return
    with Attachment(settings) as cluster:
        job = cluster.connection.send(submission)
        if cluster.is_temporary and not job.finished:
            say(
                "This cluster stops with the command that started it. If the job has not ended by "
                "then, it carries on at the next `tunefleet up`."
            )
    if as_json:
        display.print_json(job)
    else:
        print(job.id)
    if job.error is not None:
        say(f"The job has already failed: {job.error.message}")
    if out is not None:
        fetch = command_line(settings, "export", job.id, "--out", str(out))
        say(f"`submit` writes no files; fetch them with {fetch}.")


commands.command("tune", help="Tune workloads, show progress, and write the results.")(
    _tune_or_submit
)
commands.command("submit", help="Send a job to the cluster, print its id, and return.")(
    _tune_or_submit
)


@commands.command()
def resume(
    context: typer.Context,
    job: JobId,
    trials: Annotated[int | None, typer.Option(help="At most this many more trials.")] = None,
    seconds: Annotated[
        float | None, typer.Option(help="Search for at most this much longer.")
    ] = None,
    out: Out = None,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
    server: Server = None,
) -> None:
    """Go on with a job that has ended, as a new job that spends the given budget on top."""
    if trials is None and seconds is None:
        raise BadInput("say how much more to spend, as in --trials 64 or --seconds 30")
    more, settings = (
        parse(ResumeSpec, {"trials": trials, "seconds": seconds}),
        client_settings(context, server),
    )
    exports.check_folder(out or exports.default_folder("next"), overwrite)
    with require_server(settings) as connection:
        earlier = connection.job(job)
    device = isas.offered_class(earlier.tasks[0].device_class) if earlier.tasks else "cpu"

    def start(cluster: Attachment, connection: Connection) -> JobView:
        if device.startswith("cpu-") and (own := own_class(cluster, "cpu")) not in (None, device):
            raise Conflict(
                f"job {earlier.id} is for {device}, and the cores here make {own}; "
                "set TUNEFLEET_CORES as it was then, or start a cluster that has such a device"
            )
        return connection.resume(earlier.id, more)

    _start_and_follow(settings, device, start, partial(_report, out=out, as_json=as_json))


@commands.command()
def watch(
    context: typer.Context, job: JobId, as_json: AsJson = False, server: Server = None
) -> None:
    """Show a job's progress until it ends. Ctrl-C leaves it running."""
    settings = client_settings(context, server)
    with Attachment(settings, say=say) as cluster:
        found = cluster.connection.job(job)
        try:
            with display.Progress() as progress:
                if not found.finished:
                    progress.show(found)
                found = follow(cluster, found, progress.show)
        except KeyboardInterrupt:
            _say_it_goes_on(settings, found)
            raise
    display.show(found, as_json)
    if not as_json and any(task.file for task in found.tasks):
        print(f"{command_line(settings, 'export', found.id)} writes its files.")
    _exit_as(found)


@commands.command("import")
def import_database(
    context: typer.Context,
    folder: Annotated[
        Path,
        typer.Argument(
            metavar="DIR|RESULTS", help="An export, a stock run's work_dir, or a pack's results."
        ),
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
    """Verify and time the traces of an export or a stock JSONDatabase, to serve and reuse them.

    A pack's results were verified and timed on their own host, and are stored as they are.
    """
    if _is_of_a_round(folder):
        if device or best or inputs or plugin:
            raise BadInput("a pack's results take no --device, --best, --inputs or --plugin")
        _import_round(client_settings(context, server), folder, as_json)
        return
    plugins = [job_files.read_plugin(path) for path in plugin or ()]
    fields = {"device": device, "best": best}
    submission = job_files.assemble_import(folder, fields, plugins, inputs or ())
    _run(client_settings(context, server), submission, lambda _, job: display.show(job, as_json))


def _is_of_a_round(path: Path) -> bool:
    """By its first field, so that one that is cut short is still recognised."""
    with suppress(OSError), path.open("rb") as file:
        return b'"tunefleet round ' in file.read(_TELLING_BYTES)
    return False


def _import_round(settings: Settings, path: Path, as_json: bool) -> None:
    if path.stat().st_size > MAX_RESULTS_BYTES:
        raise TooLarge(f"{path} is over the limit of {MAX_RESULTS_BYTES >> 20} MiB")
    content = read_whole(path)
    with require_server(settings) as connection:
        job = connection.import_round(content)
    display.show(job, as_json)
    if not as_json and job.state == "succeeded":
        export, pack = (
            command_line(settings, *x) for x in (["export", job.id], ["pack", job.id, "FILE"])
        )
        print(f"{export} writes its files, and {pack} packs the next round.")
    _exit_as(job)


def _run(
    settings: Settings,
    submission: Submission[JobSpec] | Submission[ImportSpec],
    report: Callable[[Attachment, JobView], None],
) -> None:
    device = submission.spec.device or "cpu"

    def send(cluster: Attachment, connection: Connection) -> JobView:
        submission.spec.device = own_class(cluster, device) or submission.spec.device
        return connection.send(submission)

    _start_and_follow(settings, device, send, report)


def _start_and_follow(
    settings: Settings,
    device: str,
    start: Callable[[Attachment, Connection], JobView],
    report: Callable[[Attachment, JobView], None],
) -> None:
    take_signals_as_ctrl_c()
    with Attachment(settings, partial(own_cluster, device=device), say) as cluster:
        job, interrupted = cluster.call(partial(start, cluster)), False
        try:
            with display.Progress() as progress:
                job = follow(cluster, job, progress.show)
        except KeyboardInterrupt:
            if not cluster.is_temporary:
                _say_it_goes_on(settings, job)
                raise
            say("\nInterrupted. What was measured is kept, and the next run builds on it.")
            job, interrupted = cluster.call(lambda connection: connection.cancel(job.id)), True
        report(cluster, job)
        if interrupted:
            raise KeyboardInterrupt
    _exit_as(job)


def _say_it_goes_on(settings: Settings, job: JobView) -> None:
    attach, stop = (command_line(settings, verb, job.id) for verb in ("watch", "cancel"))
    say(f"\nJob {job.id} goes on. Attach again with {attach}, or stop it with {stop}.")


def _exit_as(job: JobView) -> None:
    if job.error is not None:
        raise TunefleetError(job.error.message)
    if job.state != "succeeded":
        raise typer.Exit(1)


def _report(cluster: Attachment, job: JobView, out: Path | None, as_json: bool) -> None:
    folder, names = out or exports.default_folder(job.id), []
    try:
        # First, since whoever reads the output may be slow to.
        with suppress(Conflict):
            names = (
                []
                if job.state == "failed"
                else cluster.call(lambda to: save(to, cluster.settings, job.id, folder))
            )
    finally:
        display.show(job, as_json)
    if job.state != "failed" and job.model is not None and job.model.latency_s is None:
        say("The model has not been built yet. Tune again with --seconds 1 to build and check it.")
    elif job.state == "cancelled" and job.model is not None and job.trials:
        say("The model is as it was first built. Tune again with --seconds 1 to use these trials.")
    if not names:
        return
    if job.model is not None:
        kernels = {task.file for task in job.tasks} & set(names)
        names = [*sorted(set(names) - kernels), f"and the kernels' own libraries ({len(kernels)})"]
    print(f"Files in {folder}: {', '.join(names)}", file=sys.stderr if as_json else sys.stdout)
