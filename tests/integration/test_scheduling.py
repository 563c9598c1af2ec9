"""What the scheduler orders and sends, given the rows."""

import itertools
from datetime import UTC, datetime, timedelta

import pytest

from tests.support import rows
from tunefleet.core.rooflines import Roofline, Work
from tunefleet.search.messages import Proposal
from tunefleet_db.queries import batches, cluster, fleet, jobs, leases, tasks
from tunefleet_db.tables import Batch, Link, Trial
from tunefleet_scheduler.api.presentation import job_view
from tunefleet_scheduler.control import lifecycle, proposer
from tunefleet_scheduler.control.dispatch import due_batches
from tunefleet_scheduler.control.job_changes import JobChanges
from tunefleet_scheduler.control.orders import next_orders
from tunefleet_scheduler.control.snapshot import Snapshot


def due(database, later_s=0):
    with database.read() as session:
        snapshot = Snapshot.take(session, None)
        snapshot.now += timedelta(seconds=later_s)
        return [batch.id for batch in due_batches(snapshot)]


def orders(database):
    with database.read() as session:
        return [(o.job_id, o.count) for o in next_orders(Snapshot.take(session, None), [])]


def add_batches(database, job_id, count, **job):
    link_id = rows.add_job(database, job_id, **job)
    return [rows.add_batch(database, link_id, [rows.trial((job_id, n))])[0] for n in range(count)]


def test_nothing_is_ordered_or_sent_without_a_live_device(database):
    add_batches(database, "job", 1)
    rows.add_workers(database, devices=0)

    assert (orders(database), due(database)) == ([], [])


def test_queues_stay_shallow_and_go_by_priority_then_share(database):
    large, small = add_batches(database, "large", 5), add_batches(database, "small", 2)
    urgent = add_batches(database, "urgent", 1, priority=1)
    rows.add_workers(database, builders=2)

    assert due(database) == [urgent[0], large[0], small[0], large[1]]


def test_jobs_of_one_priority_take_turns_however_many_there_are(database):
    first = {name: add_batches(database, name, 3)[0] for name in ("old", "older", "new")}
    rows.add_workers(database)
    with database.write() as session:
        jobs.mark_served(session, "old")
        jobs.find(session, "older").served_at = datetime(2000, 1, 1, tzinfo=UTC)

    assert due(database) == [first["new"], first["older"]]


def test_a_job_says_what_it_waits_for(database):
    def waiting_for():
        with database.read() as session:
            return job_view(session, jobs.find(session, "job")).waiting_for

    (own,) = add_batches(database, "job", 1)
    add_batches(database, "urgent", 1, priority=1)
    rows.add_workers(database)
    assert waiting_for() == "a scheduler; none is running"
    with database.write() as session:
        cluster.note_scheduler(session)
        jobs.mark_served(session, "job")
    assert waiting_for() == "job urgent, which has a higher priority"
    rows.claim(database, own, "build")
    assert waiting_for() is None


def test_an_unclaimed_batch_is_sent_again_only_while_a_consumer_is_idle(database):
    lost, other = add_batches(database, "job", 2)
    rows.add_workers(database)
    with database.write() as session:
        leases.mark_sent(session, session.get(Batch, lost))

    assert due(database) == [other]
    assert due(database, later_s=60) == [lost, other]
    rows.claim(database, other, "build")
    assert due(database, later_s=60) == []


def test_a_task_without_an_anchor_is_measured_one_batch_at_a_time(database):
    link_id = rows.add_job(database)
    built = [rows.add_batch(database, link_id, [rows.trial(n)]) for n in range(2)]
    for batch in built:
        rows.build(database, *batch)
    rows.add_workers(database, devices=4)

    assert due(database) == [built[0][0]]
    rows.measure(database, link_id, [rows.trial(9)], lambda _, trial: rows.timed(trial, 1.0))
    assert due(database) == [built[0][0], built[1][0]]


