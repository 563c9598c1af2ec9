"""Connections to PostgreSQL that notice a silent network, and hold no state between transactions.

A pooler such as PgBouncer gives each transaction another server connection. So every setting is
made anew with the `BEGIN`, which the driver is not left to send.
"""

import itertools
import time
from collections.abc import Generator
from typing import Any

import psycopg
from psycopg.types.array import ListBinaryDumper
from sqlalchemy import Connection, Engine, event

from tunefleet_db import bulk, outages
from tunefleet_db.prepared import using_the_driver

_UNLESS_IN_THE_URL = {
    "connect_timeout": 5,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
    "keepalives_count": 5,
    "tcp_user_timeout": 15_000,
}
_STALL_S = 15
_SILENCE_S = 40.0
"""Longer than a service waits for any lock."""
_ABOUT_THE_SERVER = """
SELECT pg_backend_pid(), EXISTS (
    SELECT FROM pg_settings WHERE name = 'default_toast_compression' AND 'lz4' = ANY(enumvals)
)"""

_latest_primary: list[str] = []


class _Impatient(psycopg.Connection[Any]):
    """A proxy answers keepalives for a server that has frozen or vanished behind it."""

    def wait(self, gen: Any, *arguments: Any, **options: Any) -> Any:
        try:
            return super().wait(_until_silent(gen), *arguments, **options)
        except TimeoutError:
            self.pgconn.finish()
            raise psycopg.OperationalError(f"it has been silent for {_SILENCE_S:g} s") from None


def _until_silent(exchange: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
    ready, heard = None, time.monotonic()
    while True:
        try:
            awaited = exchange.send(ready)
        except StopIteration as ended:
            return ended.value
        if ready := (yield awaited):
            heard = time.monotonic()
        elif time.monotonic() - heard > _SILENCE_S:
            raise TimeoutError


def set_up(engine: Engine, unattended: bool) -> None:
    kind = _Impatient if unattended else psycopg.Connection
    for_a_service = [
        f"idle_in_transaction_session_timeout = {int(_STALL_S * 1000)}",
        # It wants a few rows of tables that change faster than their statistics. A bitmap scan
        # reads all of a task's trials to find the best, and never skips dead entries.
        "enable_bitmapscan = off",
    ]

    @event.listens_for(engine, "do_connect")
    def connect(_dialect: object, record: Any, _arguments: object, given: dict[str, Any]) -> Any:
        connection = _connect(kind, _UNLESS_IN_THE_URL | given | {"autocommit": True})
        connection.adapters.register_dumper(bulk.BinaryArray, ListBinaryDumper)
        ((server_pid, has_lz4),) = connection.execute(_ABOUT_THE_SERVER)
        if server_pid != connection.info.backend_pid:
            # A pooler makes up the id that it tells its client.
            connection.prepare_threshold = None
        # The default method costs more than the rest of storing a binary.
        settings = for_a_service * unattended + ["default_toast_compression = lz4"] * has_lz4
        record.info["settings"] = "".join(f"; SET LOCAL {setting}" for setting in settings)
        return connection

    event.listen(engine, "begin", _begin)


def _connect(kind: type[psycopg.Connection[Any]], options: dict[str, Any]) -> Any:
    """To the primary of several hosts. While there is none, a standby serves the reads."""
    if "," in str(options.get("host", "")) and "target_session_attrs" not in options:
        try:
            found = kind.connect(**_latest_first(options), target_session_attrs="read-write")
            _latest_primary[:] = found.info.host, str(found.info.port)
            return found
        except psycopg.Error as error:
            if outages.refusal_in(error) is None:
                raise
    return kind.connect(**options)


def _latest_first(options: dict[str, Any]) -> dict[str, Any]:
    """After a failover, each connection would otherwise wait for the host that has vanished."""
    hosts, ports = (str(options.get(name, 5432)).split(",") for name in ("host", "port"))
    places = sorted(zip(hosts, itertools.cycle(ports)), key=lambda at: [*at] != _latest_primary)
    hosts_in_order, ports_in_order = zip(*places, strict=True)
    return options | {"host": ",".join(hosts_in_order), "port": ",".join(ports_in_order)}


def _begin(connection: Connection) -> None:
    options = connection.get_execution_options()
    if options.get("stepwise"):
        return
    # One snapshot, as on SQLite, so that a job's counts agree with each other.
    mode = " ISOLATION LEVEL REPEATABLE READ READ ONLY" if options.get("reads") else ""
    with using_the_driver(connection, "BEGIN") as driver:
        driver.execute(f"BEGIN{mode}{connection.info['settings']}", prepare=False)
