"""`tune` and `submit`."""

import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Annotated

import typer

from tunefleet import host, job_files, output
from tunefleet.cli import display
from tunefleet.cli.options import (
    AsJson,
    Out,
    Overwrite,
    Server,
    client_settings,
    find_server,
    require_server,
)
from tunefleet.connection import Connection
from tunefleet.errors import Conflict, TunefleetError, Unreachable
from tunefleet.gpus import HostGpu
from tunefleet.local import devices
from tunefleet.local.cluster import LocalCluster
from tunefleet.local.home import ClusterBusy
from tunefleet.settings import Settings
from tunefleet.views import JobView

_POLL_S, _POLL_S_PER_TASK, _LONGEST_POLL_S = 0.25, 0.06, 5.0
_PATIENCE_S = 60.0
"""How long a server may be away, as for a restart, before `tune` gives up following its job."""

commands = typer.Typer()


def _tune_or_submit(
    context: typer.Context,
    workloads: Annotated[
        list[str],
        typer.Argument(
            metavar="WORKLOAD...",
            help="An operator (matmul:m=512,n=512,k=512), an ONNX model, a TVMScript file, "
            "IR JSON or a job file.",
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
    out: Out = None,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
    server: Server = None,
) -> None:
    fields = {"device": device, "trials": trials, "seconds": seconds, "seed": seed, "name": name}
    fields |= {"priority": priority, "reuse": False if no_reuse else None}
    submission = job_files.assemble(workloads, fields, dim or (), inputs, shape or ())
    settings = client_settings(context, server)
    if context.info_name == "tune":
        output.check_folder(out or output.default_folder("next"), overwrite)
        _tune(settings, submission, out, as_json)
        return
    with require_server(settings) as connection:
        job = _send(connection, submission)
    if as_json:
        display.print_json(job)
    else:
        print(job.id)
    if out is not None:
        _say(f"`submit` writes no files; fetch them with `tunefleet export {job.id} --out {out}`.")


commands.command("tune", help="Tune workloads, show progress, and write the results.")(
    _tune_or_submit
)
commands.command("submit", help="Send a job to the cluster, print its id, and return.")(
    _tune_or_submit
)


def _tune(
    settings: Settings, submission: job_files.Submission, out: Path | None, as_json: bool
) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with _server_or_own_cluster(settings, submission.spec.device) as (connection, cluster):
        if cluster is not None and isinstance(gpu := cluster.devices[0], HostGpu):
            submission.spec.device = gpu.hardware.class_name
        elif cluster is not None and submission.spec.device.lower() in ("cpu", "llvm"):
            submission.spec.device = _own_device_class(connection, settings)
        job, interrupted = _send(connection, submission), False
        try:
            job = _follow(connection, job, cluster.check if cluster else lambda: None)
        except KeyboardInterrupt:
            if cluster is None:
                _say(
                    f"\nJob {job.id} goes on. See it with `tunefleet status {job.id}`, "
                    f"or stop it with `tunefleet cancel {job.id}`."
                )
                raise
            _say("\nInterrupted. What was measured is kept, and the next run builds on it.")
            job, interrupted = connection.cancel(job.id), True
        _report(connection, job, out or output.default_folder(job.id), as_json)
        if interrupted:
            raise KeyboardInterrupt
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
            cluster.wait_until_ready(connection)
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


def _own_device_class(connection: Connection, settings: Settings) -> str:
    """The home may know other classes, from runs on other cores or machines."""
    identity = settings.machine, list(host.device_cores(settings.cores))
    ours = [device for device in connection.devices() if (device.host, device.cores) == identity]
    return max(ours, key=lambda device: device.last_seen_at).device_class


def _send(connection: Connection, submission: job_files.Submission) -> JobView:
    for content in submission.uploads:
        connection.upload(content)
    return connection.submit(submission.spec)


def _follow(connection: Connection, job: JobView, meanwhile: Callable[[], None]) -> JobView:
    answered, pause_s = time.monotonic(), _POLL_S
    with display.Progress() as progress:
        while not job.finished:
            time.sleep(pause_s)
            meanwhile()
            try:
                job, answered = connection.job(job.id), time.monotonic()
                # Describing many tasks takes the server a while, perhaps on the device's cores.
                pause_s = min(max(_POLL_S, _POLL_S_PER_TASK * len(job.tasks)), _LONGEST_POLL_S)
            except Unreachable as error:
                if time.monotonic() - answered > _PATIENCE_S:
                    raise Unreachable(f"{error}; job {job.id} is kept there") from None
            if not job.finished:
                progress.show(job)
    return job


def _report(connection: Connection, job: JobView, folder: Path, as_json: bool) -> None:
    if as_json:
        display.print_json(job)
    else:
        display.console().print(display.describe_job(job))
    if job.state == "failed":
        return
    if job.model is not None and job.model.latency_s is None:
        _say("There is no model.so yet. Tune again with --seconds 1 to build it from these trials.")
    with suppress(Conflict):
        names = output.write_export(connection.export(job.id), folder)
        if job.model is not None:
            kernels = {task.file for task in job.tasks} & set(names)
            names = [
                *sorted(set(names) - kernels),
                f"and the kernels' own libraries ({len(kernels)})",
            ]
        print(f"Files in {folder}: {', '.join(names)}", file=sys.stderr if as_json else sys.stdout)


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
