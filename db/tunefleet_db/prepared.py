"""Statements that every batch needs, run with as little Python as can be.

On PostgreSQL, SQLAlchemy's work around a statement takes longer than the driver's. So it compiles
each once, and the driver then runs it on a cursor that is kept, inside the session's transaction.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from sqlalchemy import ClauseElement, Connection, Executable
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import Session


class Prepared:
    """For plain values only: no column type converts them, and a list needs `IsAmong`.

    It neither flushes the session, nor refreshes the objects in it.
    """

    def __init__(self, statement: Executable) -> None:
        self._statement = statement
        self._compiled: tuple[str, dict[str, Any]] | None = None

    def rows(self, session: Session, **values: object) -> Sequence[Any]:
        rows: Sequence[Any] = self._execute(session.connection(), values).fetchall()
        return rows

    def run(self, session: Session, **values: object) -> int:
        """Returns how many rows it changed."""
        return int(self._execute(session.connection(), values).rowcount)

    def _execute(self, connection: Connection, values: dict[str, object]) -> Any:
        if connection.dialect.name == "sqlite":
            return connection.execute(self._statement, values)
        if self._compiled is None:
            assert isinstance(self._statement, ClauseElement)
            compiled = self._statement.compile(connection)
            self._compiled = compiled.string, dict(compiled.params or {})
        sql, constants = self._compiled
        with using_the_driver(connection, sql) as driver:
            if (cursor := connection.info.get(self)) is None:
                # As text, a blob is twice as long, and both ends must convert it.
                cursor = connection.info[self] = driver.cursor(binary=True)
            return cursor.execute(sql, constants | values)


@contextmanager
def using_the_driver(connection: Connection, sql: str) -> Iterator[Any]:
    """Its errors become what SQLAlchemy would have made of them."""
    driver: Any = connection.connection.driver_connection
    try:
        yield driver
    except driver.Error as error:
        if is_lost := driver.closed:
            connection.invalidate(error)
        raise DBAPIError.instance(
            sql, None, error, driver.Error, connection_invalidated=is_lost
        ) from error
