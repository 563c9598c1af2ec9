"""Waits until someone has written to the database, so that the scheduler need not poll rows."""

import threading
import time
from contextlib import suppress
from typing import Any

from tunefleet_db.engine import Database

_SQLITE = "PRAGMA data_version"
_POSTGRESQL = "SELECT count(*), max(id) FROM journal"
"""Not LISTEN, which no pooler carries. And each NOTIFY would lock the server until its commit."""
_SHORTEST_PAUSE_S, _LONGEST_PAUSE_S = 0.01, 0.1
_PAUSE_PER_QUIET = 0.05


class ChangeWatcher:
    """Only a hint: a missed change costs the caller's timeout, and nothing else."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._connection: Any = None
        self._version: object = None
        self._changed_at = time.monotonic()
        self._woken = threading.Event()

    def wait(self, timeout_s: float) -> None:
        try:
            deadline = time.monotonic() + timeout_s
            while not self._has_changed() and time.monotonic() < deadline:
                if self._woken.wait(self._pause_s()):
                    break
            self._woken.clear()
        except Exception:
            self.close()
            time.sleep(timeout_s)

    def wake(self) -> None:
        """From any thread: end the wait soon, for a change that is not in the database."""
        self._woken.set()

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            with suppress(Exception):
                connection.close()

    def _pause_s(self) -> float:
        """Asking a server wakes it, perhaps on cores that are timing a kernel."""
        quiet_s = 0 if self._database.is_sqlite else time.monotonic() - self._changed_at
        return min(_SHORTEST_PAUSE_S + _PAUSE_PER_QUIET * quiet_s, _LONGEST_PAUSE_S)

    def _has_changed(self) -> bool:
        if self._connection is None:
            self._keep_open = self._database.engine.raw_connection()
            self._connection = self._keep_open.driver_connection
            self._keep_open.detach()
        question = _SQLITE if self._database.is_sqlite else _POSTGRESQL
        seen, self._version = self._version, self._connection.execute(question).fetchall()
        if has_changed := bool(self._version != seen):
            self._changed_at = time.monotonic()
        return has_changed