def test_orders_keep_within_the_budget_and_favour_priority(database):
    rows.add_job(database, "low", "softmax:m=2,n=2", trial_budget=100)
    rows.add_job(database, "high", trial_budget=3, priority=5)
    rows.add_workers(database, builders=4)

    assert orders(database) == [("high", 3), ("low", 4)]


@pytest.mark.parametrize(
    ("devices", "budget", "count", "size"),
    [(1, 1000, 16, 16), (8, 1000, 64, 16), (100, 1000, 60, 5), (100, 100, 36, 1), (4, 70, 6, 6)],
)
def test_one_search_fills_several_batches_for_idle_devices(database, devices, budget, count, size):
    link_id = rows.add_job(database, trial_budget=budget)
    rows.measure(database, link_id, list(map(rows.trial, range(64))), lambda _, t: rows.timed(t, 1))
    rows.add_workers(database, devices=devices)
    with database.write() as session:
        (order,) = next_orders(Snapshot.take(session, None), [])
        tasks.lease(session, order.task_id, "scheduler")

    found = proposer.Found([Proposal([[], [n]], None) for n in range(200)])
    proposer.store(database, "scheduler", order, found)

    with database.read() as session:
        sizes = [batch.size for batch in batches.open_batches(session)]
    assert (sum(sizes), max(sizes)) == (count, size)


@pytest.mark.parametrize(
    ("late_time", "in_flight", "stop_reason"),
    [(0.995, 32, "converged"), (0.9, 32, None), (0.995, 128, None)],
)
def test_a_search_ends_when_its_later_half_gains_nothing(
    database, late_time, in_flight, stop_reason
):
    link_id = rows.add_job(database)
    times = [1.0] * 300 + [late_time] * 20
    many = [rows.trial(n) for n in range(len(times))]
    rows.measure(database, link_id, many[:1], lambda n, trial: rows.timed(trial, 1.0))
    rows.measure(database, link_id, many[1:], lambda n, t: rows.timed(t, times[n + 1], 1.0))
    last, _ = rows.add_batch(database, link_id, [rows.trial(-1 - n) for n in range(in_flight)])

    with database.write() as session:
        lifecycle.advance(session, "job")
        batches.cancel(session, last)
        lifecycle.advance(session, "job", quiet=[link_id])
        assert session.get(Link, link_id).stop_reason == stop_reason
        assert jobs.find(session, "job").stop_reason == stop_reason


def give_limit(database, link_id, seconds):
    with database.write() as session:
        fleet.set_roofline(session, rows.CLASS, Roofline(peak_flops=2e6, read_rates={1: 1e9}))
        products = {"float32": round(1e6 * seconds)}
        session.get(Link, link_id).task.work = Work(
            products=products, all_bytes=1, constant_bytes=0
        )


@pytest.mark.parametrize(
    ("limit_s", "late_time", "stop_reason"),
    [(0.96, 1.0, "converged"), (0.9, 1.0, None), (2.0, 0.9, None)],
    ids=["at the limit", "short of it", "still gaining, so the limit is wrong"],
)
def test_a_short_search_ends_at_the_devices_limit(database, limit_s, late_time, stop_reason):
    give_limit(database, link_id := rows.add_job(database), limit_s)
    rows.measure(database, link_id, [rows.trial(-1)], lambda _, trial: rows.timed(trial, 1.0))
    times = [1.0] * 40 + [late_time] * 8
    many = [*map(rows.trial, range(len(times)))]
    rows.measure(database, link_id, many, lambda n, trial: rows.timed(trial, times[n], 1.0))

    with database.write() as session:
        lifecycle.advance(session, "job")
        (task,) = job_view(session, jobs.find(session, "job")).tasks
        assert session.get(Link, link_id).stop_reason == stop_reason
    assert task.share_of_limit == pytest.approx(min(1, limit_s / task.best_latency_s))
    assert task.bound == "arithmetic"


