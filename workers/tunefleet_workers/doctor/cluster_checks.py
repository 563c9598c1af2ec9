"""Whether the database, the blob store, the broker, the workers and the API are there."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from tunefleet.client.connection import Connection
from tunefleet.errors import TunefleetError
from tunefleet.host import disks, gpus, linkers
from tunefleet.local.home import Home
from tunefleet.protocol import queues
from tunefleet.service.broker import address_of, check_broker, create_app
from tunefleet.service.settings import Settings
from tunefleet_db import schema
from tunefleet_db.engine import Database
from tunefleet_db.object_stores import ObjectStores
from tunefleet_db.queries import fleet, pieces, workers
from tunefleet_db.tables import DeviceClass
from tunefleet_db.urls import parse_url
from tunefleet_workers.doctor.finding import Finding, failed, ok, warning


def check_cluster(settings: Settings) -> Iterator[Finding]:
    finding, database = _database(settings)
    yield finding
    yield from _stores(settings, database)
    yield _broker(settings)
    running = Home(settings).running()
    if running and running.database_url == settings.database:
        yield from _broker_in_use(settings, running.broker_url)
    if database is not None:
        yield from _devices(database, is_embedded=settings.database_url is None)
    if settings.server is not None:
        yield _server(settings.server, settings)


def _database(settings: Settings) -> tuple[Finding, Database | None]:
    """The database too, if its rows can be believed: workers must write to show they are alive."""
    try:
        url = parse_url(settings.database)
        if url.get_backend_name() == "sqlite" and not Path(url.database or "").exists():
            return ok("database", f"the first run will create {url.database}"), None
        database = Database(settings.database, pooled=False)
        is_current = schema.is_current(database)
        database.require_writable()
        if is_current:
            revision = schema.current_revision(database)
            return ok("database", f"{database.address} has schema {revision}"), database
    except TunefleetError as error:
        return failed("database", error), None
    if settings.database_url is None:
        return ok("database", f"the next run will upgrade {url.database}"), None
    remedy = "run `tunefleet migrate`"
    return failed("database", f"{database.address} has an old schema, or none; {remedy}"), None


def _stores(settings: Settings, database: Database | None) -> Iterator[Finding]:
    """Today's is written to, and an object is read from each that the database names."""
    stores, places = ObjectStores(settings), []
    if database is not None:
        with database.read() as session:
            places = pieces.sample_places(session)
    if stores.url is not None:
        try:
            stores.check()
        except TunefleetError as error:
            yield failed("store", error)
            return
        yield ok("store", f"{stores.url} takes objects, and gives them back")
    for place in places:
        try:
            stores.get(place)
        except TunefleetError as error:
            is_todays = place.store == stores.url
            yield failed("store", error) if is_todays else warning("store", str(error))
        else:
            if place.store != stores.url:
                yield ok("store", f"the files that were stored at {place.store} can be read")


def _broker(settings: Settings) -> Finding:
    try:
        app = create_app(settings.broker)
        if not settings.broker.startswith("file://"):
            check_broker(app, takes_messages=True)
            return ok("broker", f"{address_of(app)} answers")
    except TunefleetError as error:
        return failed("broker", error)
    if disks.is_full(folder := Path(settings.broker.removeprefix("file://"))):
        return failed("broker", f"the disk of {folder} is full; free some space there")
    if settings.database.startswith("postgres"):
        return warning(
            "broker",
            "it is a folder, which no other machine can reach; set TUNEFLEET_BROKER_URL to Redis",
        )
    return ok("broker", f"the folder {folder}")


def _broker_in_use(settings: Settings, url: str) -> Iterator[Finding]:
    if url != settings.broker:
        yield _broker(settings.model_copy(update={"broker_url": url}))
        yield warning(
            "broker",
            f"the cluster in {settings.home} uses the second of these, so a service started with "
            "the first would get no work; correct --broker or TUNEFLEET_BROKER_URL",
        )


def _devices(database: Database, is_embedded: bool) -> Iterator[Finding]:
    with database.read() as session:
        slots, classes = workers.live_slots(session), fleet.offered_classes(session)
        findings = [_device_class(known, slots) for known in classes]
        findings += [
            failed("workers", f"the {worker.stage} worker on {worker.host} takes no work: {fault}")
            for worker, fault in workers.live_faults(session).items()
            if fault
        ]
    if is_embedded and not slots:
        yield ok("devices", "no cluster is running; `tune` and `up` start one on these cores")
        return
    yield from findings
    if not any(slots[queues.measure_queue(known.name)] for known in classes):
        yield failed("devices", "none is live; run `tunefleet worker measure --device cpu`")


def _device_class(known: DeviceClass, slots: Counter[str]) -> Finding:
    if not (devices := slots[queues.measure_queue(known.name)]):
        return warning(
            "devices",
            f"{known.name} has no live worker, so its jobs wait; on such a device, "
            f"run `tunefleet worker measure --device {known.kind} --class {known.name}`",
        )
    architecture, toolchain = known.hardware.architecture, known.hardware.toolchain
    if known.hardware.gpu and not slots[queues.build_queue(toolchain)]:
        return failed(
            "devices",
            f"no build worker has a CUDA compiler and links for {architecture}, as {known.name} "
            f"needs; {gpus.INSTALL_ADVICE}, then `tunefleet worker build`",
        )
    if not slots[queues.build_queue(toolchain)]:
        return failed(
            "devices",
            f"no build worker links for {known.name}, which is {architecture}; run "
            f"`tunefleet worker build` (for that here, {linkers.install_advice(architecture)})",
        )
    return ok("devices", f"{known.name} has {devices} live, and a build worker")


def _server(url: str, settings: Settings) -> Finding:
    token = settings.token or settings.admin_token
    try:
        with Connection(url, token.get_secret_value() if token else None) as connection:
            next(connection.operators())
            connection.require_ready()
    except TunefleetError as error:
        return failed("server", error)
    return ok("server", "it answers, and accepts the token")
