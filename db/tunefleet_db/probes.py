"""Asks whether a database would take writes. It changes nothing, and waits for no writer."""

import os
from pathlib import Path
from typing import Any

from tunefleet.host import disks
from tunefleet_db import outages
from tunefleet_db.outages import Refusal

_WRITE_A_ROW = """
SET LOCAL lock_timeout = 100; SET LOCAL synchronous_commit = off;
UPDATE cluster SET id = id WHERE id IN (SELECT id FROM cluster FOR UPDATE SKIP LOCKED)
"""
# On a full disk, rows still fit into the pages that a table already has.
_TAKE_NEW_PAGES = """
CREATE TEMPORARY TABLE IF NOT EXISTS room (filler text) ON COMMIT DELETE ROWS;
INSERT INTO room SELECT repeat('x', 1000) FROM generate_series(1, 250)
"""


def of_sqlite(path: Path) -> Refusal | None:
    """It never opens the file, since closing it would drop this process's locks."""
    parts = path.parent, path, Path(f"{path}-wal"), Path(f"{path}-shm")
    if any(part.exists() and not os.access(part, os.W_OK) for part in parts):
        return outages.READ_ONLY_FILE
    return outages.FULL if disks.is_full(path.parent) else None


def of_postgresql(connection: Any) -> Refusal | None:
    """`connection` is psycopg's."""
    if refusal := _refusal_of(connection, _WRITE_A_ROW):
        return refusal
    # Its user may be denied temporary tables, which nothing else needs.
    refusal = _refusal_of(connection, _TAKE_NEW_PAGES)
    return None if refusal is outages.NOT_ALLOWED else refusal


def _refusal_of(connection: Any, statements: str) -> Refusal | None:
    try:
        with connection.transaction():
            connection.execute(statements, prepare=False)
    except connection.Error as error:
        return outages.refusal_in(error)
    return None
