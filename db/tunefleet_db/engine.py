"""Connections and transactions, on PostgreSQL or SQLite."""

import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, NullPool, create_engine, event, text
from sqlalchemy.exc import DBAPIError, DisconnectionError, InterfaceError, OperationalError
from sqlalchemy.orm import Session

from tunefleet.formats import fast_json
from tunefleet.service.settings import load_settings
from tunefleet_db import bulk, outages, probes
from tunefleet_db.object_stores import ObjectStores
from tunefleet_db.outages import DatabaseDown, DatabaseUnwritable, Refusal
from tunefleet_db.prepared import Prepared
from tunefleet_db.queries import tallies
from tunefleet_db.urls import address_of, parse_url

CHANGES_CHANNEL = "tunefleet"

_BUSY_TIMEOUT_S = 60
_CONNECT_TIMEOUT_S = 5
_STALL_S = 15
_PROBE_EVERY_S = 1.0
_NEVER = float("-inf")
_NOTIFY = Prepared(text(f"NOTIFY {CHANGES_CHANNEL}"))


class Database:
    """`unattended` is for a service that tries again by itself, so that its connections need no
    test before each use. If it freezes in a transaction, PostgreSQL frees its locks."""

    def __init__(self, url: str, pooled: bool = True, unattended: bool = False) -> None:
        self.url = parse_url(url)
        self.is_sqlite = self.url.get_backend_name() == "sqlite"
        options: dict[str, Any] = {"max_overflow": -1} if pooled else {"poolclass": NullPool}
        if self.is_sqlite:
            # If this fails, so does each transaction, and that says why.
            with suppress(OSError):
                Path(self.url.database or "").parent.mkdir(0o700, parents=True, exist_ok=True)
            options["connect_args"] = {"timeout": _BUSY_TIMEOUT_S, "isolation_level": None}
        else:
            options["connect_args"] = {"connect_timeout": _CONNECT_TIMEOUT_S}
            options["pool_pre_ping"] = pooled and not unattended
        self.engine = create_engine(
            self.url,
            hide_parameters=True,
            json_serializer=fast_json.dumps,
            json_deserializer=fast_json.loads,
            **options,
        )
        self._refused_at = _NEVER
        self._probed: tuple[float, Refusal | None] = _NEVER, None
        event.listen(self.engine, "connect", self._note_birth)
        event.listen(self.engine, "checkout", self._retire_if_refused)
        if self.is_sqlite:
            event.listen(self.engine, "connect", _configure_sqlite)
            event.listen(self.engine, "begin", _begin_sqlite)
        else:
            event.listen(self.engine, "do_connect", _prefer_the_primary)
            event.listen(self.engine, "checkin", _leave_writing_to_the_server)
            event.listen(self.engine, "connect", _send_arrays_in_binary)
            if pooled:
                event.listen(self.engine, "connect", _compress_quickly)
            if unattended:
                event.listen(self.engine, "connect", _limit_stalls)
                event.listen(self.engine, "connect", _walk_indexes)
        self._writer = self.engine.execution_options(writes=True)
        self._reader = self.engine
        if not self.is_sqlite:
            # One snapshot, as on SQLite, so that a job's counts agree with each other.
            self._reader = self.engine.execution_options(
                isolation_level="REPEATABLE READ", postgresql_readonly=True
            )

    @property
    def address(self) -> str:
        return address_of(self.url)

    @cached_property
    def object_stores(self) -> ObjectStores:
        return ObjectStores(load_settings())

    @contextmanager
    def read(self) -> Iterator[Session]:
        with (
            self.reporting_outages(),
            self._reader.connect() as connection,
            Session(connection, autoflush=False, info={"database": self}) as session,
        ):
            yield session
            if not self.is_sqlite:
                # After a rollback, psycopg would prepare every statement again.
                connection.commit()

    @contextmanager
    def write(self, notify: bool = True) -> Iterator[Session]:
        """Commits on success. Unless `notify` is off, that wakes the schedulers."""
        with (
            self.reporting_outages(),
            Session(self._writer, expire_on_commit=False, info={"database": self}) as session,
            session.begin(),
        ):
            if notify and not self.is_sqlite:
                # It is sent at the commit. Asked for first, it keeps no lock waiting.
                _NOTIFY.run(session)
            yield session
            tallies.store(session)
        if self._probed[1] is not None:
            self._probed = _NEVER, None

    def close(self) -> None:
        self.engine.dispose()

    def write_refusal(self) -> Refusal | None:
        """Why it would take no write now. The answer may be a second old."""
        asked, refusal = self._probed
        if time.monotonic() - asked >= _PROBE_EVERY_S:
            if refusal := self._probe():
                self._refused_at = time.monotonic()
            self._probed = time.monotonic(), refusal
        return refusal

    def require_writable(self) -> None:
        if refusal := self.write_refusal():
            raise DatabaseUnwritable(refusal, self.address)

    @contextmanager
    def reporting_outages(self) -> Iterator[None]:
        try:
            yield
        except (DBAPIError, sqlite3.Error) as error:
            original = error.orig if isinstance(error, DBAPIError) else error
            is_lost = isinstance(error, DBAPIError) and error.connection_invalidated
            kinds = OperationalError, InterfaceError, sqlite3.OperationalError
            refusal = outages.refusal_in(original)
            if not (refusal or is_lost or isinstance(error, kinds)):
                raise
            # SQLite reports some of these only as a file that it cannot open or write.
            if refusal := refusal or (self._probe() if self.is_sqlite else None):
                self._refused_at = time.monotonic()
                self._probed = self._refused_at, refusal
                raise DatabaseUnwritable(refusal, self.address) from error
            cause = str(original).strip().splitlines()[0]
            raise DatabaseDown(
                f"the database at {self.address} cannot be used "
                f"({cause}); start it, or correct --database or TUNEFLEET_DATABASE_URL"
            ) from error

    def _probe(self) -> Refusal | None:
        if self.is_sqlite:
            return probes.of_sqlite(Path(self.url.database or ""))
        with self.reporting_outages(), self.engine.connect() as connection:
            return probes.of_postgresql(connection.connection.driver_connection)

    def _note_birth(self, _: object, record: Any) -> None:
        record.info["opened_at"] = time.monotonic()

    def _retire_if_refused(self, _: object, record: Any, __: object) -> None:
        """A connection stays read-only, or on its standby, after others could write again."""
        if record.info["opened_at"] < self._refused_at:
            raise DisconnectionError


