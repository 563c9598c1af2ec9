"""Commands that write one file, for a host that cannot reach the cluster."""

import os
import re
import subprocess
from pathlib import Path
from typing import Annotated

import typer

from tunefleet.cli.options import JobId, Replace, Server, client_settings, require_writable
from tunefleet.cli.own_cluster import take_signals_as_ctrl_c
from tunefleet.cli.service_commands import become, service_settings
from tunefleet.client.servers import require_server
from tunefleet.errors import BadInput
from tunefleet.host import processes
from tunefleet.protocol.spec import DEFAULT_TRIALS_PER_TASK
from tunefleet.service.launch import Launch, PackOrder, Service

_MOST_CANDIDATES = 2000

PackFile = Annotated[Path, typer.Argument(help="The pack to write.")]

commands = typer.Typer()


@commands.command()
def pack(
    context: typer.Context,
    job: JobId,
    file: PackFile,
    arch: Annotated[
        str | None,
        typer.Option(metavar="sm_90", help="Build for this GPU. Default: for the job's class."),
    ] = None,
    candidates: Annotated[
        int, typer.Option(min=1, max=_MOST_CANDIDATES, help="For all of its tasks together.")
    ] = DEFAULT_TRIALS_PER_TASK,
    overwrite: Replace = False,
    server: Server = None,
) -> None:
    """Pack a job's next candidates into under 64 MiB, for a host with no network.

    There, `sh FILE --out RESULTS` verifies and times them. `tunefleet import RESULTS` stores that.
    """
    own, settings = service_settings(None, None), client_settings(context, server)
    require_writable(file, overwrite)
    capability = None if arch is None else _capability(arch.strip().lower())
    take_signals_as_ctrl_c()
    with require_server(settings) as connection:
        described = connection.round(job, capability)
    launch = Launch(pack=PackOrder(path=file, candidates=candidates), supervisor_pid=os.getpid())
    command = processes.python_module(*launch.arguments(Service.PACK))
    raise typer.Exit(subprocess.run(command, input=described, env=own.as_environment()).returncode)


@commands.command()
def pack_check(
    file: PackFile,
    operators: Annotated[
        list[str] | None, typer.Argument(metavar="[OPERATOR...]", help="More to verify and time.")
    ] = None,
    arch: Annotated[
        str, typer.Option(help="The GPUs to build for, or `none`. The CPU is always included.")
    ] = "sm_75,sm_80,sm_86,sm_89,sm_90,sm_100,sm_120",
    candidates: Annotated[int, typer.Option(min=1, help="For each operator.")] = 2,
    overwrite: Replace = False,
) -> None:
    """Pack a self-check of under 64 MiB, for a GPU host with nothing but its driver.

    There, `sh FILE` prints PASS or FAIL for each behaviour.
    """
    settings = service_settings(None, None)
    require_writable(file, overwrite)
    names = [name for name in arch.lower().replace(" ", "").split(",") if name not in ("", "none")]
    order = PackOrder(
        path=file,
        capabilities=list(map(_capability, names)),
        operators=operators or [],
        candidates=candidates,
    )
    become(Service.PACK_CHECK, Launch(pack=order), settings)


def _capability(name: str) -> int:
    if found := re.fullmatch(r"(?:sm_?)?([0-9]{1,2})\.?([0-9])a?", name):
        return int(found[1] + found[2])
    raise BadInput(f"--arch '{name}' cannot be read; write sm_90 for compute capability 9.0")
