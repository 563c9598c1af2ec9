"""Any order of sends, claims, losses, writes and a cancel keeps a job's books right."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from datetime import UTC, datetime

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from sqlalchemy import select, text

from tests.support import rows
from tests.support.waiting import wait_for
from tunefleet.core.libraries import Library
from tunefleet_db.queries import batches, jobs, leases, losses, results, tallies
from tunefleet_db.tables import Batch, Blob, Measurement, Trial

pytestmark = pytest.mark.slow

LONG_AGO = datetime(2000, 1, 1, tzinfo=UTC)
PICK = st.integers(0, 3)


def recent(items, pick):
    return items[-1 - pick % len(items)]


class Leases(RuleBasedStateMachine):
    def __init__(self, database, link_id):
        super().__init__()
        self.database, self.link_id = database, link_id
        self.labels = itertools.count()
        self.messages, self.claims = [], []
        self.current = {}
        """The model: the one claim of each batch that may write."""
        self.outcomes = {}
        self.cancelled = False

    @initialize()
    def start(self):
        self.propose(3)

    @precondition(lambda self: not self.cancelled and len(self.current) > 1)
    @rule()
    def cancel(self):
        self._cancel()

    @precondition(lambda self: not self.cancelled)
    @rule(size=st.integers(1, 3))
    def propose(self, size):
        rows.add_batch(
            self.database, self.link_id, [rows.trial(next(self.labels)) for _ in range(size)]
        )

    @rule(pick=PICK)
    def send_and_deliver(self, pick):
        with self.database.write() as session:
            if unclaimed := [b for b in batches.open_batches(session) if b.state != "claimed"]:
                batch = unclaimed[pick % len(unclaimed)]
                assert leases.mark_sent(session, batch)
                self.messages.append((batch.id, batch.stage))
        if unclaimed:
            # As when a message was sent again, and two workers take it at once.
            with ThreadPoolExecutor(2) as threads:
                claims = threads.map(self._deliver, [self.messages[-1]] * 2)
            assert sum(map(bool, claims)) == 1

    @precondition(lambda self: self.messages)
    @rule(pick=PICK)
    def deliver_again(self, pick):
        assert not self._deliver(recent(self.messages, pick))

    @precondition(lambda self: self.current)
    @rule(pick=PICK)
    def expire(self, pick):
        batch_id = recent(list(self.current), pick)
        with self.database.write() as session:
            leases.renew(session, self.current.pop(batch_id), -1)
            assert [batch.id for batch in losses.expire_leases(session, LONG_AGO)] == [batch_id]

    @precondition(lambda self: self.claims)
    @rule(pick=PICK, count=st.integers(1, 3))
    def write(self, pick, count):
        claim = recent(self.claims, pick)
        if self.current.get(claim.batch_id) != claim:
            with pytest.raises(leases.LeaseLost), rows.holding(self.database, claim):
                pass
            return
        with rows.holding(self.database, claim) as (session, batch):
            self._record(session, batch, count)

    @precondition(lambda self: self.claims and not self.database.is_sqlite)
    @rule(pick=PICK)
    def write_an_interim_result_twice(self, pick):
        claim = recent(self.claims, pick)
        is_current = self.current.get(claim.batch_id) == claim
        with self.database.read() as session:
            batch = session.get(Batch, claim.batch_id)
            ids = [trial.id for trial in batches.members(session, batch)]
        if not ids or (is_current and (batch.stage == "build" or len(ids) == 1)):
            return
        for _ in range(2):
            with nullcontext() if is_current else pytest.raises(leases.LeaseLost):
                rows.store_interim(self.database, claim, [rows.timed(ids[0], 1 / ids[0], 1)])

    @precondition(lambda self: self.current and not self.database.is_sqlite)
    @rule(pick=PICK, count=st.integers(1, 3))
    def expire_during_a_write(self, pick, count):
        """The scheduler neither waits for the row's lock, nor takes the batch from under it."""
        claim = recent(list(self.current.values()), pick)
        with self.database.write() as session:
            leases.renew(session, claim, -1)
        with rows.holding(self.database, claim) as (session, batch):
            with self.database.write() as scheduler:
                scheduler.execute(text("SET LOCAL lock_timeout = '5s'"))
                assert losses.expire_leases(scheduler, LONG_AGO) == []
            leases.renew(session, claim, 600)
            self._record(session, batch, count)

    @precondition(lambda self: len(self.current) > 1 and not self.database.is_sqlite)
    @rule(pick=PICK, count=st.integers(1, 3))
    def cancel_during_a_write(self, pick, count):
        """The cancel waits for the row's lock, and then refunds only what was not written."""
        claim = recent(list(self.current.values()), pick)
        with ThreadPoolExecutor(1) as threads:
            with rows.holding(self.database, claim) as (session, batch):
                self._record(session, batch, count)
                cancelling = threads.submit(self._cancel)
                wait_for(lambda: rows.someone_waits(self.database), "the cancel to wait")
            cancelling.result()

    @invariant()
    def the_books_are_right(self):
        with self.database.read() as session:
            trials = session.scalars(select(Trial)).all()
            outcomes = {t.id: (t.outcome, t.latency_s) for t in trials if t.outcome}
            assert outcomes.items() >= self.outcomes.items()
            self.outcomes = outcomes
            assert jobs.find(session, "job").trials_reserved == len(trials)
            assert sum(tallies.totals(session)["trials"].values()) == len(outcomes)
            measured = sorted(session.scalars(select(Measurement.trial_id)))
            assert measured == sorted(t.id for t in trials if t.outcome == "ok")
            opened = {batch.id for batch in batches.open_batches(session)}
            assert opened == {t.batch_id for t in trials if not t.outcome}
            claimed = session.scalars(select(Batch.id).filter_by(state="claimed"))
            assert set(claimed) == self.current.keys()
            binaries = {t.binary_blob for t in trials if t.binary_blob}
            assert len(session.scalars(select(Blob.key)).all()) == len(binaries) + 1

    def _record(self, session, batch, count):
        ids = [trial.id for trial in batches.members(session, batch)]
        if batch.stage == "build":
            builds = [results.Built(n, 0.1, Library(b"%d" % n)) for n in ids]
            results.record_builds(session, batch, builds)
        else:
            results.record_trials(session, batch, 1, [rows.timed(n, 1 / n) for n in ids[:count]])
        if batch.state != "claimed":
            del self.current[batch.id]

    def _cancel(self):
        with self.database.write() as session:
            jobs.cancel(session, "job")
        self.cancelled, self.current = True, {}

    def _deliver(self, message):
        with self.database.write() as session:
            claim = leases.claim(session, "job", *message, "worker", 600)
        if claim:
            self.claims.append(claim)
            self.current[claim.batch_id] = claim
        return claim


def test_the_lease_state_machine(backend, templates):
    with ExitStack() as example:

        def machine():
            example.close()
            database = example.enter_context(templates.migrated(backend))
            return Leases(database, rows.add_job(database))

        run_state_machine_as_test(
            machine, settings=settings(max_examples=20, stateful_step_count=40)
        )