def database_of(session: Session) -> Database:
    database: Database = session.info["database"]
    return database


def _prefer_the_primary(dialect: Any, _: object, arguments: Any, options: dict[str, Any]) -> Any:
    """Of several hosts. While there is none, a standby serves the reads."""
    if "," in str(options.get("host", "")) and "target_session_attrs" not in options:
        try:
            return dialect.connect(*arguments, **options, target_session_attrs="read-write")
        except dialect.loaded_dbapi.Error as error:
            if outages.refusal_in(error) is None:
                raise
    return None


def _leave_writing_to_the_server(connection: Any, _: object) -> None:
    """After a read, SQLAlchemy would have each write overrule default_transaction_read_only."""
    if connection is not None and not connection.closed:
        connection.read_only = None


def _send_arrays_in_binary(connection: Any, _: object) -> None:
    # Imported here so that a cluster on SQLite does not wait for it.
    from psycopg.types.array import ListBinaryDumper

    connection.adapters.register_dumper(bulk.BinaryArray, ListBinaryDumper)


def _compress_quickly(connection: Any, _: object) -> None:
    """If the server has LZ4. Its default method costs more than the rest of storing a binary."""
    with suppress(connection.Error), connection.transaction():
        connection.execute("SET default_toast_compression = lz4")


def _limit_stalls(connection: Any, _: object) -> None:
    connection.execute(f"SET idle_in_transaction_session_timeout = {int(_STALL_S * 1000)}")
    connection.commit()


def _walk_indexes(connection: Any, _: object) -> None:
    """A service wants a few rows of tables that change faster than their statistics.

    A bitmap scan reads all of a task's trials to find the best, and never skips dead entries.
    """
    connection.execute("SET enable_bitmapscan = off")
    connection.commit()


def _configure_sqlite(connection: sqlite3.Connection, _: object) -> None:
    connection.execute("PRAGMA foreign_keys = ON")
    connection.execute("PRAGMA synchronous = NORMAL")


def _begin_sqlite(connection: Connection) -> None:
    # A reader that later turns writer fails at once if another wrote meanwhile, instead of waiting.
    writes = connection.get_execution_options().get("writes")
    connection.exec_driver_sql("BEGIN IMMEDIATE" if writes else "BEGIN")
