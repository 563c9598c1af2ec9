"""Commands that ask a server about its jobs, devices and operators."""

import itertools
import json
from typing import Annotated, get_args

import typer

from tunefleet.cli.options import AsJson, JobId, Out, Overwrite, Server, client_settings
from tunefleet.cli.own_cluster import take_signals_as_ctrl_c
from tunefleet.cli.saving import able_to_export, save
from tunefleet.client import display
from tunefleet.client.servers import find_server, require_server
from tunefleet.core import catalog
from tunefleet.errors import BadInput, suggest
from tunefleet.formats import exports
from tunefleet.protocol.views import JobState, JobView

_STATES = get_args(JobState)

commands = typer.Typer()


@commands.command()
def jobs(
    context: typer.Context,
    limit: Annotated[int, typer.Option(min=1, help="How many to list.")] = 100,
    name: Annotated[str | None, typer.Option(metavar="TEXT", help="A part of their names.")] = None,
    state: Annotated[
        str | None, typer.Option(metavar="|".join(_STATES), help="Only these.")
    ] = None,
    token: Annotated[str | None, typer.Option(metavar="NAME", help="That of their sender.")] = None,
    as_json: AsJson = False,
    server: Server = None,
) -> None:
    """List jobs, newest first."""
    if state is not None and (state := state.strip().lower()) not in _STATES:
        raise BadInput(f"--state: there is no state '{state}' ({suggest(state, _STATES)})")
    with require_server(client_settings(context, server)) as connection:
        found = list(itertools.islice(connection.jobs(name=name, state=state, token=token), limit))
    if as_json:
        display.print_json(found)
    elif not found and (name or state or token):
        print("No job matches.")
    elif not found:
        print("No jobs yet. Try: tunefleet submit matmul:m=512,n=512,k=512")
    else:
        rows = (
            (
                j.id,
                j.name,
                j.state,
                len(j.tasks),
                j.trials,
                display.speed_up_of(j),
                display.moment(j.created_at),
                j.token_name,
            )
            for j in found
        )
        headers = ("job", "name", "state", "tasks", "trials", "speed-up", "created", "token")
        display.console().print(display.table(headers, rows))


@commands.command()
def status(
    context: typer.Context, job: JobId, as_json: AsJson = False, server: Server = None
) -> None:
    """Show a job and its best times so far."""
    with require_server(client_settings(context, server)) as connection:
        _show(connection.job(job), as_json)


@commands.command()
def cancel(
    context: typer.Context, job: JobId, as_json: AsJson = False, server: Server = None
) -> None:
    """Stop a job. What it has measured is kept, and can be exported."""
    with require_server(client_settings(context, server)) as connection:
        _show(connection.cancel(job), as_json)


@commands.command()
def export(
    context: typer.Context,
    job: JobId,
    out: Out = None,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
    server: Server = None,
) -> None:
    """Write a job's kernels and records: the best so far, if it is still running."""
    settings = client_settings(context, server)
    take_signals_as_ctrl_c()
    with able_to_export(settings, job) as (connection, job_id):
        folder = out or exports.default_folder(job_id)
        exports.check_folder(folder, overwrite)
        names = save(connection, settings, job_id, folder)
    if as_json:
        print(json.dumps({"job": job_id, "folder": str(folder), "files": names}, indent=2))
    else:
        print(f"Files in {folder}: {', '.join(names)}")


@commands.command()
def operators(context: typer.Context, as_json: AsJson = False, server: Server = None) -> None:
    """List the catalog's operators and their parameters."""
    with find_server(client_settings(context, server)) as server_found:
        found = list(server_found[0].operators() if server_found else catalog.OPERATORS.values())
    if as_json:
        display.print_json(found)
        return
    for operator in found:
        print(f"{operator.name}: {operator.description}")
        for parameter in operator.parameters:
            default = "" if parameter.required else f" (default: {json.dumps(parameter.default)})"
            print(f"  {parameter.name:<12}{parameter.description}{default}")
        print(f"  {'dtype':<12}{', '.join(operator.dtypes)}")
        print(f"  {'example':<12}{operator.example}\n")


@commands.command()
def devices(context: typer.Context, as_json: AsJson = False, server: Server = None) -> None:
    """List the devices that measure workers have offered."""
    with require_server(client_settings(context, server)) as connection:
        found = list(connection.devices())
    if as_json:
        display.print_json(found)
    elif not found:
        print("No devices yet. Offer one with: tunefleet worker measure --device cpu")
    else:
        rows = (
            (d.id, d.device_class, d.host, d.name, d.state, f"{d.utilisation:.0%}", d.backlog)
            for d in found
        )
        headers = ("id", "class", "host", "device", "state", "busy", "backlog")
        display.console().print(display.table(headers, rows))
        for device in found:
            if device.fault is not None:
                print(f"Device {device.id} takes no work: {device.fault}")


@commands.command()
def records(
    context: typer.Context,
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[WORD...]", help="Of a name, job, model, class or type; a shape; or m=128."
        ),
    ] = None,
    limit: Annotated[int, typer.Option(min=1, help="How many to list.")] = 100,
    as_json: AsJson = False,
    server: Server = None,
) -> None:
    """List what has been tuned, newest first."""
    with require_server(client_settings(context, server)) as connection:
        found = list(itertools.islice(connection.records(search=" ".join(words or ())), limit))
    if as_json:
        display.print_json(found)
    elif not found:
        print("Nothing matches. Tune something: tunefleet tune matmul:m=512,n=512,k=512")
    else:
        rows = (
            (
                r.name,
                " ".join(map(display.tensor, r.arguments)),
                r.device_class,
                display.duration(r.latency_s),
            )
            for r in found
        )
        display.console().print(display.table(("kernel", "arguments", "class", "best"), rows))


def _show(job: JobView, as_json: bool) -> None:
    display.show(job, as_json)
    if job.error is not None and not as_json:
        print(f"error: {job.error.message}")
