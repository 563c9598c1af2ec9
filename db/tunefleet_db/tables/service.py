"""What running the service needs beside tuning: counters and tokens."""

from datetime import datetime

from sqlalchemy import JSON
from sqlalchemy.orm import Mapped, mapped_column

from tunefleet.protocol.access import Scope
from tunefleet_db.columns import RowId
from tunefleet_db.tables.base import Row


class Tally(Row):
    """A counter behind `/metrics`."""

    __tablename__ = "tallies"

    name: Mapped[str] = mapped_column(primary_key=True)
    labels: Mapped[str] = mapped_column(primary_key=True)
    """A JSON list."""
    value: Mapped[float]


class JournalEntry(Row):
    """What one write adds to the counters. It is there until a scheduler has added it to them."""

    __tablename__ = "journal"

    id: Mapped[int] = mapped_column(RowId, primary_key=True)
    tallies: Mapped[str]
    """A JSON list of names, labels and amounts."""


class Token(Row):
    """The row stays after a revocation, so that its name never comes to mean someone else."""

    __tablename__ = "tokens"

    id: Mapped[int] = mapped_column(RowId, primary_key=True)
    name: Mapped[str] = mapped_column(unique=True)
    digest: Mapped[str] = mapped_column(unique=True)
    scopes: Mapped[list[Scope]] = mapped_column(JSON)
    created_at: Mapped[datetime]
    revoked_at: Mapped[datetime | None]
