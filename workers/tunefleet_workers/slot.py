"""One of a worker's slots. It claims batches, and works on one at a time.

Far from the database, a batch's round trips can take as long as its work. The slot then claims and
reads the next batch of trials just before it is needed, and stores results while it goes on.
"""

import contextvars
import logging
import math
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from tunefleet.host import disks
from tunefleet.protocol.queues import BatchMessage
from tunefleet.service.children.handle import Aborted, Child, ScratchFull
from tunefleet.service.children.serve import describe_error
from tunefleet_db import outages, schema
from tunefleet_db.engine import Database
from tunefleet_db.outages import DatabaseDown, StoreDown
from tunefleet_db.queries import cluster, leases, losses, workers
from tunefleet_db.tables import Stage
from tunefleet_workers.lease import Lease, Unfit
from tunefleet_workers.standby import Standby

Work = Callable[[Lease], str]
"""It returns a line that says what came of the batch."""

_RETRY_S = 1.0
_STORE_PAUSE_S = 5.0
_FAR_S = 0.004
_PINGS, _PING_EVERY_S = 3, 10.0
_TRIPS_TO_FETCH, _TRIPS_PER_BATCH = 15, 30
_MOST_AHEAD = 3
_NEGLIGIBLE_SHARE = 0.05

log = logging.getLogger(__name__)


class Slot:
    def __init__(
        self,
        database: Database,
        worker_id: str,
        stage: Stage,
        lease_s: float,
        children: Sequence[Child],
        standby: Standby,
    ) -> None:
        self._standby = standby
        self._database = database
        self._worker_id = worker_id
        self._stage: Stage = stage
        self._lease_s = lease_s
        self._children = children
        self.turn = threading.Lock()
        """Whoever has it may use the children."""
        self._renewers = ThreadPoolExecutor(_MOST_AHEAD + 2)
        self._overlapping = ThreadPoolExecutor(_MOST_AHEAD + 1)
        standby.before_leaving.append(self._overlapping.shutdown)
        self._trouble: Exception | None = None
        self._round_trip_s = self._trial_s = self._batch_s = self._next_ping = 0.0
        self._ahead = 0

    def run(self, message: BatchMessage, prepare: Callable[[], Work]) -> str:
        """`prepare` reads what the work needs, and must leave the children alone."""
        if (claim := self._claim(message)) is None:
            return "nothing to do: the message was late or a duplicate"
        overlaps = message.kind == "trials" and self._ahead > 0
        lease = Lease(self._database, claim, self._lease_s, overlaps)
        renewals = self._renewers.submit(lease.keep_renewing)
        work = partial(self._work_on, message, lease, prepare)
        summary = self._overlap(message, lease, work) if overlaps else work()
        if lease.finished.is_set() and (failure := renewals.exception()):
            log.error("the lease was not renewed: %s", describe_error(failure))
        trouble, self._trouble = self._trouble, None
        if isinstance(trouble, ScratchFull):
            self._wait_for_room(trouble)
        elif isinstance(trouble, StoreDown):
            self._pause_for_store(trouble)
        return summary

    def _overlap(self, message: BatchMessage, lease: Lease, work: Callable[[], str]) -> str:
        """Returns when it is time to fetch the next batch."""
        self._overlapping.submit(contextvars.copy_context().run, lambda: log.info("%s", work()))
        lease.began.wait()
        lease.ended.wait(message.size * self._trial_s - _TRIPS_TO_FETCH * self._round_trip_s)
        return "under way, while the next batch is fetched"

    def _work_on(self, message: BatchMessage, lease: Lease, prepare: Callable[[], Work]) -> str:
        try:
            work = prepare()
            with self.turn, lease.using(self._children):
                summary = work(lease)
            if message.kind == "trials":
                self._batch_s, self._trial_s = lease.worked_s, lease.worked_s / message.size
            lease.catch_up()
            return summary
        except (Aborted, leases.LeaseLost):
            return "dropped: the batch was cancelled, or has passed to another worker"
        except Exception as error:
            self._trouble, cause = error, describe_error(error)
            blamed = None if isinstance(error, Unfit | DatabaseDown | ScratchFull) else cause
            log.error("giving the batch back: %s", cause)
            with suppress(leases.LeaseLost):
                lease.write(lambda session, batch: losses.give_back(session, batch, blamed))
            return f"given back: {cause}"
        finally:
            lease.finish()

    def _wait_for_room(self, full: ScratchFull) -> None:
        """Meanwhile its row says why it takes no work."""
        for _ in self._standby.every(_RETRY_S):
            fault = str(full) if disks.is_full(full.folder) else None
            with suppress(DatabaseDown):
                self._set_fault(fault)
                if fault is None:
                    return

    def _pause_for_store(self, outage: StoreDown) -> None:
        """Not until the store is back, since other jobs' batches may not need it."""
        faults = str(outage), None
        for fault, _ in zip(faults, self._standby.every(_STORE_PAUSE_S), strict=False):
            outages.outwait(partial(self._set_fault, fault))

    def _set_fault(self, fault: str | None) -> None:
        with self._database.write(notify=not fault) as session:
            workers.set_fault(session, self._worker_id, fault)

    def _claim(self, message: BatchMessage) -> leases.Claim | None:
        """Waits while the database is down, or the cluster is of another version."""
        version = schema.own_version()
        terms = self._worker_id, self._lease_s, version
        for _ in self._standby.every(_RETRY_S):
            with suppress(DatabaseDown):
                if self._batch_s and time.monotonic() >= self._next_ping:
                    self._find_the_distance()
                with self._database.stepwise() as session:
                    claim = leases.claim(session, message.job, message.batch, self._stage, *terms)
                    if claim or not cluster.version_fault(version, cluster.version(session)):
                        return claim
        return None

    def _find_the_distance(self) -> None:
        """And tell the scheduler how many more batches it takes to keep this slot at work."""
        self._round_trip_s, ahead = math.inf, 0
        for _ in range(_PINGS):
            self._round_trip_s = min(self._round_trip_s, self._database.round_trip_s())
            share = _TRIPS_PER_BATCH * self._round_trip_s / self._batch_s
            if self._round_trip_s < _FAR_S or share <= _NEGLIGIBLE_SHARE:
                break
        else:
            ahead = min(math.ceil(share - _NEGLIGIBLE_SHARE), _MOST_AHEAD)
        if ahead or self._ahead:
            with self._database.stepwise() as session:
                workers.set_ahead(session, self._worker_id, ahead)
        self._ahead, self._next_ping = ahead, time.monotonic() + _PING_EVERY_S
