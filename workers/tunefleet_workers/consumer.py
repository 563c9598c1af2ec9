"""Runs a Celery worker on its queues, and keeps its row in the database alive."""

import logging
import os
import socket
import threading
import uuid
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import psutil
from celery import signals
from celery.exceptions import SecurityWarning

from tunefleet.errors import Unreachable
from tunefleet.host.versions import tvm_version
from tunefleet.protocol import queues
from tunefleet.service import logs
from tunefleet.service.broker import create_app
from tunefleet.service.launch import Launch
from tunefleet.service.running import show_alive
from tunefleet.service.settings import Settings
from tunefleet_db.engine import Database
from tunefleet_db.queries import cluster, fleet
from tunefleet_db.tables import Stage, Worker
from tunefleet_workers.standby import Standby

Handler = Callable[[dict[str, Any]], str]
"""Works on one message, and returns a line that says what came of it."""

_BEATS_PER_LEASE = 5

log = logging.getLogger(__name__)


def new_worker(
    launch: Launch, stage: Stage, names: list[str], slots: int, device_id: int | None = None
) -> Worker:
    return Worker(
        id=uuid.uuid4().hex,
        stage=stage,
        queues=names,
        slots=slots,
        host=socket.gethostname(),
        pid=os.getpid(),
        supervisor_pid=launch.supervisor_pid,
        device_id=device_id,
        tvm_version=tvm_version(),
    )


def consume(
    settings: Settings,
    launch: Launch,
    worker: Worker,
    label: str,
    make_handler: Callable[[Standby], Handler],
) -> None:
    """`make_handler` is called once in each of Celery's pool processes."""
    app = create_app(settings.broker)
    app.conf.worker_send_task_events = launch.watched
    handler, standby = cache(make_handler), Standby()

    def work(message: dict[str, Any]) -> str:
        with logs.about(job=message["job"], task=message["task"], batch=message["batch"]):
            summary = handler(standby)(message)
            log.info("%s", summary)
        return summary

    app.task(name=queues.BUILD_TASK if worker.stage == "build" else queues.MEASURE_TASK)(work)
    # Celery's warning about root advises a flag that this program does not have.
    warnings.filterwarnings("ignore", category=SecurityWarning)
    heartbeat = _Heartbeat(settings, worker)
    signals.worker_ready.connect(lambda **_: heartbeat.start(), weak=False)
    signals.worker_shutting_down.connect(lambda **_: heartbeat.stopping.set(), weak=False)
    signals.worker_shutting_down.connect(lambda **_: standby.stop(), weak=False)
    signals.worker_before_create_process.connect(lambda **_: heartbeat.renewed.set(), weak=False)
    log.info("%s takes batches from %s", label, ", ".join(worker.queues))
    try:
        # Prefork, because the solo pool sends no heartbeats while it works.
        app.Worker(
            hostname=f"{label}.{worker.pid}@{worker.host}",
            queues=worker.queues,
            pool_cls="prefork",
            concurrency=worker.slots,
            without_gossip=True,
            without_mingle=True,
            quiet=True,
            loglevel="WARNING",
        ).start()
    finally:
        heartbeat.leave()


class _Heartbeat(threading.Thread):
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
            fleet.forget_ended_workers(
                session,
                self._worker.host,
                lambda pid: pid == self._worker.pid or not psutil.pid_exists(pid),
            )
        first, fault = True, None
        trouble: str | None = None
        while not self.stopping.is_set():
            try:
                with self._connected, self._database.write(notify=first) as session:
                    fleet.beat(session, self._worker, self._settings.lease_s)
                    wanted, is_renewed = cluster.tvm_version(session), self.renewed.is_set()
                    if is_renewed:
                        fleet.set_fault(session, self._worker.id, None)
                if is_renewed:
                    self.renewed.clear()
                first, said = False, fault
                trouble = None
                if (fault := fleet.version_fault(self._worker.tvm_version, wanted)) and not said:
                    log.error("this worker takes no work: %s", fault)
            except Exception as error:
                if str(error) != trouble:
                    log.warning("waiting: %s", trouble := str(error))
            show_alive(self._settings)
            self.stopping.wait(self._settings.lease_s / _BEATS_PER_LEASE)

    def leave(self) -> None:
        self.stopping.set()
        with suppress(Unreachable), self._connected, self._database.write() as session:
            fleet.forget_worker(session, self._worker.id)
