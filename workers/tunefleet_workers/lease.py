"""A worker's hold on one batch, from the claim to the last write."""

import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from sqlalchemy.orm import Session

from tunefleet.host import disks
from tunefleet.host.versions import tvm_version
from tunefleet.protocol.queues import BatchMessage
from tunefleet.service.children.handle import Aborted, Child, ScratchFull
from tunefleet.service.children.serve import describe_error
from tunefleet_db import outages
from tunefleet_db.engine import Database
from tunefleet_db.outages import DatabaseDown, StoreDown
from tunefleet_db.queries import cluster, fleet, leases, losses
from tunefleet_db.tables import Stage
from tunefleet_workers.standby import Standby

_RENEWAL_S = 1.0
"""Also how soon a worker learns that its batch was cancelled."""
_STORE_PAUSE_S = 5.0

log = logging.getLogger(__name__)


class Unfit(Exception):
    """The worker is at fault, and not its batch."""


class Lease:
    def __init__(self, database: Database, claim: leases.Claim, lease_s: float) -> None:
        self._database = database
        self._claim = claim
        self._lease_s = lease_s
        self._writing = threading.Lock()
        """A renewal would wait for a write's row lock anyway, but on a connection of its own."""

    def write(self, record: Callable[[Session, leases.Held], None]) -> None:
        """Raises `LeaseLost`. Results are worth waiting out a database's restart for."""

        def attempt() -> None:
            with self._writing, self._database.write() as session:
                record(session, leases.hold(session, self._claim))

        outages.outwait(attempt)

    def renew_until(self, finished: threading.Event, children: Sequence[Child]) -> None:
        while not finished.wait(min(_RENEWAL_S, self._lease_s / 3)):
            try:
                with (
                    suppress(DatabaseDown),
                    self._writing,
                    self._database.write(notify=False) as session,
                ):
                    leases.renew(session, self._claim, self._lease_s)
            except leases.LeaseLost:
                if not finished.wait(0.05):
                    for child in children:
                        child.abort()
                return


class Leaser:
    """Claims batches for one of a worker's slots."""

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
        self._tvm_version = tvm_version()
        self._database = database
        self._worker_id = worker_id
        self._stage: Stage = stage
        self._lease_s = lease_s
        self._children = children
        self._renewer = ThreadPoolExecutor(1)

    def run(self, message: BatchMessage, work: Callable[[Lease], str]) -> str:
        if (claim := self._claim(message)) is None:
            return "nothing to do: the message was late or a duplicate"
        lease, finished = Lease(self._database, claim, self._lease_s), threading.Event()
        renewals = self._renewer.submit(lease.renew_until, finished, self._children)
        try:
            return work(lease)
        except (Aborted, leases.LeaseLost):
            return "dropped: the batch was cancelled, or has passed to another worker"
        except Exception as error:
            cause = describe_error(error)
            blamed = None if isinstance(error, Unfit | DatabaseDown | ScratchFull) else cause
            log.error("giving the batch back: %s", cause)
            with suppress(leases.LeaseLost):
                lease.write(lambda session, batch: losses.give_back(session, batch, blamed))
            if isinstance(error, ScratchFull):
                finished.set()
                self._wait_for_room(error)
            elif isinstance(error, StoreDown):
                finished.set()
                self._pause_for_store(error)
            return f"given back: {cause}"
        finally:
            finished.set()
            if failure := renewals.exception():
                log.error("the lease was not renewed: %s", describe_error(failure))
            for child in self._children:
                child.resume()

    def _wait_for_room(self, full: ScratchFull) -> None:
        """Meanwhile its row says why it takes no work."""
        for _ in self._standby.every(_RENEWAL_S):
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
            fleet.set_fault(session, self._worker_id, fault)

    def _claim(self, message: BatchMessage) -> leases.Claim | None:
        """Waits while the database is down, or the cluster has another TVM."""
        for _ in self._standby.every(_RENEWAL_S):
            with suppress(DatabaseDown), self._database.write(notify=False) as session:
                claim = leases.claim(
                    session,
                    message.job,
                    message.batch,
                    self._stage,
                    self._worker_id,
                    self._lease_s,
                    self._tvm_version,
                )
                if claim or not fleet.version_fault(
                    self._tvm_version, cluster.tvm_version(session)
                ):
                    return claim
        return None
