"""One job's unmeasured trials are not lost to the other jobs of the same task."""

from datetime import UTC, datetime

import pytest
from sqlalchemy import select

from tests.support import rows
from tests.support.waiting import wait_for
from tunefleet.search.messages import Proposal
from tunefleet.service.settings import Settings
from tunefleet_db.queries import jobs, trials
from tunefleet_db.tables import Link, Trial
from tunefleet_scheduler.control import proposer
from tunefleet_scheduler.control.loop import Scheduler

BEST_FIRST = [rows.trial(n) for n in range(12)]
LONG_AGO, SINCE = datetime(2000, 1, 1, tzinfo=UTC), datetime(2001, 1, 1, tzinfo=UTC)


def best_unknown(database, _child, order):
    with database.read() as session:
        known = trials.known_traces(session, order.task_id, order.job_id)
    return proposer.Found(
        [Proposal(t.trace, None) for t in BEST_FIRST if t.trace_hash not in known]
    )


@pytest.fixture
def one_pass(database, tmp_path):
    url = database.url.render_as_string(hide_password=False)
    settings = Settings(home=tmp_path, database_url=url, search_children=1)

    def run(find=best_unknown, since=None):
        scheduler = Scheduler(settings, "", since, find)
        scheduler.one_pass()
        wait_for(lambda: not scheduler._searches.under_way(), "the search to end")
        scheduler._database.close()

    return run


def held_by(database, job_id):
    with database.read() as session:
        held = session.scalars(select(Trial.trace_hash).filter_by(job_id=job_id)).all()
        assert jobs.find(session, job_id).trials_reserved == len(held)
    return [n for n, trial in enumerate(BEST_FIRST) if trial.trace_hash in held]


def test_a_job_that_is_left_alone_gives_up_its_unmeasured_trials_and_stays(database, one_pass):
    killed = rows.add_job(database, "killed", created_at=LONG_AGO, trial_budget=5)
    rows.measure(database, killed, BEST_FIRST[:1], lambda _, trial: rows.timed(trial, 1.0))
    claimed, _ = rows.add_batch(database, killed, BEST_FIRST[1:3])
    rows.claim(database, claimed, "build")
    rows.add_batch(database, killed, BEST_FIRST[3:5])
    rows.add_job(database, "later", trial_budget=4)
    rows.add_workers(database, builders=4)

    one_pass(since=SINCE)
    assert (held_by(database, "killed"), held_by(database, "later")) == ([0], [1, 2, 3, 4])
    one_pass()
    assert held_by(database, "killed") == [0, 5, 6, 7, 8]


@pytest.mark.parametrize(("priority", "taken"), [(1, [2, 3]), (0, [4, 5])])
def test_only_a_higher_priority_takes_trials_that_wait(database, one_pass, priority, taken):
    link_id = rows.add_job(database, "first", trial_budget=4)
    rows.claim(database, rows.add_batch(database, link_id, BEST_FIRST[:2])[0], "build")
    rows.build(database, *rows.add_batch(database, link_id, BEST_FIRST[2:4]))
    rows.add_job(database, "second", trial_budget=2, priority=priority)
    rows.add_workers(database, builders=4)

    one_pass()

    assert held_by(database, "second") == taken


def test_a_job_waits_for_its_own_traces_while_another_has_them_out(database, one_pass, monkeypatch):
    monkeypatch.setattr(proposer, "_own_proposals", lambda *given: [Proposal(given[2][0], None)])
    rows.add_batch(database, rows.add_job(database, "first", trial_budget=1), BEST_FIRST[:1])
    link_id = rows.add_job(database, "second")
    with database.write() as session:
        link = session.get(Link, link_id)
        link.own_traces = [BEST_FIRST[0].trace]
        link.job.spec = link.job.spec.model_copy(update={"search": False})
    rows.add_workers(database, builders=4)

    one_pass(proposer.find)
    with database.write() as session:
        jobs.cancel(session, "first")
    one_pass(proposer.find)

    assert held_by(database, "second") == [0]
