"""`tunefleet token`, and the link that signs in."""

from typing import Annotated

import typer

from tunefleet.cli.options import AsJson, Server, client_settings
from tunefleet.client import display
from tunefleet.client.servers import require_server
from tunefleet.errors import BadInput, Unreachable
from tunefleet.local.home import Home
from tunefleet.protocol.access import SCOPES, TokenSpec, sign_in_link
from tunefleet.protocol.validation import parse
from tunefleet.service.settings import load_settings

commands = typer.Typer(no_args_is_help=True, help="Show, create, list and revoke tokens.")


@commands.command()
def show() -> None:
    """Print the admin token of the cluster on this host."""
    home = Home(load_settings())
    running = home.running()
    print(running.token if running else home.admin_token())


def dashboard(context: typer.Context, server: Server = None) -> None:
    """Print a link that signs in to the dashboard of the cluster on this host, for an hour."""
    settings = client_settings(context, server)
    if settings.server and settings.admin_token:
        print(sign_in_link(settings.server, settings.admin_token.get_secret_value()))
    elif settings.server:
        # The home's token goes only to the home's own cluster.
        raise BadInput(
            f"a link needs that server's TUNEFLEET_ADMIN_TOKEN; open {settings.server} in a "
            "browser, and sign in with your token"
        )
    elif running := Home(settings).running():
        print(sign_in_link(running.url, running.token))
    else:
        raise Unreachable(
            f"no cluster is running in {settings.home}; start one with `tunefleet up`"
        )


@commands.command()
def create(
    context: typer.Context,
    name: Annotated[str, typer.Argument(help="Its jobs carry this name.")],
    scope: Annotated[
        str, typer.Option(help=f"{', '.join(SCOPES)}. Each includes those before it.")
    ] = "submit",
    as_json: AsJson = False,
    server: Server = None,
) -> None:
    """Create a token and print it. It cannot be shown again."""
    scopes = [each.strip().lower() for each in scope.split(",")]
    spec = parse(TokenSpec, {"name": name, "scopes": scopes})
    with require_server(client_settings(context, server)) as connection:
        created = connection.create_token(spec)
    if as_json:
        display.print_json(created)
    else:
        print(created.token)


@commands.command("list")
def list_tokens(context: typer.Context, as_json: AsJson = False, server: Server = None) -> None:
    """List the tokens that have been created."""
    with require_server(client_settings(context, server)) as connection:
        found = list(connection.tokens())
    if as_json:
        display.print_json(found)
    elif not found:
        print("There is only the admin token. Add one with: tunefleet token create NAME")
    else:
        rows = (
            (t.name, ",".join(t.scopes), display.moment(t.created_at), display.moment(t.revoked_at))
            for t in found
        )
        display.console().print(display.table(("name", "scopes", "created", "revoked"), rows))


@commands.command()
def revoke(context: typer.Context, name: str, server: Server = None) -> None:
    """Refuse a token from now on. Its jobs carry on."""
    with require_server(client_settings(context, server)) as connection:
        connection.revoke_token(name)
    print(f"Token {name} is revoked.")
