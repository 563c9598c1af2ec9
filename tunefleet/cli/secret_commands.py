"""`tunefleet secrets`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from tunefleet.errors import BadInput
from tunefleet.local import stack_secrets
from tunefleet.service.settings import PREFIX, load_settings

commands = typer.Typer(no_args_is_help=True, help="The Compose stack's secrets.")


@commands.command()
def create() -> None:
    """Generate those that are missing from TUNEFLEET_SECRETS_DIR."""
    stack_secrets.create(_folder())


@commands.command("show")
def show_addresses(
    address: Annotated[str, typer.Argument(help="This host, as the other machine reaches it.")],
) -> None:
    """Print the settings with which another machine joins the stack."""
    host = f"[{address}]" if address.count(":") > 1 and "[" not in address else address
    for name, url in stack_secrets.addresses(_folder(), host, host).items():
        print(f"{name}={url}")
    for name, value in load_settings().blob_store.items():
        print(f"{PREFIX}{name.upper()}={shlex.quote(value)}")


def _folder() -> Path:
    if (folder := load_settings().secrets_dir) is None:
        raise BadInput("TUNEFLEET_SECRETS_DIR is not set; run this in the Compose stack")
    return folder
