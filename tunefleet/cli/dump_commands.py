"""Commands that carry records from one home or cluster to another."""

from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from tunefleet.cli.options import AsJson, Replace, Server, client_settings, require_writable
from tunefleet.cli.own_cluster import own_class, own_cluster, take_signals_as_ctrl_c
from tunefleet.cli.streams import say
from tunefleet.client import display
from tunefleet.client.attachment import Attachment
from tunefleet.client.connection import Connection
from tunefleet.client.following import follow
from tunefleet.client.servers import require_server
from tunefleet.errors import TunefleetError
from tunefleet.formats import dumps
from tunefleet.formats.uploads import Outgoing
from tunefleet.protocol.spec import LoadSpec
from tunefleet.protocol.validation import parse
from tunefleet.protocol.views import JobView, Loaded

commands = typer.Typer()


@commands.command()
def dump(
    context: typer.Context,
    file: Annotated[Path, typer.Argument(help="The zip to write.")],
    words: Annotated[
        list[str] | None,
        typer.Argument(metavar="[WORD...]", help="Only what `records` lists for these."),
    ] = None,
    overwrite: Replace = False,
    server: Server = None,
) -> None:
    """Write the records, with their names, conditions and trials, for `load` to read elsewhere."""
    require_writable(file, overwrite)
    take_signals_as_ctrl_c()
    draft = file.with_name(f".{file.name}.partial")
    try:
        with require_server(client_settings(context, server)) as connection, draft.open("wb") as to:
            lost = connection.dump_to(to, " ".join(words or ()))
        with dumps.opened(draft, "what the server sent") as written:
            count = len(written.task_files)
        draft.replace(file)
    except OSError as error:
        raise TunefleetError(f"{file} could not be written ({error.strerror})") from None
    finally:
        with suppress(OSError):
            draft.unlink()
    print(f"{file} has the records of {display.counted(count, 'task')}.")
    if lost:
        say(
            f"warning: it lacks {display.counted(lost, 'task')} whose samples or plugins were "
            "deleted with their jobs, so that they could not be verified again"
        )


@commands.command()
def load(
    context: typer.Context,
    file: Annotated[Path, typer.Argument(help="What `dump` wrote.")],
    device: Annotated[
        str | None, typer.Option(help="A device class. Default: each record's own, or its kind.")
    ] = None,
    as_json: AsJson = False,
    server: Server = None,
) -> None:
    """Add a dump's records, and verify them here. Those that are here already stay as they are."""
    with dumps.opened(file, str(file)) as opened:
        opened.check()
    upload, wanted = Outgoing.of_file(file), device or "cpu"

    def send(connection: Connection) -> Loaded:
        fields = {
            "device": own_class(cluster, wanted) or device,
            "name": f"load of {file.name}"[:200],
        }
        return connection.load(upload, parse(LoadSpec, fields | {"dump": upload.id}))

    take_signals_as_ctrl_c()
    start = partial(own_cluster, device=wanted)
    with Attachment(client_settings(context, server), start, say) as cluster:
        loaded = cluster.call(send)
        with display.Progress() as progress:
            jobs = [follow(cluster, cluster.poll(job), progress.show) for job in loaded.jobs]
    _report(loaded, jobs, as_json)


def _report(loaded: Loaded, jobs: list[JobView], as_json: bool) -> None:
    if as_json:
        display.print_json(loaded)
    else:
        for job in jobs:
            display.show(job)
        print(f"Added {display.counted(loaded.added, 'task')}; {loaded.known} had nothing new.")
    for cause in loaded.left_out:
        say(f"warning: left out {cause}")
    for job in jobs:
        if job.state != "succeeded":
            raise TunefleetError(job.error.message if job.error else f"job {job.id} was cancelled")
    if loaded.left_out and not (loaded.added or loaded.known):
        raise TunefleetError("none of its tasks could be loaded")
