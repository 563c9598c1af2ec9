"""What lets many workers, and far ones, share one database."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest
from sqlalchemy import select, text

from tests.support import rows
from tests.support.freezing import frozen
from tests.support.waiting import wait_for
from tunefleet.core.measurements import Measured
from tunefleet.protocol.children import ChildOptions
from tunefleet.protocol.queues import BatchMessage
from tunefleet.service.children.handle import Child
from tunefleet_db import postgresql, schema
from tunefleet_db.columns import now
from tunefleet_db.engine import Database
from tunefleet_db.outages import DatabaseDown
from tunefleet_db.queries import cluster, jobs, leases, losses, results, tallies, workers
from tunefleet_db.tables import Batch, JournalEntry, Measurement, Trial
from tunefleet_scheduler.control import proposer
from tunefleet_scheduler.control.dispatch import due_batches
from tunefleet_scheduler.control.orders import Order, next_orders
from tunefleet_scheduler.control.snapshot import Snapshot
from tunefleet_workers.slot import Slot
from tunefleet_workers.standby import Standby


def test_counts_are_the_same_before_and_after_they_are_folded(database):
    for amount in (1, 2):
        with database.write() as session:
            tallies.add(session, "trials", "ok", "class", amount=amount)
    for _ in range(2):
        with database.write(notify=False) as session:
            assert tallies.totals(session)["trials"] == {("ok", "class"): 3}
            tallies.fold(session)
            assert session.scalar(select(JournalEntry)) is None


def test_results_of_one_task_do_not_wait_for_each_other(templates):
    with templates.migrated("postgresql") as database:
        link_id = rows.add_job(database)
        rows.measure(database, link_id, [rows.trial(0)], lambda _, t: rows.timed(t, 1))
        batches = [rows.add_batch(database, link_id, [rows.trial(n)]) for n in (1, 2)]
        for batch in batches:
            rows.build(database, *batch)
        first, second = (rows.claim(database, batch_id, "measure") for batch_id, _ in batches)

        with rows.holding(database, first) as one, rows.holding(database, second) as other:
            for (session, held), (_, (trial_id,)) in zip((one, other), batches, strict=True):
                session.execute(text("SET LOCAL lock_timeout = '5s'"))
                results.record_trials(session, held, 1, [rows.timed(trial_id, 1, 1)])
                tallies.store(session, True)

        with database.read() as session:
            assert tallies.totals(session)["trials"] == {("ok", rows.CLASS): 3}


def claimed_behind_an_anchor(database, lease_s=600):
    link_id = rows.add_job(database)
    rows.measure(database, link_id, [rows.trial(0)], lambda _, t: rows.timed(t, 1))
    batch_id, ids = rows.add_batch(database, link_id, [*map(rows.trial, range(1, 4))])
    rows.build(database, batch_id, ids)
    return rows.claim(database, batch_id, "measure", lease_s), ids


def test_one_statement_stores_what_a_transaction_would_and_renews_the_lease(templates):
    def stored(in_one_statement):
        with templates.migrated("postgresql") as database:
            claim, ids = claimed_behind_an_anchor(database, lease_s=-1)
            measured = [Measured(n, "ok", None, 1e-7, 0.5, [n, 7, 9], [2, 3, 5]) for n in ids[:2]]
            # Twice, as after a commit whose answer was lost.
            for _ in range(2):
                if in_one_statement:
                    rows.store_interim(database, claim, measured)
                else:
                    with rows.holding(database, claim) as (session, held):
                        results.record_trials(session, held, 1, measured)
                        leases.renew(session, claim, 600)
            with database.write() as session:
                assert losses.expire_leases(session, now(session)) == []
                tables = [
                    select(*(c.is_(None) if c.name.endswith("_at") else c for c in row.__table__.c))
                    for row in (Trial, Measurement)
                ]
                found = [session.execute(each.order_by(text("1"))).all() for each in tables]
                return found, tallies.totals(session)["trials"]

    found, counts = stored(True)
    assert (found, counts) == stored(False)
    assert counts == {("ok", rows.CLASS): 3}


def test_one_statement_that_waited_for_a_cancel_stores_nothing(templates):
    with templates.migrated("postgresql") as database, ThreadPoolExecutor(1) as threads:
        claim, ids = claimed_behind_an_anchor(database)
        with database.write() as session:
            jobs.cancel(session, "job")
            late = threads.submit(rows.store_interim, database, claim, [rows.timed(ids[0], 1, 1)])
            wait_for(lambda: rows.someone_waits(database), "the write to wait")

        assert isinstance(late.exception(), leases.LeaseLost)
        with database.read() as session:
            assert tallies.totals(session)["trials"] == {("ok", rows.CLASS): 1}
            assert len(session.scalars(select(Measurement)).all()) == 1


def test_a_server_that_only_seems_to_be_there_is_given_up(postgres, monkeypatch):
    monkeypatch.setattr(postgresql, "_SILENCE_S", 0.3)
    with closing(Database(postgres.url("postgres"), unattended=True)) as database:
        with database.read() as session:
            backend = psutil.Process(session.scalar(text("SELECT pg_backend_pid()")))

        with frozen(backend), pytest.raises(DatabaseDown, match="silent"):
            database.round_trip_s()
        assert database.round_trip_s() > 0


def test_after_a_migration_the_older_workers_get_no_batch(empty_database):
    schema.migrate(empty_database, "0012")
    with empty_database.write(notify=False) as session:
        cluster.set_version(session, "0.1")

    schema.migrate(empty_database)

    batch_id, _ = rows.add_batch(empty_database, rows.add_job(empty_database), [rows.trial(0)])
    with empty_database.write() as session:
        leases.mark_sent(session, session.get(Batch, batch_id))
        assert cluster.tvm_version(session) == "0.1"
        assert "another release" in cluster.version_fault("0.1", cluster.version(session))
        assert leases.claim(session, "job", batch_id, "build", "old", 60, "0.1") is None


def test_nothing_is_sent_again_while_its_queue_is_backed_up(database):
    batch_id, _ = rows.add_batch(database, rows.add_job(database), [rows.trial(0)])
    rows.add_workers(database)
    with database.write() as session:
        leases.mark_sent(session, session.get(Batch, batch_id))
        snapshot = Snapshot.take(session, None)
        snapshot.now = snapshot.now.replace(year=3000)

        assert [len([*due_batches(snapshot, lambda _, a=a: a)]) for a in (True, False)] == [0, 1]


def test_many_idle_devices_get_one_order_for_several_children(database):
    link_id = rows.add_job(database)
    rows.measure(database, link_id, [*map(rows.trial, range(800))], lambda _, t: rows.timed(t, 1))
    rows.add_workers(database, devices=100)
    with database.read() as session:
        snapshot = Snapshot.take(session, None)
        orders = [next(next_orders(snapshot, [], children=n)) for n in (1, 4)]

    assert [(order.count, order.children) for order in orders] == [(128, 1), (512, 4)]


@pytest.mark.slow
def test_children_that_search_one_task_propose_no_trace_twice(templates, nursery, tmp_path):
    with templates.migrated("sqlite") as database:
        link_id = rows.add_job(database, operator="matmul:m=96,n=128,k=64")
        children = [Child(nursery, ChildOptions(4 << 30, tmp_path)) for _ in range(2)]
        with children[0], children[1]:
            found = proposer.find(database, children, Order("job", link_id, 1, rows.CLASS, 24, 8))

    assert len({proposal.key for proposal in found.proposals}) == 24


def test_a_far_slot_claims_and_reads_its_next_batch_while_it_works(database, monkeypatch):
    link_id, standby, events = rows.add_job(database), Standby(), []
    ids = [rows.add_batch(database, link_id, [rows.trial(n)])[0] for n in range(3)]
    rows.add_workers(database)
    monkeypatch.setattr(database, "round_trip_s", lambda: 100)
    slot, is_read = Slot(database, "build", "build", 600, [], standby), threading.Event()

    def run(batch_id):
        def work(lease):
            if batch_id == ids[1]:
                assert is_read.wait(60)
            events.append(("worked", batch_id))
            lease.write_behind(leases.finish)
            return "done"

        def prepare():
            events.append(("read", batch_id))
            if batch_id == ids[2]:
                is_read.set()
            return work

        with database.write() as session:
            leases.mark_sent(session, session.get(Batch, batch_id))
        slot.run(BatchMessage(batch=batch_id, kind="trials", job="job", task=1, size=1), prepare)

    for batch_id in ids:
        run(batch_id)
    standby.leave()

    assert events[2:] == [
        ("read", ids[1]),
        ("read", ids[2]),
        ("worked", ids[1]),
        ("worked", ids[2]),
    ]
    with database.read() as session:
        assert set(session.scalars(select(Batch.state))) == {"done"}
        assert sum(workers.capacities(session)[1].values()) == 3
