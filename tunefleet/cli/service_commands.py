"""Commands that run services: all of them with `up`, or one each."""

import os
import signal
import sys
import time
from typing import Annotated, NoReturn

import typer

from tunefleet import host as machine
from tunefleet import processes
from tunefleet.connection import Connection
from tunefleet.errors import BadInput
from tunefleet.local.cluster import LocalCluster
from tunefleet.local.home import Home
from tunefleet.service import Launch, Service
from tunefleet.settings import Settings, load_settings

_CHECK_INTERVAL_S = 0.25

DatabaseUrl = Annotated[
    str | None,
    typer.Option(
        "--database", metavar="URL", help="postgresql://...  Default: SQLite in the home."
    ),
]
BrokerUrl = Annotated[
    str | None,
    typer.Option("--broker", metavar="URL", help="redis://...  Default: a folder in the home."),
]
Host = Annotated[str | None, typer.Option(help="The address to listen on. Default: 127.0.0.1.")]
Port = Annotated[int | None, typer.Option(help="Default: 8000. 0 takes a free one.")]
Cores = Annotated[
    str | None, typer.Option(metavar="0-7", help="Default: all that this process may use.")
]

commands = typer.Typer()
worker_commands = typer.Typer(no_args_is_help=True, help="Run one worker.")
token_commands = typer.Typer(no_args_is_help=True, help="The admin token.")
commands.add_typer(worker_commands, name="worker")
commands.add_typer(token_commands, name="token")


@commands.command()
def up(
    host: Host = None,
    port: Port = None,
    database: DatabaseUrl = None,
    broker: BrokerUrl = None,
    devices: Annotated[str, typer.Option(help="cpu, or none to leave it to other hosts.")] = "cpu",
    cores: Annotated[
        str | None,
        typer.Option(metavar="0-7", help="The CPU device's cores. Builds then keep to the others."),
    ] = None,
    build_workers: Annotated[int, typer.Option(min=0, help="How many to start.")] = 1,
) -> None:
    """Run the whole cluster on this host, until Ctrl-C. Unfinished jobs carry on."""
    settings = load_settings(host=host, port=port, database_url=database, broker_url=broker)
    _require_linux()
    kinds = {name.strip().lower() for name in devices.split(",")} - {"none"}
    measured = [_cpu_cores(kind, cores) for kind in kinds]
    if build_workers > 1 and settings.build_children is None:
        settings.build_children = max(1, machine.build_child_count() // build_workers)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with LocalCluster(settings, measured, build_workers) as cluster:
        with Connection(cluster.running.url, cluster.running.token, use_proxy=False) as connection:
            cluster.wait_until_ready(connection)
        print(f"tunefleet is up at {cluster.running.url}")
        print("`tunefleet token show` prints its token. Ctrl-C stops it.", flush=True)
        while True:
            time.sleep(_CHECK_INTERVAL_S)
            cluster.check()


@commands.command()
def api(
    host: Host = None, port: Port = None, database: DatabaseUrl = None, broker: BrokerUrl = None
) -> None:
    """Run the HTTP API."""
    _become(Service.API, Launch(), _settings(database, broker, host=host, port=port))


@commands.command()
def scheduler(database: DatabaseUrl = None, broker: BrokerUrl = None) -> None:
    """Run the search loop."""
    _become(Service.SCHEDULER, Launch(), _settings(database, broker))


@commands.command()
def migrate(database: DatabaseUrl = None) -> None:
    """Create the database's tables, or bring them to this release."""
    _become(Service.MIGRATE, Launch(), _settings(database, None))


@worker_commands.command()
def build(
    children: Annotated[
        int | None, typer.Option(min=1, help="Builds at once. Default: by cores and memory.")
    ] = None,
    cores: Cores = None,
    database: DatabaseUrl = None,
    broker: BrokerUrl = None,
) -> None:
    """Compile candidates."""
    settings = _settings(database, broker, build_children=children)
    if cores is not None:
        os.sched_setaffinity(0, machine.parse_cores(cores))
    _become(Service.BUILD, Launch(), settings)


@worker_commands.command()
def measure(
    device: Annotated[str, typer.Option(help="The kind of device: cpu.")] = "cpu",
    cores: Cores = None,
    device_class: Annotated[
        str | None, typer.Option("--class", metavar="NAME", help="Default: cpu-<model>-<N>c.")
    ] = None,
    database: DatabaseUrl = None,
    broker: BrokerUrl = None,
) -> None:
    """Verify and time candidates on one device."""
    settings = _settings(database, broker)
    launch = Launch(cores=_cpu_cores(device, cores), device_class=device_class)
    _become(Service.MEASURE, launch, settings)


@token_commands.command()
def show() -> None:
    """Print the admin token of the cluster on this host."""
    home = Home(load_settings())
    running = home.running()
    print(running.token if running else home.admin_token())


def _settings(database: str | None, broker: str | None, **flags: object) -> Settings:
    """A service that is given no database joins the cluster running in its home, if any."""
    _require_linux()
    settings = load_settings(database_url=database, broker_url=broker, **flags)
    if settings.database_url is None and (running := Home(settings).running()):
        settings.database_url = running.database_url
        settings.broker_url = settings.broker_url or running.broker_url
    return settings


def _cpu_cores(device: str, cores: str | None) -> tuple[int, ...]:
    if device.strip().lower() != "cpu":
        raise BadInput(f"device '{device}' is not supported; workers measure on 'cpu' only")
    return () if cores is None else machine.parse_cores(cores)


def _require_linux() -> None:
    if sys.platform != "linux":
        raise BadInput("the services run only on Linux; run them there, and give --server here")


def _become(service: Service, launch: Launch, settings: Settings) -> NoReturn:
    command = processes.python_module(*launch.arguments(service))
    os.execve(command[0], command, settings.as_environment())
