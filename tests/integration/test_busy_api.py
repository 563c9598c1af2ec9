"""What the API still does while its writes, its children or the cores are held up."""

import json
import os
import socket
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from sqlalchemy import text

from tests.support import kernels, rows
from tests.support.api import measured_job
from tests.support.program import holder_of, matmul
from tests.support.waiting import wait_for
from tunefleet.errors import BadInput
from tunefleet.service.children.core_lock import CoreLock
from tunefleet.service.children.handle import Child

CORES = os.sched_getaffinity(0)
CROWD = 45
"""More than the framework has threads."""
on_sqlite = pytest.mark.parametrize("backend", ["sqlite"])


@contextmanager
def writes_blocked(database):
    with database.write(notify=False) as session:
        locking = "LOCK jobs, blobs, tokens, trials IN EXCLUSIVE MODE"
        session.execute(text("SELECT 1" if database.is_sqlite else locking))
        yield


@contextmanager
def timing(api):
    (lock := CoreLock(api.lock_dir)).acquire(CORES, "exclusive")
    try:
        yield
    finally:
        lock.release()


def someone_waits_for_the_cores(api):
    inode = (api.lock_dir / "cores.lock").stat().st_ino
    return any("->" in n and f":{inode} " in n for n in Path("/proc/locks").read_text().split("\n"))


def send(api, stack, method, path, body=""):
    """Returns a function that waits for the answer's status."""
    address = urlsplit(api.url)
    connection = stack.enter_context(socket.create_connection((address.hostname, address.port)))
    head = f"Host: api\r\nAuthorization: Bearer {api.token}\r\nContent-Length: {len(body)}"
    connection.sendall(f"{method} {path} HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
    return lambda: int(connection.recv(4096).split()[1])


def assert_reads_answer(reader):
    for path in ("/healthz", "/readyz", "/metrics", "/v1/devices", "/v1/jobs/job", "/v1/records"):
        assert reader.http.get(path, timeout=30).status_code == 200, path


def test_reads_and_probes_answer_while_crowds_of_every_write_are_blocked(api, database):
    rows.add_job(database)
    reader = holder_of(api, "read")
    crowds = {
        ("POST", "/v1/jobs/job/cancel", ""): {200, 404},
        ("DELETE", "/v1/jobs/job", ""): {204, 404, 409},
        ("POST", "/v1/uploads", "content"): {201},
        ("POST", "/v1/prune", ""): {200},
        ("POST", "/v1/tokens", '{"name": "one"}'): {201, 409},
        ("DELETE", "/v1/tokens/nobody", ""): {404},
    }

    with ExitStack() as stack:
        with writes_blocked(database):
            sent = [(send(api, stack, *request), request) for request in list(crowds) * CROWD]
            wait_for(lambda: len(api.requests_in_hand) >= len(sent), "all of them to arrive")

            assert_reads_answer(reader)

        assert [request for status, request in sent if status() not in crowds[request]] == []


@on_sqlite
def test_reads_and_cancels_answer_while_crowds_wait_for_few_children(api, database, monkeypatch):
    trial, reader, children = measured_job(database), holder_of(api, "read"), set()
    crowds = [
        ("POST", "/v1/jobs", json.dumps({"workloads": [matmul(3, 5, 7)]})),
        ("GET", "/v1/jobs/job/export"),
        ("GET", f"/v1/kernels/{trial}"),
    ]

    def run(child, *_):
        children.add(child)
        wait_for(released.exists, "the test to end")
        raise BadInput("released")

    released = api.site.folder / "released"
    monkeypatch.setattr(Child, "run", run)
    with ExitStack() as stack:
        stack.callback(released.touch)
        sent = [send(api, stack, *request) for request in crowds * CROWD]
        wait_for(lambda: len(api.requests_in_hand) >= len(sent) and children, "them to arrive")

        assert_reads_answer(reader)
        assert api.http.post("/v1/jobs/job/cancel").json()["state"] == "cancelled"
        assert len(children) <= 8

        released.touch()
        assert {status() for status in sent} == {422}


@on_sqlite
def test_no_child_runs_while_a_submit_holds_the_write_lock(api, database, monkeypatch):
    run, steps = Child.run, []

    def run_beside_a_write(child, step, *arguments):
        with closing(sqlite3.connect(database.url.database, timeout=0)) as connection:
            connection.execute("BEGIN IMMEDIATE")
        steps.append(step.function)
        return run(child, step, *arguments)

    monkeypatch.setattr(Child, "run", run_beside_a_write)
    first, renamed = ({"tvmscript": kernels.plain_matmul(8, 8, 8, block=block)} for block in "PQ")

    jobs = [api.job(api.submit(first, renamed)), api.job(api.submit(renamed))]

    assert len({task["id"] for job in jobs for task in job["tasks"]}) == 1
    assert steps.count("match_workload") == 2


def test_jobs_that_arrive_together_share_their_new_workloads_and_tasks(api):
    workloads = [matmul(2, 3, k) for k in range(2, 6)]
    orders = [workloads, workloads[::-1]] * 2

    with ThreadPoolExecutor(len(orders)) as threads:
        jobs = list(threads.map(lambda order: api.job(api.submit(*order)), orders))

    assert len({(task["name"], task["id"]) for job in jobs for task in job["tasks"]}) == 4


@on_sqlite
def test_parsing_exporting_and_listing_wait_for_a_timing(api, database):
    trial = measured_job(database)
    for *request, expected in [
        ("POST", "/v1/jobs", json.dumps({"workloads": [matmul(3, 5, 7)]}), 201),
        ("GET", "/v1/jobs/job/export", 200),
        ("GET", f"/v1/kernels/{trial}", 200),
    ]:
        with ExitStack() as stack:
            with timing(api):
                status = send(api, stack, *request)
                wait_for(lambda: someone_waits_for_the_cores(api), f"{request} to wait", 30)

            assert status() == expected
