"""Waits until someone has written to the database, so that the scheduler need not poll rows."""

import threading
import time
from typing import Any

from tunefleet_db.engine import CHANGES_CHANNEL, Database

_POLL_S = 0.01


class ChangeWatcher:
    """Only a hint: a missed change costs the caller's timeout, and nothing else."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._connection: Any = None
        self._version: object = None
        self._woken = threading.Event()

    def wait(self, timeout_s: float) -> None:
        try:
            if self._connection is None:
                self._connect()
                return
            deadline = time.monotonic() + timeout_s
            while not self._has_changed() and time.monotonic() < deadline:
                if self._woken.wait(_POLL_S):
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
            connection.close()

    def _connect(self) -> None:
        pooled = self._database.engine.raw_connection()
        self._connection = pooled.driver_connection
        pooled.detach()
        self._keep_open = pooled
        if not self._database.is_sqlite:
            self._connection.autocommit = True
            self._connection.execute(f"LISTEN {CHANGES_CHANNEL}")

    def _has_changed(self) -> bool:
        """Neither question costs the server anything, or reads a row."""
        if not self._database.is_sqlite:
            return bool(list(self._connection.notifies(timeout=0)))
        seen = self._version
        self._version = self._connection.execute("PRAGMA data_version").fetchall()
        return bool(self._version != seen)
