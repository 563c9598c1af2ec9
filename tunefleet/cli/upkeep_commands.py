"""Commands that remove things: jobs, old files, and a faulty device's records."""

from typing import Annotated

import typer
from rich.filesize import decimal

from tunefleet.cli.options import AsJson, JobId, Server, client_settings
from tunefleet.client import display
from tunefleet.client.servers import require_server
from tunefleet.protocol.views import MAX_PRUNE_DAYS, PRUNE_DAYS

commands = typer.Typer()


@commands.command()
def delete(context: typer.Context, job: JobId, server: Server = None) -> None:
    """Delete a job that has ended, with its export. Later jobs still build on its trials."""
    with require_server(client_settings(context, server)) as connection:
        connection.delete(job)
    print(f"Job {job} is deleted.")


@commands.command()
def prune(
    context: typer.Context,
    days: Annotated[
        float, typer.Option(min=0, max=MAX_PRUNE_DAYS, help="Keep whatever is newer than this.")
    ] = PRUNE_DAYS,
    jobs: Annotated[
        bool, typer.Option("--jobs", help="Also delete ended jobs, with their exports.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only count.")] = False,
    as_json: AsJson = False,
    server: Server = None,
) -> None:
    """Free old uploads that no job uses. Trials are always kept."""
    with require_server(client_settings(context, server)) as connection:
        pruned = connection.prune(days, jobs, dry_run)
    counts = f"{pruned.jobs} jobs and {pruned.uploads} unused uploads"
    if as_json:
        display.print_json(pruned)
    elif pruned.bytes is None:
        print(f"This would delete {counts}.")
    else:
        print(f"Deleted {counts}, which freed {decimal(pruned.bytes)}.")


@commands.command()
def withdraw(
    context: typer.Context,
    device: Annotated[int, typer.Argument(min=0, help="Its id, from `tunefleet devices`.")],
    as_json: AsJson = False,
    server: Server = None,
) -> None:
    """Stop serving, reusing and learning from what a faulty device has measured."""
    with require_server(client_settings(context, server)) as connection:
        withdrawn = connection.withdraw(device)
    if as_json:
        display.print_json(withdrawn)
        return
    print(f"{withdrawn.trials} trials are withdrawn.")
    if withdrawn.jobs:
        print(f"Tune these jobs again: {', '.join(withdrawn.jobs)}")
