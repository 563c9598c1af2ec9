"""`tunefleet flower`: Flower on the cluster's broker, behind the admin token."""

import logging
import os
import socket

from flower.app import Flower
from flower.options import options
from flower.urls import settings as web_settings
from flower.views.monitor import Metrics
from tornado import web
from tornado.httpserver import HTTPServer
from tornado.ioloop import PeriodicCallback

from tunefleet.local.home import Home
from tunefleet.service.broker import create_app
from tunefleet.service.launch import Launch, Service
from tunefleet.service.listening import listen
from tunefleet.service.running import run_service
from tunefleet.service.settings import FLOWER_PORT, Settings

_LOOK_FOR_WORKERS_MS = 1000
_FOLDER_POLL_S = 0.1
_TASKS_KEPT = 10_000
_OFFLINE_WORKERS_KEPT_S = 3600


class _GuardedMetrics(Metrics):  # type: ignore[misc]
    """Flower's own needs no login."""

    def prepare(self) -> None:
        if not self.current_user:
            raise web.HTTPError(401)


def main(settings: Settings, launch: Launch) -> None:
    if launch.listener_fd is None:
        port = FLOWER_PORT if settings.flower_port is None else settings.flower_port
        listener = listen(settings.host, port)
    else:
        listener = socket.socket(fileno=launch.listener_fd)
    listener.setblocking(False)
    options.basic_auth = [f"admin:{Home(settings).admin_token()}"]
    # Cancelling and scaling belong to the database. Done through Celery, they would mislead it.
    options.read_only = True
    options.enable_events = False
    options.max_tasks = _TASKS_KEPT
    options.purge_offline_workers = _OFFLINE_WORKERS_KEPT_S
    options.tasks_columns = "name,state,args,result,received,runtime,worker"
    app = create_app(settings.broker)
    if settings.broker.startswith("file://"):
        app.conf.broker_transport_options["polling_interval"] = _FOLDER_POLL_S
    # Flower warns whenever no worker answers, as on every start.
    for name in ("flower.inspector", "tornado.access"):
        logging.getLogger(name).setLevel(logging.ERROR)

    flower = Flower(capp=app, options=options, **web_settings)
    flower.add_handlers(r".*", [(r"/metrics", _GuardedMetrics)])
    HTTPServer(flower).add_sockets([listener])
    PeriodicCallback(lambda: _inspect_new_workers(flower), _LOOK_FOR_WORKERS_MS).start()
    try:
        flower.start()
    except (SystemExit, KeyboardInterrupt):
        # Its threads may be waiting for the broker, and it has nothing to save.
        os._exit(0)


def _inspect_new_workers(flower: Flower) -> None:
    """Flower's API would list only those that were running when it started."""
    for name, worker in list(flower.events.state.workers.items()):
        if worker.alive and name not in flower.workers:
            flower.update_workers(name)


if __name__ == "__main__":
    run_service(Service.FLOWER, main)
