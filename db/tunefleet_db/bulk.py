"""Writes many rows in one statement.

PostgreSQL parses a table's constraints and index conditions anew for each statement that it runs,
which takes longer than writing a row. So it gets each column as an array. SQLite has no arrays,
and no round trips to save.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, cast

from sqlalchemy import (
    ARRAY,
    JSON,
    ColumnDefault,
    Executable,
    Table,
    bindparam,
    func,
    select,
    update,
)
from sqlalchemy import cast as sql_cast
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.orm import Session

from tunefleet.formats import fast_json
from tunefleet_db.prepared import Prepared
from tunefleet_db.tables import Row

Values = Mapping[str, Any]
Insert = sqlite.Insert | postgresql.Insert
OnConflict = Callable[[Insert], Insert]


class BinaryArray(list[Any]):
    """Sent in binary form, where psycopg would escape each quote of a plain list in Python."""


def insert_rows(
    session: Session,
    model: type[Row],
    rows: Sequence[Values],
    on_conflict: OnConflict | None = None,
) -> None:
    """In their order. All name the same columns, and any whose default is a function."""
    if rows:
        table, connection = cast(Table, model.__table__), session.connection()
        if connection.dialect.name == "sqlite":
            connection.execute(_insert_each(table, on_conflict), rows)
        else:
            _insert_all(table, tuple(rows[0]), on_conflict).run(session, **as_arrays(table, rows))


def update_rows(session: Session, model: type[Row], rows: Sequence[Values]) -> None:
    """Each is found by its `id`, and all name the same columns. Loaded objects stay as they are."""
    if rows:
        table, connection = cast(Table, model.__table__), session.connection()
        if connection.dialect.name == "sqlite":
            renamed = [{_parameter(name): value for name, value in row.items()} for row in rows]
            connection.execute(_update_each(table, tuple(rows[0])), renamed)
        else:
            _update_all(table, tuple(rows[0])).run(session, **as_arrays(table, rows))


def _parameter(column: str) -> str:
    return f"new_{column}"


def as_arrays(table: Table, rows: Sequence[Values]) -> dict[str, BinaryArray | None]:
    """An array of nothing but NULL has no type to send, and `unnest` pads a missing one so."""
    arrays: dict[str, BinaryArray | None] = {}
    for name in rows[0]:
        values = [row[name] for row in rows]
        if isinstance(kind := table.c[name].type, JSON):
            values = list(map(fast_json.dumps, values))
        elif kind.python_type is float:
            values = [None if value is None else float(value) for value in values]
        arrays[_parameter(name)] = None if values.count(None) == len(rows) else BinaryArray(values)
    return arrays


def unnested(table: Table, names: tuple[str, ...]) -> Any:
    """The rows that `as_arrays` gives the parameters for."""
    arrays = (sql_cast(bindparam(_parameter(name)), ARRAY(table.c[name].type)) for name in names)
    return func.unnest(*arrays).table_valued(*names).render_derived()


@cache
def _insert_each(table: Table, on_conflict: OnConflict | None) -> Executable:
    return on_conflict(sqlite.insert(table)) if on_conflict else sqlite.insert(table)


@cache
def _insert_all(table: Table, names: tuple[str, ...], on_conflict: OnConflict | None) -> Prepared:
    defaults = {
        column.name: column.default.arg
        for column in table.c
        if column.name not in names and isinstance(column.default, ColumnDefault)
    }
    rows = select(
        unnested(table, names), *(sql_cast(v, table.c[n].type) for n, v in defaults.items())
    )
    statement = postgresql.insert(table).from_select([*names, *defaults], rows)
    return Prepared(on_conflict(statement) if on_conflict else statement)


@cache
def _update_each(table: Table, names: tuple[str, ...]) -> Executable:
    values = {name: bindparam(_parameter(name), type_=table.c[name].type) for name in names}
    return update(table).where(table.c.id == values.pop("id")).values(values)


@cache
def _update_all(table: Table, names: tuple[str, ...]) -> Prepared:
    values = dict(unnested(table, names).c.items())
    return Prepared(update(table).where(table.c.id == values.pop("id")).values(values))
