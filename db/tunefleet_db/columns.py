"""Column types and the clock, alike on PostgreSQL and SQLite."""

import json
from datetime import UTC, datetime
from typing import Any

from pydantic import BaseModel
from sqlalchemy import (
    JSON,
    BigInteger,
    ColumnElement,
    DateTime,
    Dialect,
    Double,
    Integer,
    TypeDecorator,
    bindparam,
    func,
    literal_column,
    select,
)
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.orm import Session
from sqlalchemy.sql.functions import FunctionElement
from sqlalchemy.types import UserDefinedType

# SQLite numbers rows by itself only for a column declared as plain INTEGER.
RowId = BigInteger().with_variant(Integer(), "sqlite")

ONE: ColumnElement[int] = literal_column("1")
"""As a limit. With a parameter there, PostgreSQL would plan the query again each time."""


class Timestamp(TypeDecorator[datetime]):
    """Always UTC. SQLite would drop the zone."""

    impl = DateTime(timezone=True)
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and value.astimezone(UTC)

    def process_result_value(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and (value.astimezone(UTC) if value.tzinfo else value.replace(tzinfo=UTC))


class Document(TypeDecorator[Any]):
    """A Pydantic model, stored as JSON."""

    impl = JSON
    cache_ok = True

    def __init__(self, model: type[BaseModel]) -> None:
        super().__init__()
        self.model = model

    def process_bind_param(self, value: BaseModel | None, dialect: Dialect) -> Any:
        return value and value.model_dump(mode="json")

    def process_result_value(self, value: Any, dialect: Dialect) -> BaseModel | None:
        return None if value is None else self.model.model_validate(value)


class Now(FunctionElement[datetime]):
    """The database's clock. Leases never depend on a worker's."""

    type = Timestamp()
    inherit_cache = True


@compiles(Now)
def _postgresql_now(*_: Any, **__: Any) -> str:
    return "clock_timestamp()"


@compiles(Now, "sqlite")
def _sqlite_now(*_: Any, **__: Any) -> str:
    return "strftime('%Y-%m-%d %H:%M:%f000', 'now')"


class FromNow(FunctionElement[datetime]):
    """The seconds in the named parameter, after `Now`."""

    type = Timestamp()
    inherit_cache = True

    def __init__(self, parameter: str) -> None:
        super().__init__(bindparam(parameter, type_=Double))


@compiles(FromNow)
def _postgresql_from_now(element: FromNow, compiler: Any, **options: Any) -> str:
    seconds = compiler.process(element.clauses, **options)
    return f"clock_timestamp() + make_interval(secs => {seconds})"


@compiles(FromNow, "sqlite")
def _sqlite_from_now(element: FromNow, compiler: Any, **options: Any) -> str:
    seconds = compiler.process(element.clauses, **options)
    return f"strftime('%Y-%m-%d %H:%M:%f000', 'now', printf('%f seconds', {seconds}))"


class Unhurried(FunctionElement[str]):
    """A statement that returns this commits without waiting for the disk, or for a standby.

    It is for a lease, which is soon renewed again if a crash takes the last renewal.
    """

    inherit_cache = True


@compiles(Unhurried)
def _postgresql_unhurried(*_: Any, **__: Any) -> str:
    return "set_config('synchronous_commit', 'off', true)"


@compiles(Unhurried, "sqlite")
def _sqlite_unhurried(*_: Any, **__: Any) -> str:
    return "NULL"


_ASK_THE_TIME = select(Now())


def now(session: Session) -> datetime:
    """Read once a session, when it is first asked for."""
    if "now" not in session.info:
        session.info["now"] = session.connection().scalar(_ASK_THE_TIME)
    moment: datetime = session.info["now"]
    return moment


def note_time(session: Session, moment: datetime) -> None:
    """A query that has read `Now` anyway saves `now` from asking."""
    session.info.setdefault("now", moment)


class _List(UserDefinedType[Any]):
    cache_ok = True

    def bind_processor(self, dialect: Dialect) -> Any:
        return json.dumps if dialect.name == "sqlite" else None


class IsAmong(FunctionElement[bool]):
    """Like `in_` with a named parameter, but one statement serves lists of any length."""

    inherit_cache = True

    def __init__(self, column: Any, parameter: str) -> None:
        super().__init__(column, bindparam(parameter, type_=_List()))


@compiles(IsAmong)
def _postgresql_among(element: IsAmong, compiler: Any, **options: Any) -> str:
    column, values = (compiler.process(clause, **options) for clause in element.clauses)
    return f"{column} = ANY({values})"


@compiles(IsAmong, "sqlite")
def _sqlite_among(element: IsAmong, compiler: Any, **options: Any) -> str:
    column, values = (compiler.process(clause, **options) for clause in element.clauses)
    return f"{column} IN (SELECT value FROM json_each({values}))"


def unindexed(column: Any) -> ColumnElement[Any]:
    """For a condition that PostgreSQL takes for a rare one, and would read a whole index for."""
    return func.coalesce(column, column)


def upsert(session: Session, table: type[Any]) -> sqlite.Insert | postgresql.Insert:
    """An insert that takes `on_conflict_do_update`."""
    is_sqlite = session.get_bind().dialect.name == "sqlite"
    return sqlite.insert(table) if is_sqlite else postgresql.insert(table)
