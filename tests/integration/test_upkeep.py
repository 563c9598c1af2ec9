"""Deleting jobs, pruning uploads, withdrawing a device's records, and the counters."""

from datetime import timedelta

import pytest
from sqlalchemy import func, select

from tests.support import kernels, rows
from tunefleet.core.measurements import Measured, Placing, Race
from tunefleet.errors import BadInput, Conflict, NotFound
from tunefleet_db.columns import now
from tunefleet_db.queries import (
    batches,
    blobs,
    fleet,
    jobs,
    leases,
    losses,
    pruning,
    races,
    standings,
    tallies,
    trials,
    withdrawal,
)
from tunefleet_db.queries.search_requests import search_request
from tunefleet_db.tables import Blob, Job, Link, Measurement, Trial
from tunefleet_scheduler.api.intake import reuse

FIRST, SECOND = 1, 2


def measure(database, link_id, device_id, **times):
    """One batch, of a trial for each label. The anchor's time beside the others is 1."""
    found = [rows.trial(label, space="test") for label in times]
    seconds, beside = list(times.values()), None if "anchor" in times else 1.0
    return rows.measure(
        database, link_id, found, lambda n, trial: rows.timed(trial, seconds[n], beside), device_id
    )


def finish(database, link_id, device_id=FIRST, failing=None):
    """Race the task's two leaders, and end the job."""
    with database.write() as session:
        link = session.get_one(Link, link_id)
        finalists = trials.leaders(session, link, 2)
        batches.add_race(session, link, finalists)
        (race,) = batches.open_batches(session, link.job_id)
        placings = [
            Placing(Measured(t.id, "wrong_result", "wrong this time"))
            if t.id == failing
            else Placing(rows.timed(t.id, t.latency_s), t.latency_s, 0.0)
            for t in finalists
        ]
        races.record_race(session, leases.lock(session, race.id), device_id, Race(placings))
        link.state = "done"
        jobs.end(session, link.job, "succeeded")


def best_times(database, link_id):
    with database.read() as session:
        return [s.latency_s for s in standings.of_link(session, session.get_one(Link, link_id))]


def count(database, table):
    with database.read() as session:
        return session.scalar(select(func.count()).select_from(table))


def delete(database, job_id):
    with database.write() as session:
        return pruning.delete_job(session, job_id)


def withdraw(database, device_id):
    with database.write() as session:
        return withdrawal.withdraw(session, device_id)


@pytest.fixture
def link(database):
    """Its anchor is from the first device, and the second has measured the fastest."""
    link_id = rows.add_job(database)
    with database.write() as session:
        fleet.register_device(session, rows.CLASS, kernels.HARDWARE, "other", "cpu:0-1", [0, 1])
    measure(database, link_id, FIRST, anchor=1.0)
    measure(database, link_id, FIRST, good=0.8)
    measure(database, link_id, SECOND, best=0.5, slow=2.0)
    return link_id


def test_a_running_job_is_not_deleted(database, link):
    with pytest.raises(Conflict, match="cancel it first"):
        delete(database, "job")

    assert best_times(database, link)[0] == 0.5


def test_files_go_with_a_tasks_last_job_and_trials_stay(database, link):
    finish(database, link)
    other = rows.add_job(database, "other")
    finish(database, other)

    assert delete(database, "job") == 0
    assert best_times(database, other) == [0.5, 0.8]
    assert delete(database, "other") == len(b"reference") + len(b"binary 1")
    assert [count(database, table) for table in (Job, Blob, Trial, Measurement)] == [0, 3, 4, 8]
    with pytest.raises(NotFound):
        delete(database, "job")


def test_the_search_still_learns_from_a_task_whose_reference_was_freed(database, link):
    finish(database, link)
    delete(database, "job")
    later = rows.add_job(database, "later")

    with database.write() as session:
        link = session.get_one(Link, later)
        link.task.reference_blob = None
        request = search_request(session, link, 1)

    assert sorted(o.latency_s for o in request.observations) == [0.5, 0.8, 1.0, 2.0]


def test_a_finalist_that_failed_stays_out_when_its_job_is_deleted(database, link):
    finish(database, link, failing=3)
    later = rows.add_job(database, "later")

    delete(database, "job")

    assert best_times(database, later)[0] == 0.8


def test_a_deleted_jobs_message_and_claim_cannot_touch_a_later_batch(database):
    old, _ = rows.add_batch(database, rows.add_job(database), [rows.trial(1)])
    stale = rows.claim(database, old, "build")
    with database.write() as session:
        jobs.cancel(session, "job")
    delete(database, "job")
    new, _ = rows.add_batch(database, rows.add_job(database, "later"), [rows.trial(2)])

    with database.write() as session:
        assert leases.mark_sent(session, batches.open_batches(session)[0])
        assert leases.claim(session, "job", new, "build", "worker", 60) is None
        assert leases.claim(session, "later", new, "build", "worker", 60)
        with pytest.raises(leases.LeaseLost):
            leases.hold(session, stale)


