"""The command line's entry point. It imports neither TVM nor the services."""

import signal
import sys
from typing import Annotated

import typer

import tunefleet
from tunefleet.cli import (
    compare_command,
    dump_commands,
    job_commands,
    pack_commands,
    profile_command,
    secret_commands,
    service_commands,
    streams,
    token_commands,
    tuning_commands,
    upkeep_commands,
)
from tunefleet.cli.help import with_help
from tunefleet.cli.options import Server
from tunefleet.errors import TunefleetError

app = typer.Typer(
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.add_typer(tuning_commands.commands)
app.add_typer(job_commands.commands)
app.add_typer(upkeep_commands.commands)
app.add_typer(service_commands.commands)
app.add_typer(pack_commands.commands)
app.add_typer(dump_commands.commands)
app.command()(compare_command.compare)
app.command()(profile_command.profile)
app.command()(token_commands.dashboard)
app.add_typer(token_commands.commands, name="token")
app.add_typer(secret_commands.commands, name="secrets")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"tunefleet {tunefleet.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    context: typer.Context,
    server: Server = None,
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Tune Apache TVM kernels, on this machine or on a cluster.

    Try: tunefleet tune matmul:m=512,n=512,k=512 --seconds 20
    """
    context.obj = server


def main() -> None:
    # A shell starts background jobs with SIGINT ignored, yet `kill -INT` should still stop them.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    streams.outlive_readers()
    try:
        _run()
    except TunefleetError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)


def _run() -> None:
    try:
        with_help(app)(prog_name="tunefleet")
    except SystemExit as end:
        if not end.code and (cause := streams.lost_output()):
            raise TunefleetError(
                f"the command is done, but its output was lost ({cause}); send that elsewhere"
            ) from None
        raise
