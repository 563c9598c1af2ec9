"""A database or a disk that takes no writes is named, waited for, and blamed on nobody."""

import os
import resource
from contextlib import closing, contextmanager
from pathlib import Path
from types import SimpleNamespace

import psycopg
import pytest
from sqlalchemy import text

from tests.support import rows
from tests.support.servers import PASSWORD, free_port
from tunefleet.errors import Unreachable
from tunefleet.host import disks
from tunefleet.protocol.children import ChildOptions, Fault, Step
from tunefleet.protocol.queues import BatchMessage
from tunefleet.service.children.handle import Child
from tunefleet.service.settings import Settings
from tunefleet_db import engine, schema
from tunefleet_db.engine import Database
from tunefleet_db.queries import blobs, cluster, jobs, leases, workers
from tunefleet_db.tables import Batch
from tunefleet_scheduler.api.presentation import job_view
from tunefleet_workers.doctor.cluster_checks import check_cluster
from tunefleet_workers.doctor.host_checks import check_host
from tunefleet_workers.slot import Slot


@pytest.fixture(autouse=True)
def fresh_probes(monkeypatch):
    monkeypatch.setattr(engine, "_PROBE_EVERY_S", 0, raising=False)


def write(database):
    with database.write() as session:
        cluster.set_version(session, None)


def waiting_for(database):
    with database.read() as session:
        return job_view(session, jobs.find(session, "job")).waiting_for


def set_read_only(postgres, name, value):
    with psycopg.connect(postgres.url("postgres"), autocommit=True) as connection:
        connection.execute(f"ALTER DATABASE {name} SET default_transaction_read_only = {value}")


@contextmanager
def no_room():
    """For any file of this process's that is not tiny."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 19, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("unattended", [False, True])
def test_pooled_connections_obey_read_only_and_write_again_after_it(
    postgres, templates, unattended
):
    with templates.migrated("postgresql", unattended=unattended) as database:
        rows.add_job(database)
        set_read_only(postgres, database.url.database, "on")
        database.close()

        for _ in range(2):
            assert "the database is read-only" in waiting_for(database)
            with pytest.raises(Unreachable, match="read-only"):
                write(database)
        set_read_only(postgres, database.url.database, "off")

        write(database)
        assert "measure worker" in waiting_for(database)


@pytest.mark.parametrize("form", ["{0},{1}/{name}", "/{name}?host={0}&host={1}"])
def test_of_several_hosts_one_that_is_read_only_still_serves_reads(postgres, templates, form):
    with templates.migrated("postgresql") as plain:
        name, hosts = plain.url.database, [f"127.0.0.1:{p}" for p in (free_port(), postgres.port)]
    set_read_only(postgres, name, "on")
    url = f"postgresql://tunefleet:{PASSWORD}@" + form.format(*hosts, name=name)

    with closing(Database(url)) as database:
        assert schema.is_current(database)
        with pytest.raises(Unreachable, match=rf"read-only \(.*{postgres.port}") as raised:
            write(database)
        set_read_only(postgres, name, "off")
        write(database)
    assert PASSWORD not in str(raised.value)


def test_a_full_sqlite_file_is_an_outage_that_says_so(templates):
    with templates.migrated("sqlite") as database:
        with database.write() as session:
            session.execute(text("PRAGMA max_page_count = 1"))

        with pytest.raises(Unreachable, match="disk is full \\("), database.write() as session:
            blobs.put(session, os.urandom(1 << 18))
        write(database)


def test_a_full_disk_is_named_instead_of_a_missing_worker(templates, tmp_path):
    with templates.migrated("sqlite") as database:
        rows.add_job(database)
        settings = Settings(home=tmp_path, database_url=str(database.url))
        with no_room():
            waiting = waiting_for(database)
            findings = [*check_host(settings), *check_cluster(settings)]

    failures = {f.check: f.detail for f in findings if f.status == "failed"}
    assert "disk is full" in waiting
    assert failures.keys() == {"disk", "database", "broker"}
    assert all("is full" in detail for detail in failures.values())


def test_a_read_only_sqlite_file_is_named(templates, monkeypatch):
    with templates.migrated("sqlite") as database:
        rows.add_job(database)
        # Permissions do not bind root.
        monkeypatch.setattr(os, "access", lambda path, _: str(path) != database.url.database)

        assert "read-only; make its files" in waiting_for(database)


def test_a_step_that_fails_on_a_full_disk_is_not_blamed(database, nursery, tmp_path, monkeypatch):
    batch_id, _ = rows.add_batch(database, rows.add_job(database), [rows.trial(0)])
    rows.add_workers(database)
    with database.write() as session:
        leases.mark_sent(session, session.get(Batch, batch_id))
    failing, seen = Step("os", "stat"), []

    def while_standing_by(_interval_s):
        yield
        seen.append(waiting_for(database))
        monkeypatch.setattr(disks, "is_full", lambda _: False)
        yield

    with Child(nursery, ChildOptions(1 << 30, tmp_path)) as child:
        monkeypatch.setattr(
            disks, "is_full", lambda folder: folder != Path(database.url.database).parent
        )
        standby = SimpleNamespace(every=while_standing_by, before_leaving=[])
        message = BatchMessage(batch=batch_id, kind="trials", job="job", task=1, size=1)
        Slot(database, "build", "build", 600, [child], standby).run(
            message, lambda: lambda _: child.run(failing, "missing", 60)
        )
        with pytest.raises(Fault, match="missing"):
            child.run(failing, "missing", 60)

    with database.read() as session:
        batch = session.get(Batch, batch_id)
        assert (batch.state, batch.losses) == ("waiting", 0)
        assert set(workers.live_faults(session).values()) == {None}
    assert "takes no work: the disk of the temporary folder" in seen[0]
