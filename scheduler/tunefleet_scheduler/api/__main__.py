"""`tunefleet api`."""

import logging
import socket
import time
from contextlib import suppress
from functools import partial

import psutil
import uvicorn

from tunefleet.errors import Unreachable
from tunefleet.local.home import Home
from tunefleet.service.children.core_lock import CoreLock
from tunefleet.service.launch import PARSING, Launch, Service
from tunefleet.service.listening import listen
from tunefleet.service.running import run_service
from tunefleet.service.settings import Settings
from tunefleet_db import schema
from tunefleet_db.engine import Database
from tunefleet_db.outages import StoreDown
from tunefleet_db.queries import cluster, workers
from tunefleet_scheduler.api import sweeper
from tunefleet_scheduler.api.app import create_app
from tunefleet_scheduler.api.startup import Startup

_POLL_S = 0.02

log = logging.getLogger(__name__)


def main(settings: Settings, launch: Launch) -> None:
    # Opened only so that a bad folder stops the start, and not each request's child.
    CoreLock(settings.lock_dir)
    database = Database(settings.database)
    if launch.listener_fd is None:
        listener = listen(settings.host, settings.port)
    else:
        listener = socket.socket(fileno=launch.listener_fd)
    if not launch.is_alone:
        _check_services(settings, database, launch)
    token = Home(settings).admin_token()
    app = create_app(settings, database, launch.nursery or "", token, launch.jobs_since)
    startup = Startup(app, database, partial(_prepare, database, launch))
    config = uvicorn.Config(
        startup, log_config=None, log_level="warning", ws="none", timeout_graceful_shutdown=2
    )
    config.load()
    startup.begin()
    uvicorn.Server(config).run([listener])


def _check_services(settings: Settings, database: Database, launch: Launch) -> None:
    """Whoever starts a whole cluster is there to correct it. A replica still serves the rest."""
    if launch.supervisor_pid is not None:
        # Imported here, since nothing else of the API waits for Celery to load.
        from tunefleet.service import broker

        broker.check_broker(broker.create_app(settings.broker))
    try:
        database.object_stores.check()
    except StoreDown as error:
        if launch.supervisor_pid is not None:
            raise
        log.warning("large files will be refused: %s", error)


def _prepare(database: Database, launch: Launch) -> None:
    # An existing database is upgraded only when asked, since older services may be using it.
    if launch.migrate or schema.current_revision(database) is None:
        schema.migrate(database)
    schema.wait_until_current(database)
    if launch.is_alone:
        # A temporary cluster's workers are killed, and would look idle until their leases end.
        with suppress(Unreachable), database.write(notify=False) as session:
            workers.forget_ended(
                session, socket.gethostname(), lambda pid: not psutil.pid_exists(pid)
            )
        return
    with database.write() as session:
        cluster.set_version(session, schema.own_version())
    _await_workers(database, launch)
    sweeper.start(database)


def _await_workers(database: Database, launch: Launch) -> None:
    """A job sent to a cluster that is still starting would be refused for want of its device."""
    while launch.await_workers:
        with database.read() as session:
            ours = [w for w in workers.live(session) if w.supervisor_pid == launch.supervisor_pid]
        if len(ours) >= launch.await_workers:
            return
        database.require_writable()
        time.sleep(_POLL_S)


if __name__ == "__main__":
    run_service(Service.API, main, PARSING)
