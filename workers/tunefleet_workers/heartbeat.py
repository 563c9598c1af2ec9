"""Keeps a worker's row in the database alive."""

import logging
import os
import threading
from contextlib import suppress

import psutil

from tunefleet.errors import Unreachable
from tunefleet.service.running import show_alive
from tunefleet.service.settings import Settings
from tunefleet_db.engine import Database
from tunefleet_db.queries import cluster, workers
from tunefleet_db.tables import Worker

_BEATS_PER_LEASE = 3

log = logging.getLogger(__name__)


class Heartbeat(threading.Thread):
    def __init__(self, settings: Settings, worker: Worker) -> None:
        super().__init__(name="heartbeat", daemon=True)
        self.stopping = threading.Event()
        self.renewed = threading.Event()
        """A new pool process must find a fault for itself, or nobody would ever clear it."""
        self._worker = worker
        self._settings = settings
        self._database = Database(settings.database, unattended=True)
        self._connected = threading.Lock()
        release = self._connected.release
        os.register_at_fork(
            before=self._disconnect, after_in_parent=release, after_in_child=release
        )

    def _disconnect(self) -> None:
        """Celery forks from this process, and a connection must never cross a fork."""
        self._connected.acquire()
        self._database.close()

    def run(self) -> None:
        with suppress(Unreachable), self._connected, self._database.write() as session:
            # In a container that was restarted, one had this very process id.
            workers.forget_ended(
                session,
                self._worker.host,
                lambda pid: pid == self._worker.pid or not psutil.pid_exists(pid),
            )
        first, fault = True, None
        trouble: str | None = None
        while not self.stopping.is_set():
            try:
                writing = self._database.write if first else self._database.stepwise
                with self._connected, writing() as session:
                    wanted = workers.beat(session, self._worker, self._settings.lease_s)
                    if is_renewed := self.renewed.is_set():
                        workers.set_fault(session, self._worker.id, None)
                if is_renewed:
                    self.renewed.clear()
                first, said = False, fault
                trouble = None
                if (fault := cluster.version_fault(self._worker.tvm_version, wanted)) and not said:
                    log.error("this worker takes no work: %s", fault)
            except Exception as error:
                if str(error) != trouble:
                    log.warning("waiting: %s", trouble := str(error))
            show_alive(self._settings)
            self.stopping.wait(self._settings.lease_s / _BEATS_PER_LEASE)

    def leave(self) -> None:
        self.stopping.set()
        with suppress(Unreachable), self._connected, self._database.write() as session:
            workers.forget(session, self._worker.id)
