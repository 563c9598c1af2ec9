"""Commands that run services: all of them with `up`, or one each."""

import os
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer
from pydantic import TypeAdapter, ValidationError

from tunefleet.cli.options import AsJson, Server
from tunefleet.cli.streams import say
from tunefleet.core.hardware import DEVICE_KINDS, check_class_name
from tunefleet.errors import BadInput
from tunefleet.host import disks, processes
from tunefleet.host.cores import parse_cores
from tunefleet.host.gpus import HostGpu
from tunefleet.host.memory import build_child_count
from tunefleet.local import devices as own_devices
from tunefleet.local.cluster import LocalCluster
from tunefleet.local.home import Home
from tunefleet.protocol import access, boards
from tunefleet.service.launch import Launch, Service
from tunefleet.service.settings import Settings, load_settings

_CHECK_INTERVAL_S = 0.25
_ROOM_INTERVAL_S = 1.0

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
commands.add_typer(worker_commands, name="worker")


@commands.command()
def up(
    host: Host = None,
    port: Port = None,
    database: DatabaseUrl = None,
    broker: BrokerUrl = None,
    devices: Annotated[
        str | None,
        typer.Option(
            metavar="cpu,cuda:0",
            help="`cuda` is every GPU, and `none` leaves it to other hosts. Default: all.",
        ),
    ] = None,
    cores: Annotated[
        str | None,
        typer.Option(metavar="0-7", help="The CPU device's cores. Builds then keep to the others."),
    ] = None,
    flower_port: Annotated[
        int | None, typer.Option(help="Default: 5555, or a free one if that is taken.")
    ] = None,
    build_workers: Annotated[int, typer.Option(min=0, help="How many to start.")] = 1,
) -> None:
    """Run the whole cluster on this host, until Ctrl-C. Unfinished jobs carry on."""
    settings = load_settings(
        host=host, port=port, flower_port=flower_port, database_url=database, broker_url=broker
    )
    _require_linux()
    settings.cores = cores or settings.cores
    measured = own_devices.for_cluster(settings, devices, say)
    if build_workers > 1 and settings.build_children is None:
        settings.build_children = max(1, build_child_count() // build_workers)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    _wait_for_room(settings.home, Path(tempfile.gettempdir()))
    with LocalCluster(settings, measured, build_workers) as cluster:
        cluster.wait_until_ready()
        print(f"tunefleet is up at {cluster.running.url}")
        link = access.sign_in_link(cluster.running.url, cluster.running.token)
        print(f"The dashboard is at {link}")
        print(f"Flower is at {cluster.running.flower_url}; log in as admin, with the token.")
        print("`tunefleet token show` prints the token. Ctrl-C stops it.", flush=True)
        while True:
            time.sleep(_CHECK_INTERVAL_S)
            cluster.check()


@commands.command()
def api(
    host: Host = None, port: Port = None, database: DatabaseUrl = None, broker: BrokerUrl = None
) -> None:
    """Run the HTTP API."""
    become(Service.API, Launch(), service_settings(database, broker, host=host, port=port))


@commands.command()
def scheduler(database: DatabaseUrl = None, broker: BrokerUrl = None) -> None:
    """Run the search loop."""
    become(Service.SCHEDULER, Launch(), service_settings(database, broker))


@commands.command()
def flower(
    host: Host = None,
    port: Annotated[int | None, typer.Option(help="Default: 5555.")] = None,
    broker: BrokerUrl = None,
) -> None:
    """Run Flower. Its login is `admin` and the admin token."""
    become(Service.FLOWER, Launch(), service_settings(None, broker, host=host, flower_port=port))


@commands.command()
def migrate(
    database: DatabaseUrl = None,
    declare: Annotated[
        list[str] | None,
        typer.Option(
            metavar="cpu:CLASS",
            help="A device class that jobs may wait for before it has a worker.",
        ),
    ] = None,
    wait: Annotated[
        float, typer.Option(min=0, metavar="SECONDS", help="For the database to take writes.")
    ] = 0,
) -> None:
    """Create the database's tables, or bring them to this release."""
    launch = Launch(declared_classes=dict(map(_declaration, declare or ())), wait_s=wait)
    become(Service.MIGRATE, launch, service_settings(database, None))


@commands.command()
def doctor(
    context: typer.Context,
    database: DatabaseUrl = None,
    broker: BrokerUrl = None,
    as_json: AsJson = False,
    server: Server = None,
) -> None:
    """Check TVM, the compilers, the database, the store, the broker and the devices."""
    settings = service_settings(database, broker, server=server or context.obj)
    become(Service.DOCTOR, Launch(as_json=as_json), settings)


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
    settings = service_settings(database, broker, build_children=children)
    if cores is not None:
        os.sched_setaffinity(0, parse_cores(cores))
    become(Service.BUILD, Launch(), settings)


@worker_commands.command()
def measure(
    device: Annotated[
        str,
        typer.Option(help="cpu, cuda:N, cuda:UUID, rpc://HOST:PORT or tracker://HOST:PORT/KEY."),
    ] = "cpu",
    cores: Cores = None,
    device_class: Annotated[
        str | None,
        typer.Option("--class", metavar="NAME", help="Default: cpu-<model>-<N>c or cuda-<model>."),
    ] = None,
    target: Annotated[
        str | None,
        typer.Option(metavar="JSON", help="A board's TVM target. Default: what a probe finds."),
    ] = None,
    database: DatabaseUrl = None,
    broker: BrokerUrl = None,
) -> None:
    """Verify and time candidates on one device."""
    settings = service_settings(database, broker)
    launch = Launch(device_class=device_class and check_class_name(device_class))
    if boards.is_an_address(device):
        launch.board, launch.target = boards.read_address(device), _read_target(target)
        if cores is not None:
            raise BadInput("--cores cannot choose a board's; start its RPC server under taskset")
    elif target is not None:
        raise BadInput("--target is only for a board; this host's devices find their own")
    elif isinstance(owned := own_devices.only(device, cores or settings.cores), HostGpu):
        launch.gpu, launch.cores = owned, parse_cores(cores) if cores else ()
    else:
        launch.cores = owned
    become(Service.MEASURE, launch, settings)


def service_settings(database: str | None, broker: str | None, **flags: object) -> Settings:
    """A service joins the cluster running in its home, if any, unless it has another database."""
    _require_linux()
    settings = load_settings(database_url=database, broker_url=broker, **flags)
    running = Home(settings).running()
    if running and settings.database_url in (None, running.database_url):
        if settings.blob_url is None:
            settings = load_settings(broker_url=broker, **flags, **running.blob_store)
        settings.database_url = running.database_url
        settings.broker_url = settings.broker_url or running.broker_url
    return settings


def _wait_for_room(*folders: Path) -> None:
    for folder in filter(disks.is_full, folders):
        say(f"Waiting: the disk of {folder} is full; free some space there.")
        while disks.is_full(folder):
            time.sleep(_ROOM_INTERVAL_S)


def _read_target(text: str | None) -> dict[str, Any] | None:
    try:
        return None if text is None else TypeAdapter(dict[str, Any]).validate_json(text)
    except ValidationError:
        raise BadInput(
            '--target must be a JSON object, such as {"mcpu": "cortex-a76", "num-cores": 4}'
        ) from None


def _declaration(text: str) -> tuple[str, str]:
    kind, _, name = text.strip().lower().partition(":")
    if kind not in DEVICE_KINDS or not name:
        raise BadInput(f"--declare '{text}' cannot be read; write cpu:CLASS or cuda:CLASS")
    return check_class_name(name), kind


def _require_linux() -> None:
    if sys.platform != "linux":
        raise BadInput("the services run only on Linux; use `docker compose up`, and give --server")


def become(service: Service, launch: Launch, settings: Settings) -> NoReturn:
    command = processes.python_module(*launch.arguments(service))
    os.execve(command[0], command, settings.as_environment())
