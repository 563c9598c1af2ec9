"""Whichever way it is asked for, a task's best kernel is the best one that is stored."""

import random
from contextlib import suppress

import pytest
from sqlalchemy import event, select, update

from tests.support.simulated_jobs import Simulation
from tunefleet.errors import Conflict
from tunefleet_db.queries import jobs, pruning, records, withdrawal
from tunefleet_db.queries.search_requests import search_request
from tunefleet_db.tables import RaceResult, Trial
from tunefleet_scheduler import rechecks
from tunefleet_scheduler.api import insights
from tunefleet_scheduler.api.presentation import job_view

A, B = 8, 16


@pytest.fixture
def device(database):
    return Simulation(database)


def view(device, job_id):
    with device.database.read() as session:
        return job_view(session, jobs.find(session, job_id))


def served(device, job_id):
    """The true time of what a job serves for its first task."""
    return device.true_s[int(view(device, job_id).tasks[0].best_trial)]


def best_records(device):
    """By name: the true time, and the one shown."""
    with device.database.read() as session:
        return {
            records.name_of(session, task): (device.true_s[best.trial.id], best.latency_s)
            for task, (best,) in records.find(session, records.Wanted(), 1, None, 100)
        }


def change(device, action, *arguments):
    with device.database.write() as session:
        return action(session, *arguments)


def test_a_reused_job_gets_what_another_job_has_found_since(device):
    first = device.tune([A], [5.0])
    device.drift = 3
    device.tune([A, B], [4.0, 9.0, 2.0, 8.0])
    again = device.tune([A], [1.0])
    assert (view(device, again).stop_reason, view(device, again).trials) == ("reused", 0)
    assert (served(device, first), served(device, again)) == (5.0, 2.0)
    assert best_records(device)["m8"] == (2.0, 6.0)
    # Nothing is new now, so the next one needs no worker.
    assert view(device, device.submit([A], 1)).state == "succeeded"


def test_a_tie_goes_to_the_older_trial_wherever_it_is_asked_for(device):
    first = device.tune([A], [2.0])
    later = device.submit([A, B], 4)
    device.search(later, [2.0, 9.0, 2.0, 8.0], luck=lambda: 0.5)
    device.finish(later)
    again = device.tune([A], [1.0])
    winners = [view(device, job).tasks[0].best_trial for job in (first, later, again)]
    with device.database.read() as session:
        ((_, (record,)),) = records.find(session, records.Wanted(search="m8"), 1, None, 1)
        assert winners == [str(record.trial.id)] * 3


def test_what_a_cancelled_job_found_is_served(device):
    device.tune([A], [5.0])
    cancelled = device.submit([A], 100)
    device.search(cancelled, [2.0, 7.0])
    device.cancel(cancelled)
    assert best_records(device) == {"m8": (2.0, 2.0)}
    assert served(device, cancelled) == served(device, device.tune([A], [1.0])) == 2.0


def test_a_winner_that_fails_a_later_race_is_served_by_nobody(device):
    first = device.tune([A], [5.0, 2.0, 3.0])
    device.failing = {2}
    later = device.tune([A], [9.0], may_reuse=False)
    again = device.tune([A], [1.0])
    assert [served(device, job) for job in (first, later, again)] == [3.0] * 3
    change(device, pruning.delete_job, later)
    assert best_records(device)["m8"][0] == 3.0


def test_a_winner_defends_its_place_against_any_number_of_lucky_trials(device):
    device.tune([A], [5.0, 2.0])
    lucky = device.submit([A], 20)
    device.search(lucky, [3.0] * 20, luck=lambda: 0.5)
    device.finish(lucky)
    assert served(device, lucky) == best_records(device)["m8"][0] == 2.0


def test_a_record_keeps_its_name_trial_and_time_when_its_job_is_deleted(device):
    job_id, luck = device.submit([A], 3), iter([1, 1, 0.5])
    device.search(job_id, [5.0, 2.0, 3.0], luck=lambda: next(luck))
    device.finish(job_id)
    change(device, pruning.delete_job, job_id)
    assert best_records(device) == {"m8": (2.0, 2.0)}
    with device.database.read() as session:
        assert records.find(session, records.Wanted(search="m8"), 1, None, 1)


def test_a_withdrawn_anchors_time_scales_nothing(device):
    device.drift = 1000
    faulty = device.tune([A], [5.0])
    device.new_device()
    device.drift = 1
    later = device.submit([A], 100)
    device.search(later, [2.0, 4.0])
    device.cancel(later)
    change(device, withdrawal.withdraw, 1)
    assert [view(device, job).tasks[0].best_latency_s for job in (faulty, later)] == [2.0, 2.0]
    assert best_records(device) == {"m8": (2.0, 2.0)}
    with device.database.read() as session:
        (link,) = jobs.find(session, later).links
        assert [o.latency_s for o in search_request(session, link, 1).observations] == [2.0, 4.0]
        assert sorted(y for _, y in insights.progress_of(session, link).timed) == [2.0, 4.0]
    device.true_s[1] = 0.1
    assert served(device, device.tune([A], [9.0])) == 2.0


