"""The API alone, in a thread of the test's own process, where it starts at once."""

import socket
import threading
from contextlib import contextmanager

import uvicorn

from tests.support import kernels, rows
from tests.support.program import Cluster
from tests.support.waiting import wait_for
from tunefleet.service.settings import Settings
from tunefleet_db.queries import fleet
from tunefleet_db.tables import Link
from tunefleet_scheduler.api.app import create_app


@contextmanager
def serving(database, nursery, site):
    """It knows one device, and has a core lock of its own."""
    with database.write() as session:
        fleet.register_device(session, rows.CLASS, kernels.HARDWARE, "host", "cpu:0-1", [0, 1])
    settings = Settings(home=site.home, lock_dir=site.folder / "locks")
    app = create_app(settings, database, nursery, "letmein")
    config = uvicorn.Config(app, log_config=None, ws="none", timeout_graceful_shutdown=2)
    server, listener = uvicorn.Server(config), socket.create_server(("127.0.0.1", 0), backlog=1024)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    api = Cluster(f"http://127.0.0.1:{listener.getsockname()[1]}", "letmein", site)
    api.lock_dir, api.requests_in_hand = settings.lock_dir, server.server_state.tasks
    thread = threading.Thread(target=server.run, args=([listener],))
    thread.start()
    try:
        wait_for(lambda: server.started, "the API")
        yield api
    finally:
        api.http.close()
        server.should_exit = True
        thread.join()


def measured_job(database, job_id="job"):
    """A job that can be exported, of rows alone. Returns its trial's id."""
    link = rows.add_job(database, job_id)
    with database.write() as session:
        session.get_one(Link, link).argument_names = ["A", "B", "C"]
    return rows.measure(database, link, [rows.trial("C")], lambda _, n: rows.timed(n, 1e-3))[0]


def upload(api, content):
    response = api.http.post("/v1/uploads", content=content)
    assert response.status_code == 201, response.text
    return response.json()["id"]
