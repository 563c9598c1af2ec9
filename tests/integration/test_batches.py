"""One contract for both databases: a late, lost or repeated message changes nothing."""

from datetime import UTC, datetime

import pytest
from sqlalchemy import func, select

from tests.support import rows
from tunefleet.core.measurements import Measured
from tunefleet_db import engine, postgresql, schema
from tunefleet_db.queries import batches, cluster, jobs, leases, losses, results, tasks, trials
from tunefleet_db.tables import Batch, Blob, Link, Measurement, Trial

LONG_AGO = datetime(2000, 1, 1, tzinfo=UTC)
FAR_AHEAD = datetime(3000, 1, 1, tzinfo=UTC)


@pytest.fixture
def link_id(database):
    return rows.add_job(database)


def count(database, model):
    with database.read() as session:
        return session.scalar(select(func.count()).select_from(model))


def lose(database, batch_id, blameless_before=LONG_AGO, stage="build"):
    held = rows.claim(database, batch_id, stage, lease_s=-1)
    with database.write() as session:
        losses.expire_leases(session, blameless_before)
    return held


def leader_ids(database, link_id):
    with database.read() as session:
        return [trial.id for trial in trials.leaders(session, session.get(Link, link_id), 5)]


def test_a_duplicate_or_late_message_claims_nothing(database, link_id):
    batch_id, trial_ids = rows.add_batch(database, link_id, [rows.trial(1)])
    rows.build(database, batch_id, trial_ids)
    assert rows.claim(database, batch_id, "measure")

    with database.write() as session:
        assert leases.claim(session, "job", batch_id, "measure", "other", 60) is None
        assert leases.claim(session, "job", batch_id, "build", "other", 60) is None


def test_only_the_latest_attempt_may_write(database, link_id):
    batch_id, _ = rows.add_batch(database, link_id, [rows.trial(1)])
    stale = lose(database, batch_id)
    current = rows.claim(database, batch_id, "build")

    with database.write() as session:
        losses.expire_leases(session, LONG_AGO)
        assert leases.hold(session, current).attempt == 2
        with pytest.raises(leases.LeaseLost):
            leases.hold(session, stale)


def test_a_batch_that_keeps_being_lost_fails_but_outages_do_not_count(database, link_id):
    batch_id, (trial_id,) = rows.add_batch(database, link_id, [rows.trial(1)])

    for blameless_before in [FAR_AHEAD] * 5 + [LONG_AGO] * losses.MAX_LOSSES:
        lose(database, batch_id, blameless_before)

    with database.read() as session:
        assert session.get(Batch, batch_id).state == "done"
        assert f"lost {losses.MAX_LOSSES} times" in session.get(Trial, trial_id).error


@pytest.mark.parametrize("stage", ["build", "measure"])
def test_a_batch_that_keeps_killing_workers_is_split_and_one_trial_fails(database, link_id, stage):
    batch_id, trial_ids = rows.add_batch(database, link_id, [rows.trial(n) for n in range(3)])
    if stage == "measure":
        rows.build(database, batch_id, trial_ids)

    def batch_of(trial_id):
        with database.read() as session:
            return session.get(Trial, trial_id).batch_id

    for _ in range(losses.LOSSES_TO_SPLIT + losses.MAX_LOSSES):
        lose(database, batch_of(trial_ids[1]), stage=stage)

    with database.read() as session:
        left = [
            (b.stage, b.losses, batches.members(session, b)) for b in batches.open_batches(session)
        ]
        assert left == [(stage, 0, [session.get(Trial, n)]) for n in trial_ids[::2]]
        assert "stopped answering" in session.get(Trial, trial_ids[1]).error
        assert jobs.find(session, "job").trials_reserved == 3


def test_a_writer_that_freezes_loses_its_locks_and_is_told_so(postgres, monkeypatch):
    monkeypatch.setattr(postgresql, "_STALL_S", 0.2)
    url = postgres.create_database("stalls")
    database, frozen = engine.Database(url, False), engine.Database(url, False, unattended=True)
    schema.migrate(database)
    rows.add_job(database)

    with pytest.raises(engine.DatabaseDown), frozen.write() as stalled:
        jobs.find(stalled, "job", lock=True)
        with database.write() as session:
            jobs.cancel(session, "job")


