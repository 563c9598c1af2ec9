"""The quick ways into the database keep the promises of the ordinary ones."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import func, select, text
from sqlalchemy.exc import IntegrityError

from tests.support import rows
from tests.support.waiting import wait_for
from tunefleet.core.libraries import Library
from tunefleet.core.measurements import Measured
from tunefleet_db import bulk
from tunefleet_db.outages import DatabaseDown
from tunefleet_db.queries import batches, blobs, jobs, leases, results
from tunefleet_db.tables import Batch, Blob, Trial

AWKWARD = ['"{NULL},\\ é %(x)s %s', "NULL", ""]


@pytest.fixture
def shared(templates):
    """PostgreSQL alone lets transactions overlap."""
    with templates.migrated("postgresql", unattended=True) as database:
        yield database


def test_awkward_values_are_stored_as_given(database):
    proposed = [
        rows.trial(AWKWARD[n], decisions={AWKWARD[n]: n}, predicted_s=[None, 1, 0.1 + 0.2][n])
        for n in range(3)
    ]
    errors = [math.inf, None, 5e-324]

    rows.measure(
        database,
        rows.add_job(database),
        proposed,
        lambda n, trial: Measured(trial, "wrong_result", AWKWARD[n], errors[n]),
    )

    with database.read() as session:
        stored = session.scalars(select(Trial).order_by(Trial.id)).all()
        assert [(t.trace, t.decisions, t.predicted_s) for t in stored] == [
            (t.trace, t.decisions, t.predicted_s) for t in proposed
        ]
        assert [(t.error, t.relative_error, t.latency_s, t.packed) for t in stored] == [
            (error, size, None, []) for error, size in zip(AWKWARD, errors, strict=True)
        ]


def test_a_broken_constraint_is_the_usual_error_and_undoes_every_row(database):
    _, ids = rows.add_batch(database, rows.add_job(database), [rows.trial(1), rows.trial(2)])
    changes = [{"id": ids[0], "origin": "user"}, {"id": ids[1], "origin": "nowhere"}]

    with pytest.raises(IntegrityError), database.write() as session:
        bulk.update_rows(session, Trial, changes)

    with database.read() as session:
        assert set(session.scalars(select(Trial.origin))) == {"search"}


def test_a_lost_connection_is_an_outage_and_the_next_try_works(shared):
    with shared.write() as session:
        key = blobs.put(session, b"kept")

    with pytest.raises(DatabaseDown), shared.write() as doomed:
        pid = doomed.scalar(text("SELECT pg_backend_pid()"))
        with shared.write() as other:
            other.execute(text("SELECT pg_terminate_backend(:pid, 60000)"), {"pid": pid})
        blobs.get(doomed, key)

    with shared.read() as session:
        assert blobs.get(session, key) == b"kept"


def test_batches_that_fail_at_once_with_one_binary_leave_no_blob(shared):
    link_id, claims = rows.add_job(shared), []
    for n in range(2):
        batch_id, (trial_id,) = rows.add_batch(shared, link_id, [rows.trial(n)])
        with rows.holding(shared, rows.claim(shared, batch_id, "build")) as (session, batch):
            results.record_builds(session, batch, [results.Built(trial_id, 1, Library(b"same"))])
        claims.append((rows.claim(shared, batch_id, "measure"), trial_id))

    def fail(session, claim, trial_id):
        crashed = [Measured(trial_id, "run_error", "it crashed")]
        results.record_trials(session, leases.hold(session, claim), 1, crashed)

    def fail_second():
        with shared.write() as session:
            fail(session, *claims[1])

    with ThreadPoolExecutor(1) as threads:
        with shared.write() as session:
            fail(session, *claims[0])
            second = threads.submit(fail_second)
            wait_for(lambda: rows.someone_waits(shared), "the second write to wait")
        second.result()

    with shared.read() as session:
        assert session.scalar(select(func.count()).where(Blob.content == b"same")) == 0


def test_sending_does_not_wait_for_a_cancel(shared):
    link_id = rows.add_job(shared)
    ids = [rows.add_batch(shared, link_id, [rows.trial(n)])[0] for n in range(2)]
    with shared.write() as session:
        jobs.mark_served(session, "job")

    with shared.write() as cancelling, shared.write() as sending:
        assert jobs.find(cancelling, "job", lock=True).state == "running"
        batches.cancel(cancelling, ids[0])
        sending.execute(text("SET LOCAL lock_timeout = '1s'"))
        jobs.mark_served(sending, "job")
        assert [leases.mark_sent(sending, sending.get(Batch, n)) for n in ids] == [False, True]
