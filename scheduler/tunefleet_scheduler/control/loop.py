"""The search loop. It keeps nothing between passes that the rows could not give back."""

import logging
import threading
import time
from contextlib import suppress
from datetime import datetime, timedelta

from sqlalchemy.orm import Session

from tunefleet.errors import NotFound, Unreachable
from tunefleet.host.cores import usable_cores
from tunefleet.local.home import Home
from tunefleet.protocol.children import ChildOptions
from tunefleet.protocol.views import JobError
from tunefleet.service import logs
from tunefleet.service.broker import create_app
from tunefleet.service.children.handle import Child
from tunefleet.service.running import show_alive
from tunefleet.service.settings import Settings
from tunefleet_db import schema
from tunefleet_db.changes import ChangeWatcher
from tunefleet_db.columns import now
from tunefleet_db.engine import Database
from tunefleet_db.queries import batches, cluster, jobs, losses, tallies, workers
from tunefleet_db.tables import Job, Link
from tunefleet_scheduler import rechecks
from tunefleet_scheduler.control import lifecycle, proposer
from tunefleet_scheduler.control.dispatch import dispatch
from tunefleet_scheduler.control.job_changes import JobChanges
from tunefleet_scheduler.control.retraining import Retrainer
from tunefleet_scheduler.control.searches import Searches
from tunefleet_scheduler.control.snapshot import Snapshot
from tunefleet_scheduler.kinds import kind_of

_PASS_AT_LEAST_EVERY_S = 1.0
_REST_PER_OPEN_BATCH_S = 0.0003
"""In a large fleet something is always being written, and its queues last for a while."""
_GRACE_S = 4.0
"""After an outage, for the workers to renew their leases and store the results that they hold."""
_CORES_PER_SEARCH_CHILD = 4
_MAX_SEARCH_CHILDREN = 8
_SEARCH_MEMORY_BYTES = 4 << 30


log = logging.getLogger(__name__)


class Scheduler:
    def __init__(
        self,
        settings: Settings,
        nursery: str,
        jobs_since: datetime | None,
        find: proposer.Finder = proposer.find,
    ) -> None:
        self._settings = settings
        self._jobs_since = jobs_since
        self._lease = timedelta(seconds=settings.lease_s)
        self._database = Database(settings.database, unattended=True)
        self._watcher = ChangeWatcher(self._database)
        self._app = create_app(settings.broker)
        count = min(1 + len(usable_cores()) // _CORES_PER_SEARCH_CHILD, _MAX_SEARCH_CHILDREN)
        count = settings.search_children or count
        options = ChildOptions(_SEARCH_MEMORY_BYTES, settings.lock_dir, "shared", one_of=count + 1)
        children = [Child(nursery, options) for _ in range(count)]
        self._searches = Searches(self._database, children, find, self._watcher.wake)
        self._retrainer = Retrainer(self._database, Child(nursery, options))
        self._changes = JobChanges()
        self._next_upkeep = 0.0
        self._blameless_before: datetime | None = None
        self._outage: str | None = None
        self._lenient_until = 0.0

    def run(self) -> None:
        schema.wait_until_current(self._database)
        log.info("the scheduler is running")
        threading.Thread(target=self._searches.keep_leases, daemon=True).start()
        while True:
            show_alive(self._settings)
            try:
                # A job may be cancelled and deleted in the middle of a pass.
                with suppress(NotFound):
                    self._watcher.wait(self.one_pass())
            except Unreachable as error:
                if str(error) != self._outage:
                    log.warning("waiting: %s", error)
                self._outage, self._blameless_before, self._next_upkeep = str(error), None, 0
                self._watcher.close()
                time.sleep(_PASS_AT_LEAST_EVERY_S)

    def one_pass(self) -> float:
        """Returns how long the next pass can wait if nothing is written meanwhile."""
        if time.monotonic() >= self._next_upkeep:
            self._upkeep()
        searches = self._searches.under_way()
        asked_for = Home(self._settings).jobs_asked_for() if self._jobs_since else []
        with self._database.read() as session:
            snapshot = Snapshot.take(session, self._jobs_since, asked_for)
            dispatch(self._database, self._app, snapshot)
            self._advance_jobs(snapshot)
            self._order_references(snapshot)
            self._searches.start_due(snapshot, searches)
            self._retrainer.look_after({job.class_name for job in snapshot.jobs})
            deadlines = filter(None, map(lifecycle.deadline_of, snapshot.jobs))
            waits = [(deadline - snapshot.now).total_seconds() for deadline in deadlines]
        time.sleep(min(snapshot.open_batches * _REST_PER_OPEN_BATCH_S, _PASS_AT_LEAST_EVERY_S))
        return max(0.01, min([_PASS_AT_LEAST_EVERY_S, *waits]))

    def _upkeep(self) -> None:
        with self._database.write(notify=False) as session:
            if self._blameless_before is None:
                # Nobody could renew a lease while the database, or the whole cluster, was down.
                self._blameless_before = now(session) + self._lease
                if self._jobs_since is None:
                    rechecks.order(session)
            if self._outage is None and time.monotonic() >= self._lenient_until:
                self._expire(session, self._blameless_before)
            cluster.note_scheduler(session)
            tallies.fold(session)
        if self._outage is not None:
            self._outage, self._lenient_until = None, time.monotonic() + _GRACE_S
        self._next_upkeep = time.monotonic() + _PASS_AT_LEAST_EVERY_S

    def _expire(self, session: Session, blameless_before: datetime) -> None:
        for batch in losses.expire_leases(session, blameless_before):
            with logs.about(job=batch.job_id, task=batch.task_id, batch=batch.id):
                log.warning("the batch's worker stopped answering in the %s stage", batch.stage)
        workers.forget_expired(session)

    def _advance_jobs(self, snapshot: Snapshot) -> None:
        for job_id, quiet in self._changes.due(snapshot):
            with logs.about(job=job_id):
                self._advance(job_id, quiet)

    def _advance(self, job_id: str, quiet: set[int]) -> None:
        try:
            with self._database.write() as session:
                lifecycle.advance(session, job_id, quiet)
        except (Unreachable, NotFound):
            raise
        except Exception as error:
            # A job that cannot be advanced must not stop all the others.
            log.exception("the job could not be advanced")
            message = f"the scheduler failed on it ({type(error).__name__}); see its log"
            with self._database.write() as session:
                job = jobs.find(session, job_id, lock=True)
                jobs.end(session, job, "failed", JobError(code="internal", message=message))

    def _order_references(self, snapshot: Snapshot) -> None:
        coming = {group.link.task_id for group in snapshot.groups if group.kind == "reference"}
        for job in snapshot.jobs:
            needy = {link.task_id: link.id for link in _lacking_references(job)}
            if not (link_ids := [needy[task_id] for task_id in needy if task_id not in coming]):
                continue
            coming.update(needy)
            with self._database.write() as session:
                locked = jobs.find(session, job.id, lock=True)
                ordered = {
                    batch.link_id
                    for batch in batches.open_batches(session, job.id)
                    if batch.kind == "reference"
                }
                for link in _lacking_references(locked) if locked.finished_at is None else ():
                    if link.id in link_ids and link.id not in ordered:
                        batches.add_reference(session, link)


def _lacking_references(job: Job) -> list[Link]:
    lacking = [
        link
        for link in job.links
        if link.state in ("searching", "stopped", "racing")
        and not (link.error or link.task.reference_blob)
    ]
    if not lacking or job.checking or job.device_class.described is None:
        return []
    return list(filter(kind_of(job).needs_reference, lacking))
