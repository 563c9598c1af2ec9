"""Connections and transactions, on PostgreSQL or SQLite."""

import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, NullPool, create_engine, event
from sqlalchemy.exc import DBAPIError, DisconnectionError, InterfaceError, OperationalError
from sqlalchemy.orm import Session

from tunefleet.formats import fast_json
from tunefleet.service.settings import load_settings
from tunefleet_db import outages, probes
from tunefleet_db.object_stores import ObjectStores
from tunefleet_db.outages import DatabaseDown, DatabaseUnwritable, Refusal
from tunefleet_db.queries import tallies
from tunefleet_db.urls import address_of, parse_url

_BUSY_TIMEOUT_S = 60
_PROBE_EVERY_S = 1.0
_NEVER = float("-inf")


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
            options["use_native_hstore"] = False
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
            # Imported here so that a cluster on SQLite does not wait for the driver.
            from tunefleet_db import postgresql

            postgresql.set_up(self.engine, unattended)
        self._reader = self.engine.execution_options(reads=True)
        self._writer = self.engine.execution_options(writes=True)
        self._stepper = self.engine.execution_options(writes=True, stepwise=True)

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
            yield session
            tallies.store(session, notify)
        if self._probed[1] is not None:
            self._probed = _NEVER, None

    @contextmanager
    def stepwise(self) -> Iterator[Session]:
        """For statements that need no transaction around them, which takes two round trips."""
        with (
            self.reporting_outages(),
            Session(self._stepper, expire_on_commit=False, info={"database": self}) as session,
            session.begin(),
        ):
            yield session

    def round_trip_s(self) -> float:
        if self.is_sqlite:
            return 0
        with self.stepwise() as session:
            connection, started = session.connection(), time.monotonic()
            connection.exec_driver_sql("SELECT 1")
            return time.monotonic() - started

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


def _configure_sqlite(connection: sqlite3.Connection, _: object) -> None:
    connection.execute("PRAGMA foreign_keys = ON")
    connection.execute("PRAGMA synchronous = NORMAL")


def _begin_sqlite(connection: Connection) -> None:
    # A reader that later turns writer fails at once if another wrote meanwhile, instead of waiting.
    writes = connection.get_execution_options().get("writes")
    connection.exec_driver_sql("BEGIN IMMEDIATE" if writes else "BEGIN")
