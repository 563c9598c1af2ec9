"""What every table is declared with."""

from datetime import datetime
from typing import Any, get_args

from sqlalchemy import CheckConstraint, Double, Index, MetaData, Text, text
from sqlalchemy.orm import DeclarativeBase

from tunefleet_db.columns import Timestamp


class Row(DeclarativeBase):
    type_annotation_map = {str: Text, float: Double, datetime: Timestamp}  # noqa: RUF012
    metadata = MetaData(
        naming_convention={
            "pk": "%(table_name)s_pkey",
            "fk": "%(table_name)s_%(column_0_name)s_fkey",
            "ix": "%(table_name)s_by_%(column_0_name)s",
            "uq": "%(table_name)s_unique_%(column_0_name)s",
            "ck": "%(table_name)s_%(constraint_name)s",
        }
    )


def one_of(column: str, values: Any) -> CheckConstraint:
    listed = ", ".join(repr(value) for value in get_args(values))
    return CheckConstraint(f"{column} IN ({listed})", name=f"{column}_is_known")


def partial_index(name: str, *columns: str, where: str, unique: bool = False) -> Index:
    condition = text(where)
    return Index(name, *columns, unique=unique, postgresql_where=condition, sqlite_where=condition)
