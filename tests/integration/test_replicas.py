"""Several schedulers on one database, with searches that end when the test says so."""

from datetime import UTC, datetime, timedelta
from queue import SimpleQueue
from threading import Event

from sqlalchemy import select, update

from tests.support import rows
from tests.support.waiting import wait_for
from tunefleet.search.messages import Proposal
from tunefleet.service.settings import Settings
from tunefleet_db.queries import tasks
from tunefleet_db.tables import Task, Trial
from tunefleet_scheduler.control.loop import Scheduler
from tunefleet_scheduler.control.proposer import Found

PAST = datetime(2000, 1, 1, tzinfo=UTC)


class Replica:
    def __init__(self, name, database, folder):
        self.name, self.may_finish, self._tasks = name, Event(), SimpleQueue()
        url = database.url.render_as_string(hide_password=False)
        settings = Settings(home=folder, database_url=url, search_children=1)
        self._scheduler = Scheduler(settings, "", None, self._find)

    def take_a_task(self):
        self._scheduler.one_pass()
        return self._tasks.get(timeout=60)

    def finish(self):
        self.may_finish.set()
        wait_for(lambda: not self._scheduler._searches.under_way(), "the search to end")
        self._scheduler._database.close()

    def _find(self, _database, _child, order):
        self._tasks.put(order.task_id)
        self.may_finish.wait()
        return Found([Proposal([[], [self.name]], None)])


def test_they_split_the_tasks_and_a_silent_ones_search_is_dropped(database, tmp_path, monkeypatch):
    monkeypatch.setattr(tasks, "LEASE", timedelta(hours=1))
    rows.add_job(database, "one")
    rows.add_job(database, "two", "softmax:m=2,n=2")
    rows.add_workers(database, builders=4)
    silent, second, heir = (Replica(n, database, tmp_path) for n in ("silent", "second", "heir"))

    abandoned, other = silent.take_a_task(), second.take_a_task()
    assert abandoned != other
    with database.write() as session:
        session.execute(update(Task).filter_by(id=abandoned).values(lease_expires_at=PAST))
    assert heir.take_a_task() == abandoned
    for replica in (silent, second, heir):
        replica.finish()

    with database.read() as session:
        stored = {trial.task_id: trial.trace[1] for trial in session.scalars(select(Trial))}
        assert session.query(Trial).count() == 2
    assert stored == {abandoned: ["heir"], other: ["second"]}