def test_only_old_uploads_that_no_task_uses_are_pruned(database):
    link_id = rows.add_job(database)
    with database.write() as session:
        keys = {n: blobs.put(session, n, True) for n in (b"used", b"unused", b"sent again")}
        session.get_one(Link, link_id).task.inputs_blob = keys[b"used"]
        cutoff = now(session) - timedelta(days=1)
        for blob in session.scalars(select(Blob)):
            blob.created_at = cutoff - timedelta(days=1)
    with database.write() as session:
        blobs.put(session, b"sent again", uploaded=True)
        blobs.put(session, b"new", uploaded=True)

        assert blobs.count_uploads(session, cutoff) == 1
        assert blobs.delete_uploads(session, cutoff) == (1, len(b"unused"))
        assert set(session.scalars(select(Blob.content))) == {
            b"reference",
            b"used",
            b"sent again",
            b"new",
        }


def test_withdrawn_trials_are_not_served_or_reused_and_can_be_measured_again(database, link):
    with pytest.raises(Conflict, match="job; cancel them first"):
        withdraw(database, SECOND)
    finish(database, link, SECOND)

    withdrawn = withdraw(database, SECOND)

    assert (withdrawn.trials, withdrawn.jobs) == (2, ["job"])
    assert best_times(database, link) == [0.8, 1.0]
    assert count(database, Measurement) == 6
    later = rows.add_job(database, "later")
    with database.write() as session:
        earlier, job = jobs.find(session, "job"), jobs.find(session, "later")
        job.task_set = earlier.task_set
        assert reuse.answer_to(session, job) is None
        assert "device 2 were withdrawn" in earlier.warnings[0]
        request = search_request(session, job.links[0], 1)
        assert (len(request.observations), len(request.known_traces)) == (2, 2)
    measure(database, later, FIRST, best=0.6)
    assert best_times(database, later)[0] == 0.6
    assert withdraw(database, SECOND).trials == 0


def test_a_withdrawn_anchor_stays_as_the_yardstick_but_cannot_lead(database, link):
    finish(database, link, FIRST)

    withdraw(database, FIRST)

    assert best_times(database, link) == [0.5, 2.0]
    with database.read() as session:
        assert trials.library_of(session, trials.anchor_of(session, 1)).content == b"binary 1"
    with pytest.raises(NotFound, match="no device 3"):
        withdraw(database, 3)


def test_counters_outlive_their_job_and_count_only_what_commits(database, link):
    finish(database, link)
    with pytest.raises(Conflict), database.write() as session:
        tallies.add(session, "trials", "ok", rows.CLASS)
        raise Conflict("rolled back")
    delete(database, "job")
    batch_id, _ = rows.add_batch(database, rows.add_job(database, "later"), [rows.trial(1)])
    rows.claim(database, batch_id, "build", lease_s=0)

    with database.write() as session:
        losses.expire_leases(session, now(session) - timedelta(days=1))

    with database.read() as session:
        assert tallies.totals(session)["trials"] == {("ok", rows.CLASS): 4}
        assert tallies.totals(session)["lease_expiries"] == {("build", rows.CLASS): 1}
        assert tallies.totals(session)["stage_runs"]["measure", rows.CLASS] == 3


def test_a_declaration_replaces_only_those_that_nothing_has_taken_up(database):
    with database.write() as session:
        fleet.declare_classes(session, {"taken": "cpu", "typo": "cpu", "gpu": "cuda"})
        fleet.register_device(session, "taken", kernels.HARDWARE, "host", "cpu:0", [0])
    with database.write() as session:
        fleet.declare_classes(session, {"gpu": "cuda"})

    with database.write() as session:
        assert {known.name: known.described for known in fleet.device_classes(session)} == {
            "gpu": None,
            "taken": kernels.HARDWARE,
        }
        with pytest.raises(BadInput, match="is for cuda devices"):
            fleet.register_device(session, "gpu", kernels.HARDWARE, "host", "cpu:0", [0])
        with pytest.raises(BadInput, match="is for cpu devices"):
            fleet.declare_classes(session, {"taken": "cuda"})


def test_a_class_gains_the_instructions_that_an_earlier_release_overlooked(database):
    earlier = kernels.ZEN_4.model_copy(update={"features": ("avx512_vnni",)})
    with database.write() as session:
        for hardware in (earlier, kernels.ZEN_4):
            fleet.register_device(session, "zen", hardware, "host", "cpu:0", [0])

    with database.write() as session:
        assert [known.hardware for known in fleet.device_classes(session)] == [kernels.ZEN_4]
        with pytest.raises(BadInput, match="with avx512_bf16, which this one lacks"):
            fleet.register_device(session, "zen", earlier, "other", "cpu:0", [0])