def test_a_spoilt_race_changes_no_times_and_the_job_says_so(device):
    device.tune([A], [5.0, 2.0])
    busy = device.submit([A], 1, may_reuse=False)
    device.search(busy, [4.0])
    device.advance(busy)
    device.true_s[2] = 900.0
    device.run_races(busy, is_disturbed=True, is_spoilt=True)
    device.finish(busy)
    (task,), (warning,) = view(device, busy).tasks, view(device, busy).warnings
    assert (task.best_trial, task.best_latency_s, best_records(device)["m8"][1]) == ("2", 2.0, 2.0)
    assert "other work had the device during every attempt at the final race of m8" in warning


def test_weakly_verified_trials_are_served_only_after_they_race_again(device):
    old = device.tune([A], [5.0, 2.0, 3.0])
    change(device, lambda session: session.execute(update(Trial).values(weakly_verified=True)))
    assert (best_records(device), view(device, old).tasks[0].file) == ({}, None)
    assert "not served until" in view(device, old).warnings[0]
    for _ in "12":
        change(device, rechecks.order)
    with device.database.write() as session:
        (recheck,) = jobs.active(session, None)
        recheck.stop_reason = "exhausted"
    device.failing = {2}
    device.finish(recheck.id)
    assert best_records(device) == {"m8": (3.0, 3.0)}
    assert (served(device, old), view(device, old).warnings) == (3.0, [])


def test_a_jobs_view_takes_as_many_statements_whatever_its_tasks(device):
    def statements(job_id):
        sent = []
        event.listen(
            device.database.engine, "before_cursor_execute", count := lambda *a: sent.append(a)
        )
        view(device, job_id)
        event.remove(device.database.engine, "before_cursor_execute", count)
        return len(sent)

    counts = []
    for sizes in ([1], list(range(2, 12))):
        job_id = device.submit(sizes, 2 * len(sizes))
        device.search(job_id, [2.0] * len(sizes) + [1.0] * len(sizes))
        running = statements(job_id)
        device.finish(job_id)
        counts.append((running, statements(job_id)))
    assert counts[0] == counts[1]


@pytest.mark.parametrize("seed", range(4))
def test_what_is_served_is_never_beaten_by_a_trial_that_has_raced(device, backend, seed):
    rng, ended = random.Random(f"{backend} {seed}"), []

    def start():
        sizes, count = rng.choice([[A], [B], [A, B]]), rng.choice([2, 2, 6, 20])
        job_id = device.submit(sizes, count, may_reuse=rng.random() < 0.7)
        # Close enough for luck to change their order in the search.
        times = [1.01 ** rng.randrange(60) for _ in range(count)]
        device.search(job_id, times, luck=lambda: rng.uniform(0.99, 1.01))
        ended.append(job_id)
        return job_id

    def tune():
        device.finish(job_id := start())
        best = {int(task.id): task.best_trial for task in view(device, job_id).tasks}
        assert_unbeaten({task: trial and int(trial) for task, trial in best.items()})

    def cancel():
        job_id = start()
        if rng.random() < 0.5:
            device.advance(job_id)
        device.cancel(job_id)

    def import_traces():
        job_id = device.submit([rng.choice([A, B])], 3, may_reuse=False)
        device.search(job_id, [1.01 ** rng.randrange(60) for _ in range(3)])
        change(
            device,
            lambda s: s.execute(
                update(Trial).filter_by(job_id=job_id).values(origin="user", space=None)
            ),
        )
        device.finish(job_id)

    def delete():
        if ended:
            change(device, pruning.delete_job, ended.pop(rng.randrange(len(ended))))

    def withdraw():
        with suppress(Conflict):
            change(device, withdrawal.withdraw, rng.randint(1, device.device))
        device.new_device()

    def turn_wrong():
        device.failing |= {
            min(device.true_s, key=lambda n: (n in device.failing, device.true_s[n]))
        }

    def assert_unbeaten(best_by_task):
        with device.database.read() as session:
            results = session.scalars(select(RaceResult)).all()
            failed = {result.trial_id for result in results if result.error}
            for result in results:
                best = best_by_task.get(result.task_id, result.trial_id)
                if not (result.trial.withdrawn or result.trial_id in failed):
                    assert best and device.true_s[best] <= device.true_s[result.trial_id]
            for best in filter(None, best_by_task.values()):
                assert best not in failed and not session.get_one(Trial, best).withdrawn

    tune()
    for _ in range(12):
        device.drift = rng.uniform(0.5, 2)
        rng.choice(
            [
                tune,
                tune,
                tune,
                cancel,
                import_traces,
                delete,
                withdraw,
                turn_wrong,
                device.new_device,
            ]
        )()
        with device.database.read() as session:
            found = records.find(session, records.Wanted(), 1, None, 100)
            unserved = dict.fromkeys(session.scalars(select(RaceResult.task_id)))
            assert_unbeaten(unserved | {task.id: best.trial.id for task, (best,) in found})