def test_cancel_keeps_what_was_measured_and_refunds_the_rest(database, link_id):
    batch_id, trial_ids = rows.add_batch(database, link_id, [rows.trial(n) for n in range(3)])
    rows.build(database, batch_id, trial_ids)
    held = rows.claim(database, batch_id, "measure")
    for _ in range(2):
        with rows.holding(database, held) as (session, batch):
            results.record_trials(session, batch, 1, [rows.timed(trial_ids[0], 1.0)])

    with database.write() as session:
        jobs.cancel(session, "job")

    with database.write() as session:
        assert jobs.find(session, "job").trials_reserved == 1
        with pytest.raises(leases.LeaseLost):
            leases.hold(session, held)
    assert [count(database, model) for model in (Trial, Measurement, Blob)] == [1, 1, 2]


def test_trials_rank_by_their_ratio_to_the_anchor_not_their_raw_time(database, link_id):
    first = rows.measure(
        database, link_id, [rows.trial(1), rows.trial(2)], lambda n, t: rows.timed(t, [3.0, 2.0][n])
    )
    (in_a_slow_spell,) = rows.measure(
        database, link_id, [rows.trial(3)], lambda _, t: rows.timed(t, 3.5, anchor_s=4.0)
    )

    assert leader_ids(database, link_id) == [in_a_slow_spell, first[1], first[0]]


def test_each_job_applies_its_own_tolerance_to_stored_errors(database, link_id):
    outcomes = [("ok", 1e-6), ("wrong_result", 1e-2)]
    exact, rough = rows.measure(
        database,
        link_id,
        [rows.trial(1), rows.trial(2)],
        lambda n, t: rows.timed(t, 2.0 - n, None, *outcomes[n]),
    )

    assert leader_ids(database, link_id) == [exact]
    assert leader_ids(database, rows.add_job(database, "loose", rtol=0.1)) == [rough, exact]
    assert leader_ids(database, rows.add_job(database, "strict", rtol=1e-9)) == []


def test_another_jobs_timeout_may_be_tried_again(database, link_id):
    timeout = {"outcome": "run_timeout", "error": "too slow"}
    rows.measure(database, link_id, [rows.trial(1)], lambda _, t: Measured(t, **timeout))
    patient = rows.add_job(database, "patient")

    with database.read() as session:
        links = [session.get(Link, n) for n in (link_id, patient)]
        known = [trials.known_traces(session, link.task_id, link.job_id) for link in links]

    assert [len(hashes) for hashes in known] == [1, 0]
    assert rows.measure(database, patient, [rows.trial(1)], lambda _, t: rows.timed(t, 1.0))


def test_only_the_leaders_binaries_are_kept(database, link_id):
    many = [rows.trial(n) for n in range(40)]

    rows.measure(database, link_id, many, lambda n, t: rows.timed(t, 1.0 + n))

    reference, anchor, leaders = 1, 1, 16
    assert count(database, Blob) == reference + anchor + leaders
    assert count(database, Measurement) == 40


def test_a_cancel_in_mid_batch_keeps_only_the_leaders_binaries_too(database, link_id):
    rows.measure(database, link_id, [rows.trial("anchor")], lambda _, t: rows.timed(t, 1))
    batch_id, trial_ids = rows.add_batch(database, link_id, [*map(rows.trial, range(40))])
    rows.build(database, batch_id, trial_ids)
    with rows.holding(database, rows.claim(database, batch_id, "measure")) as (session, batch):
        results.record_trials(session, batch, 1, [rows.timed(t, t, 1) for t in trial_ids[:30]])

    with database.write() as session:
        batches.cancel(session, batch_id)

    reference, anchor, leaders = 1, 1, 16
    assert count(database, Blob) == reference + anchor + leaders


def test_a_task_is_searched_by_one_scheduler_at_a_time(database, link_id):
    with database.write() as session:
        task = session.get(Link, link_id).task
        assert tasks.lease(session, task.id, "first")
        assert not tasks.lease(session, task.id, "second")
        task.lease_expires_at = LONG_AGO
        assert tasks.lease(session, task.id, "second")
        assert not tasks.release(session, task.id, "first")


def test_a_worker_with_another_tvm_claims_nothing(database, link_id):
    batch_id, _ = rows.add_batch(database, link_id, [rows.trial(1)])

    with database.write() as session:
        cluster.set_version(session, "2")
        leases.mark_sent(session, session.get(Batch, batch_id))
        assert leases.claim(session, "job", batch_id, "build", "worker", 60, "1") is None
        assert leases.claim(session, "job", batch_id, "build", "worker", 60, "2")
