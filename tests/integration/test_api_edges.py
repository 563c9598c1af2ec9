"""Tokens that end, keys that collide, numbers that add up and disks that fill."""

import errno
import json
import os
import tempfile
import types

import pytest
from sqlalchemy import update

from tests.support import rows
from tests.support.api import upload
from tests.support.program import Cluster, holder_of, matmul
from tunefleet.core.limits import MAX_JOB_TRIALS, MAX_TRIALS
from tunefleet.protocol import access
from tunefleet.service.children.handle import Child
from tunefleet_db.tables import Job
from tunefleet_scheduler.api import callers, export

FINE = matmul(3, 5, 7)
on_sqlite = pytest.mark.parametrize("backend", ["sqlite"])


@on_sqlite
@pytest.mark.parametrize("kind", ["token", "ticket"])
def test_a_stream_ends_with_its_token(api, database, monkeypatch, kind):
    rows.add_job(database)
    clock = types.SimpleNamespace(time=lambda: 0)
    monkeypatch.setattr(callers, "time", clock)
    holder = holder_of(api, "read")
    watcher = holder if kind == "token" else Cluster(api.url, access.new_ticket(api.token, 0), None)

    with watcher.http.stream("GET", "/v1/jobs/job/events") as response:
        lines = filter(None, response.iter_lines())
        assert next(lines) == "event: job"
        api.http.delete(f"/v1/tokens/{holder.name}")
        clock.time = lambda: access.TICKET_LIFE_S
        api.http.post("/v1/jobs/job/cancel")
        rest = [line for line in lines if line != ":"][1:]

    assert rest[-2] == "event: end"
    assert "the token was refused" in json.loads(rest[-1].removeprefix("data: "))["error"]


@on_sqlite
@pytest.mark.parametrize("path", ["/v1/jobs", "/v1/uploads"])
def test_a_request_whose_token_is_revoked_on_the_way_stores_nothing(api, path):
    holder = holder_of(api, "submit")

    def body():
        # More than the sockets hold, so the server has begun to read, and has checked the token.
        yield b" " * (32 << 20)
        api.http.delete(f"/v1/tokens/{holder.name}")
        yield json.dumps({"workloads": [FINE]}).encode()

    assert holder.http.post(path, content=body()).status_code == 401


def test_an_idempotency_key_belongs_to_its_token(api, database):
    def post(who, workload):
        response = who.http.post(
            "/v1/jobs", json={"workloads": [workload]}, headers={"Idempotency-Key": "nightly"}
        )
        return response.json().get("id", response.status_code)

    one, other = holder_of(api, "submit"), holder_of(api, "submit")
    first = post(one, FINE)
    with database.write() as session:
        # As the first release stored it.
        session.execute(update(Job).values(idempotency_key="nightly"))

    second, third = post(other, FINE), post(api, matmul(3, 5, 8))

    assert [api.job(job)["token_name"] for job in (second, third)] == [other.name, "admin"]
    assert [post(one, FINE), post(other, FINE), post(api, FINE)] == [first, second, 422]


def test_workloads_whose_trials_add_up_past_a_jobs_limit_are_told_so(api):
    job = api.job(api.submit(*[FINE | {"trials": MAX_TRIALS}] * 30))

    assert job["trial_budget"] == MAX_JOB_TRIALS
    assert "add up to 3,000,000,000" in job["warnings"][0]
    assert api.get("/v1/devices")["items"][0]["backlog"] == MAX_JOB_TRIALS


def test_a_plugin_may_fail_with_any_text(api):
    plugin = upload(api, rb"import tunefleet.errors as e; raise e.PluginFailed('a\0b\ud800c')")

    job = api.job(api.submit(FINE, plugins=[plugin]))

    assert job["error"]["code"] == "plugin_failed"
    assert "b?c" in job["error"]["message"]


@on_sqlite
@pytest.mark.parametrize("value", ["C\ud800", {"\udfff": 0}], ids=["value", "key"])
def test_a_trace_that_no_answer_could_repeat_is_refused_before_it_is_stored(api, value):
    trace = [[["GetSBlock", [], [value, "main"], ["b0"]]], []]
    job = {"workloads": [FINE | {"traces": [trace]}]}

    refused = api.http.post("/v1/jobs", content=json.dumps(job))

    assert (refused.status_code, "half of a surrogate pair" in refused.text) == (422, True)
    assert api.get("/v1/jobs")["items"] == []


def test_an_upload_that_is_pruned_while_its_job_is_read_is_named(api, monkeypatch):
    run, plugin = Child.run, upload(api, b"# nothing")

    def run_and_prune(*arguments):
        api.http.post("/v1/prune", params={"days": 0})
        return run(*arguments)

    monkeypatch.setattr(Child, "run", run_and_prune)
    response = api.http.post("/v1/jobs", json={"workloads": [FINE], "plugins": [plugin]})

    assert response.status_code == 422
    assert f"upload '{plugin}' was deleted" in response.json()["detail"]


@on_sqlite
@pytest.mark.parametrize("path", ["/v1/uploads", "/v1/jobs", "/v1/imports"])
def test_a_body_that_fills_the_temporary_folder_is_told_so(api, monkeypatch, path):
    with monkeypatch.context() as patch:
        patch.setattr(tempfile, "TemporaryFile", lambda **_: open("/dev/full", "r+b"))  # noqa: PTH123, SIM115
        refused = api.http.post(path, content=bytes(3 << 20))

    assert refused.status_code == 507
    assert "TMPDIR" in refused.json()["detail"]
    assert upload(api, bytes(3 << 20))


@on_sqlite
def test_a_child_that_finds_the_temporary_folder_full_does_not_blame_the_job(api):
    script = "open('/dev/full', 'wb', buffering=0).write(b'x')"

    refused = api.http.post("/v1/jobs", json={"workloads": [{"tvmscript": script}]})

    assert (refused.status_code, "TMPDIR" in refused.text) == (507, True)


@on_sqlite
def test_any_other_fault_of_the_host_is_named(api, monkeypatch):
    def fail(*_):
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))

    monkeypatch.setattr(export, "build_archive", fail)
    refused = api.http.get("/v1/jobs/job/export")

    assert (refused.status_code, "Too many open files" in refused.text) == (503, True)
