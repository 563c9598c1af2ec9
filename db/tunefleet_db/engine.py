"""Connections and transactions, on PostgreSQL or SQLite."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from sqlalchemy import URL, Connection, NullPool, create_engine, event, make_url, text
from sqlalchemy.exc import ArgumentError, DBAPIError, InterfaceError, OperationalError
from sqlalchemy.orm import Session

from tunefleet.errors import BadInput, Unreachable
from tunefleet.formats import fast_json
from tunefleet_db import bulk
from tunefleet_db.prepared import Prepared
from tunefleet_db.queries import tallies

CHANGES_CHANNEL = "tunefleet"

_BUSY_TIMEOUT_S = 60
_CONNECT_TIMEOUT_S = 5
_STALL_S = 15
_NOTIFY = Prepared(text(f"NOTIFY {CHANGES_CHANNEL}"))


class DatabaseDown(Unreachable):
    """The database did not serve a transaction."""


class Database:
    """`unattended` is for a service that tries again by itself, so that its connections need no
    test before each use. If it freezes in a transaction, PostgreSQL frees its locks."""

    def __init__(self, url: str, pooled: bool = True, unattended: bool = False) -> None:
        self.url = parse_url(url)
        self.is_sqlite = self.url.get_backend_name() == "sqlite"
        options: dict[str, Any] = {"max_overflow": -1} if pooled else {"poolclass": NullPool}
        if self.is_sqlite:
            Path(self.url.database or "").parent.mkdir(mode=0o700, parents=True, exist_ok=True)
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
        if self.is_sqlite:
            event.listen(self.engine, "connect", _configure_sqlite)
            event.listen(self.engine, "begin", _begin_sqlite)
        else:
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
        """Its URL without the password."""
        plain = self.url.set(drivername=self.url.get_backend_name(), query={})
        return plain.render_as_string(hide_password=True)

    @contextmanager
    def read(self) -> Iterator[Session]:
        with (
            self._reporting_outages(),
            self._reader.connect() as connection,
            Session(connection, autoflush=False) as session,
        ):
            yield session
            if not self.is_sqlite:
                # After a rollback, psycopg would prepare every statement again.
                connection.commit()

    @contextmanager
    def write(self, notify: bool = True) -> Iterator[Session]:
        """Commits on success. Unless `notify` is off, that wakes the schedulers."""
        with (
            self._reporting_outages(),
            Session(self._writer, expire_on_commit=False) as session,
            session.begin(),
        ):
            if notify and not self.is_sqlite:
                # It is sent at the commit. Asked for first, it keeps no lock waiting.
                _NOTIFY.run(session)
            yield session
            tallies.store(session)

    def close(self) -> None:
        self.engine.dispose()

    @contextmanager
    def _reporting_outages(self) -> Iterator[None]:
        try:
            yield
        except DBAPIError as error:
            is_outage = isinstance(error, OperationalError | InterfaceError)
            if not (is_outage or error.connection_invalidated):
                raise
            cause = str(error.orig).strip().splitlines()[0]
            raise DatabaseDown(
                f"the database at {self.address} cannot be used "
                f"({cause}); start it, or correct --database or TUNEFLEET_DATABASE_URL"
            ) from error


def parse_url(url: str) -> URL:
    try:
        parsed = make_url(url)
        if parsed.get_backend_name() in ("postgresql", "postgres"):
            return parsed.set(drivername="postgresql+psycopg")
        if parsed.get_backend_name() == "sqlite" and parsed.database not in (None, "", ":memory:"):
            return parsed
    except (ArgumentError, ValueError):
        pass
    raise BadInput(
        "the database's URL must look like postgresql://USER:PASSWORD@HOST/NAME or sqlite:///FILE"
    )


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