@pytest.mark.parametrize(
    ("measured", "fate"), [(None, "waiting"), ("default", "waiting"), ("search", "cancelled")]
)
def test_a_task_with_nothing_tuned_keeps_its_first_batch_past_the_deadline(
    database, measured, fate
):
    link_id = rows.add_job(database, seconds=1, started_at=datetime.now(UTC))
    if measured:
        (trial,) = rows.measure(database, link_id, [rows.trial(-1)], lambda _, n: rows.timed(n, 1))
        with database.write() as session:
            session.get_one(Trial, trial).origin = measured
    first, second = (rows.add_batch(database, link_id, [rows.trial(n)])[0] for n in range(2))
    with database.write() as session:
        jobs.find(session, "job").started_at -= timedelta(seconds=2)

    with database.write() as session:
        lifecycle.advance(session, "job")
        assert jobs.find(session, "job").stop_reason == "seconds"
        assert [session.get(Batch, n).state for n in (first, second)] == [fate, "cancelled"]


@pytest.mark.parametrize(
    ("weight", "limit_s", "winner"), [(1, 0, 0), (1000, 0, 1), (4, 0, 0), (4, 1, 1)]
)
def test_the_budget_goes_to_the_task_with_most_to_gain(database, weight, limit_s, winner):
    links = [rows.add_job(database), rows.add_job(database, "donor", "softmax:m=2,n=2")]
    with database.write() as session:
        moved = session.get(Link, links[1])
        moved.job_id, moved.name, moved.weight, moved.alternatives = "job", "quick", weight, 1
        jobs.cancel(session, "donor")
    rows.measure(database, links[0], [rows.trial(0)], lambda _, trial: rows.timed(trial, 1.0))
    rows.measure(database, links[1], [rows.trial(1)], lambda _, trial: rows.timed(trial, 0.01))
    give_limit(database, links[0], limit_s)
    rows.add_workers(database)

    with database.read() as session:
        assert next(next_orders(Snapshot.take(session, None), [])).link_id == links[winner]


@pytest.mark.parametrize(("in_flight", "ordered"), [(5, []), (4, [("job", 64)])])
def test_many_devices_are_restocked_only_when_one_would_lack_a_batch(database, in_flight, ordered):
    link_id = rows.add_job(database)
    rows.measure(database, link_id, list(map(rows.trial, range(99))), lambda _, t: rows.timed(t, 1))
    rows.add_workers(database, builders=1, devices=4)
    for n in range(in_flight):
        rows.add_batch(database, link_id, [rows.trial(-1 - n)])

    assert orders(database) == ordered


def test_later_results_are_judged_within_a_second_and_the_last_at_once(database):
    link_id, changes, labels = rows.add_job(database), JobChanges(), itertools.count()
    last, _ = rows.add_batch(database, link_id, [rows.trial("last")])

    def due_after(trials, at_s):
        if batch := [rows.trial(next(labels)) for _ in range(trials)]:
            rows.measure(database, link_id, batch, lambda _, t: rows.timed(t, 1))
        with database.read() as session:
            snapshot = Snapshot.take(session, None)
            snapshot.now = datetime(2000, 1, 1, tzinfo=UTC) + timedelta(seconds=at_s)
            return list(changes.due(snapshot))

    assert due_after(0, at_s=0) == [("job", set())]
    assert due_after(40, at_s=0) == [("job", set())]
    assert due_after(16, at_s=0.5) == []
    assert due_after(0, at_s=1) == [("job", set())]
    assert due_after(0, at_s=9) == []
    with database.write() as session:
        batches.cancel(session, last)
    assert due_after(0, at_s=1) == [("job", {link_id})]


def test_a_job_is_told_once_that_other_rules_stood_in(database):
    rows.add_job(database, trial_budget=8)
    rows.add_workers(database)
    with database.read() as session:
        order = next(iter(next_orders(Snapshot.take(session, None), [])))
    for number in range(2):
        with database.write() as session:
            assert tasks.lease(session, order.task_id, "me")
        found = proposer.Found([Proposal([[number], []], None, stands_in_for="a space broke")])
        proposer.store(database, "me", order, found)

    with database.read() as session:
        (warning,) = jobs.find(session, order.job_id).warnings
    assert "a space broke, so other rules stood in" in warning
