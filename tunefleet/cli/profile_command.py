"""`tunefleet profile`: where a model's time goes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer
from pydantic import ValidationError

from tunefleet.cli.options import AsJson, Server, client_settings, names_a_folder
from tunefleet.client import display
from tunefleet.client.servers import require_server
from tunefleet.core import model_files
from tunefleet.core.profiles import WHEN_THERE_IS_ONE, Profile, Spent
from tunefleet.errors import BadInput

_HEADERS = ("kernel", "calls", "time", "share", "of limit", "limited by", "ONNX nodes")
_NODES_SHOWN = 2


def profile(
    context: typer.Context,
    source: Annotated[str, typer.Argument(metavar="JOB|DIR", help="A job's id, or its export.")],
    each: Annotated[bool, typer.Option("--each", help="Every call, in order.")] = False,
    as_json: AsJson = False,
    server: Server = None,
) -> None:
    """Show the time of each kernel inside a run of a model, and how near it is to the limit."""
    if names_a_folder(source):
        found = _from_folder(Path(source))
    else:
        with require_server(client_settings(context, server)) as connection:
            found = connection.profile(source)
    if as_json:
        display.print_json(found)
    else:
        _show(found, each)


def _from_folder(folder: Path) -> Profile:
    path = folder / model_files.PROFILE
    if not folder.is_dir():
        raise BadInput(f"{folder} is not a folder; give the one that `tunefleet tune --out` wrote")
    if not path.exists():
        raise BadInput(f"{folder} has no {path.name}; {WHEN_THERE_IS_ONE}")
    try:
        return Profile.model_validate_json(path.read_bytes())
    except OSError as error:
        raise BadInput(f"{path} cannot be read: {error.strerror}") from None
    except ValidationError:
        raise BadInput(f"{path} is damaged; export its job again") from None


def _show(found: Profile, each: bool) -> None:
    shapes = (f"{name} {'x'.join(map(str, shape))}" for name, shape in found.input_shapes.items())
    rows = [_row(spent, each) for spent in (found.calls if each else found.kernels)]
    rest_s, console = found.unaccounted_s, display.console()
    rows.append(("(no kernel)", "", display.duration(rest_s), f"{rest_s / found.latency_s:.1%}"))
    console.print(f"A run takes {display.duration(found.latency_s)}, on {_some([*shapes])}.")
    console.print(display.table(_HEADERS, rows))
    console.print(
        f"The device's limits: {found.peak_flops / 1e9:.0f} GFLOP/s in float32, and "
        f"{found.weight_bytes_per_s / 1e9:.0f} GB/s for reading the weights."
    )


def _row(spent: Spent, with_all_nodes: bool) -> Sequence[object]:
    return (
        spent.kernel,
        spent.runs,
        display.duration(spent.latency_s),
        f"{spent.share:.1%}",
        "-" if spent.share_of_limit is None else f"{spent.share_of_limit:.0%}",
        spent.bound or "-",
        ", ".join(spent.nodes) if with_all_nodes else _some(spent.nodes),
    )


def _some(names: Sequence[str]) -> str:
    rest = len(names) - _NODES_SHOWN
    return ", ".join(names[:_NODES_SHOWN]) + f" and {rest} more" * (rest > 0)
