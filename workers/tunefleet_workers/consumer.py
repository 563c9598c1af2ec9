"""Runs a Celery worker on its queues."""

import logging
import os
import socket
import uuid
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

from celery import signals
from celery.exceptions import CPendingDeprecationWarning, SecurityWarning

from tunefleet.protocol import queues
from tunefleet.service import logs
from tunefleet.service.broker import create_app
from tunefleet.service.launch import Launch
from tunefleet.service.settings import Settings
from tunefleet_db import schema
from tunefleet_db.tables import Stage, Worker
from tunefleet_workers.heartbeat import Heartbeat
from tunefleet_workers.standby import Standby

Handler = Callable[[dict[str, Any]], str]
"""Works on one message, and returns a line that says what came of it."""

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
        tvm_version=schema.own_version(),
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
    # So does the one about a lost broker. A batch goes on without it.
    warnings.filterwarnings("ignore", category=CPendingDeprecationWarning)
    heartbeat = Heartbeat(settings, worker)
    signals.worker_ready.connect(lambda **_: heartbeat.start(), weak=False)
    signals.worker_shutting_down.connect(lambda **_: heartbeat.stopping.set(), weak=False)
    signals.worker_shutting_down.connect(lambda **_: standby.stop(), weak=False)
    signals.worker_before_create_process.connect(lambda **_: heartbeat.renewed.set(), weak=False)
    signals.worker_process_shutdown.connect(lambda **_: standby.leave(), weak=False)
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
