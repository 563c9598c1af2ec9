"""A worker's hold on one batch, from the claim to the last write."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

from sqlalchemy.orm import Session

from tunefleet.service.children.handle import Child
from tunefleet_db import outages
from tunefleet_db.engine import Database
from tunefleet_db.outages import DatabaseDown
from tunefleet_db.queries import leases

Record = Callable[[Session, leases.Held], None]
Renewal = Callable[[Session, leases.Claim, float], None]
"""One statement that renews the lease for so many seconds, whatever else it writes."""

_RENEWAL_S = 1.0
_RENEWAL_PER_AGE = 0.25
"""A renewal also shows that the batch was cancelled, which is the less urgent the longer it is."""
_RENEWALS_PER_LEASE = 2


class Unfit(Exception):
    """The worker is at fault, and not its batch."""


class Lease:
    def __init__(
        self, database: Database, claim: leases.Claim, lease_s: float, overlaps: bool
    ) -> None:
        """If it `overlaps`, the slot works on other batches while this one is read and written."""
        self._database = database
        self._claim = claim
        self._lease_s = lease_s
        self._writing = threading.RLock()
        """A renewal would wait for a write's row lock anyway, but on a connection of its own."""
        self._writer = ThreadPoolExecutor(1) if overlaps else None
        self._behind: list[Future[None]] = []
        self._guard = threading.Lock()
        self._children: Sequence[Child] = ()
        self._is_lost = False
        self._renewed_at = time.monotonic()
        self._began_at, self._ended_at = time.monotonic(), 0.0
        self.began, self.ended, self.finished = (threading.Event() for _ in range(3))
        """Its work in the slot, and then its last write."""

    @property
    def worked_s(self) -> float:
        return (self._ended_at or time.monotonic()) - self._began_at

    @contextmanager
    def using(self, children: Sequence[Child]) -> Iterator[None]:
        """Their steps are aborted if the lease is lost."""
        with self._guard:
            if self._is_lost:
                raise leases.LeaseLost
            self._children, self._began_at = children, time.monotonic()
        self.began.set()
        try:
            yield
        finally:
            with self._guard:
                self._children, self._ended_at = (), time.monotonic()
            for child in children:
                child.resume()
        self.ended.set()

    def write(self, record: Record) -> None:
        """Raises `LeaseLost`. Results are worth waiting out a database's restart for."""
        self.catch_up()
        outages.outwait(partial(self._write, record))

    def write_behind(self, record: Record) -> None:
        """For a write that the work need not wait for."""
        self._in_turn(partial(self._write, record))

    def renew_behind(self, renewal: Renewal) -> None:
        self._in_turn(partial(self._renew, renewal))

    def catch_up(self) -> None:
        while self._behind:
            self._behind.pop(0).result()

    def finish(self) -> None:
        for event in (self.began, self.ended, self.finished):
            event.set()

    def keep_renewing(self) -> None:
        longest_s, since = self._lease_s / _RENEWALS_PER_LEASE, time.monotonic()
        while True:
            renewed_at = self._renewed_at
            pause_s = min(max(_RENEWAL_S, _RENEWAL_PER_AGE * (renewed_at - since)), longest_s)
            if self.finished.wait(renewed_at + pause_s - time.monotonic()):
                return
            try:
                with self._writing:
                    if self._renewed_at == renewed_at:
                        self._renew(leases.renew)
            except DatabaseDown:
                since = time.monotonic()
            except leases.LeaseLost:
                if not self.finished.wait(0.05):
                    self._abort()
                return

    def _abort(self) -> None:
        with self._guard:
            self._is_lost = True
            for child in self._children:
                child.abort()

    def _in_turn(self, attempt: Callable[[], None]) -> None:
        if self._writer is None:
            outages.outwait(attempt)
        else:
            self._behind.append(self._writer.submit(outages.outwait, attempt))

    def _renew(self, renewal: Renewal) -> None:
        with self._writing:
            self._renewed_at = time.monotonic()
            with self._database.stepwise() as session:
                renewal(session, self._claim, self._lease_s)

    def _write(self, record: Record) -> None:
        with self._writing, self._database.write() as session:
            batch = leases.hold(session, self._claim)
            batch.worked_s = self.worked_s if self._writer else None
            record(session, batch)
