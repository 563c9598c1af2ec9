"""`tunefleet compare`: races two jobs or exports on this host."""

import math
import os
import subprocess
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from tunefleet.cli.options import AsJson, Plugins, Server, client_settings, names_a_folder
from tunefleet.cli.own_cluster import take_signals_as_ctrl_c
from tunefleet.cli.saving import able_to_export, save
from tunefleet.cli.service_commands import service_settings
from tunefleet.cli.streams import say
from tunefleet.client import display
from tunefleet.errors import BadInput, TunefleetError
from tunefleet.host import processes
from tunefleet.protocol.comparisons import CompareOrder, Comparison, Raced, Side
from tunefleet.service.launch import Launch, Service
from tunefleet.service.settings import Settings

_Source = Annotated[str, typer.Argument(metavar="JOB|DIR", help="A job's id, or its export.")]
_HEADERS = ("name", "first", "second", "change", "spread", "results differ by", "")


def compare(
    context: typer.Context,
    first: _Source,
    second: _Source,
    fail_slower: Annotated[
        str | None,
        typer.Option(metavar="5%", help="Exit with 1 if the second takes so much longer."),
    ] = None,
    inputs: Annotated[
        Path | None, typer.Option(metavar="FILE.npz", help="What to run them on, by name.")
    ] = None,
    plugin: Plugins = None,
    as_json: AsJson = False,
    server: Server = None,
) -> None:
    """Race the kernels or the models of two jobs or exports, side by side, on this machine."""
    limit = None if fail_slower is None else _share(fail_slower)
    own, settings = service_settings(None, None), client_settings(context, server)
    take_signals_as_ctrl_c()
    with tempfile.TemporaryDirectory(prefix="tunefleet-compare-") as scratch:
        order = CompareOrder(
            first=_side(settings, first, Path(scratch, "first")),
            second=_side(settings, second, Path(scratch, "second")),
            fail_slower=limit,
            inputs=inputs,
            plugins=plugin or [],
        )
        launch = Launch(compare=order, supervisor_pid=os.getpid())
        command = processes.python_module(*launch.arguments(Service.COMPARE))
        done = subprocess.run(command, env=own.as_environment(), stdout=subprocess.PIPE)
    if done.returncode:
        raise typer.Exit(done.returncode)
    _report(Comparison.model_validate_json(done.stdout), as_json)


def _share(text: str) -> float:
    """A bare 5 or 0.05 could mean either, and a gate must not guess."""
    number, sign, rest = text.strip().partition("%")
    try:
        percent = float(number.replace(",", "."))
    except ValueError:
        percent = math.nan
    if not sign or rest or not 0 <= percent < math.inf:
        raise BadInput(f"--fail-slower '{text}' cannot be read; write a percentage, as in 5%")
    return percent / 100


def _side(settings: Settings, source: str, scratch: Path) -> Side:
    if names_a_folder(source):
        return Side(label=source, folder=Path(source).absolute())
    with able_to_export(settings, source) as (connection, job_id):
        save(connection, settings, job_id, scratch)
    return Side(label=f"job {job_id}", folder=scratch)


def _report(found: Comparison, as_json: bool) -> None:
    if as_json:
        display.print_json(found)
    else:
        print(f"The first is {found.first}, and the second {found.second}.")
        display.console().print(display.table(_HEADERS, map(_row, found.results)))
    for warning in found.warnings:
        say(f"warning: {warning}")
    if slower := [each.name for each in found.results if each.too_slow]:
        raise TunefleetError(
            f"the second is over {100 * (found.fail_slower or 0):g}% slower in {', '.join(slower)}"
        )


def _row(raced: Raced) -> tuple[str, ...]:
    return (
        raced.name,
        display.duration(raced.first_s),
        display.duration(raced.second_s),
        f"{raced.ratio - 1:+.1%}",
        f"{raced.spread:.1%}",
        "too much" if raced.difference is None else f"{raced.difference:.1g}",
        "too slow" * raced.too_slow,
    )
