"""Puts jobs and results into a database without running any service."""

from contextlib import contextmanager

from sqlalchemy import text

from tests.support import kernels
from tunefleet.core.conditions import Conditions
from tunefleet.core.keys import content_key
from tunefleet.core.libraries import Library
from tunefleet.core.measurements import Measured
from tunefleet.protocol import queues
from tunefleet.protocol.spec import parse_job
from tunefleet_db.queries import (
    batches,
    blobs,
    fleet,
    interim_results,
    leases,
    results,
    tasks,
    workers,
)
from tunefleet_db.tables import Batch, Job, Link, Worker

CLASS = "cpu-test-2c"


def add_job(
    database, job_id="job", operator="matmul:m=8,n=8,k=8", hardware=kernels.HARDWARE, **job
):
    """A job with one task, whose reference exists. Returns its link's id."""
    function = kernels.parse_operator(operator)
    with database.write() as session:
        fleet.register_device(session, CLASS, hardware, "host", "cpu:0-1", [0, 1])
        stored = tasks.workloads_like(session, function)
        workload_id = next(iter(stored), None) or tasks.add_workload(session, function, 0)
        task = tasks.find_or_add(session, workload_id, CLASS, Conditions())
        task.reference_blob, task.default_rtol = blobs.put(session, b"reference"), 1e-4
        link = Link(task=task, name="kernel", weight=1, alternatives=0)
        link.argument_names, link.own_traces = [], []
        fields = {"priority": 0, "atol": 0, "build_timeout_s": 30, "run_timeout_s": 10} | job
        spec = parse_job({"workloads": [{"tvmscript": "unused"}]})
        session.add(Job(id=job_id, name=job_id, spec=spec, task_set=job_id, links=[link], **fields))
        session.flush()
        return link.id


def add_workers(database, builders=1, devices=1):
    queue_of = {
        "build": (queues.build_queue(kernels.HARDWARE.architecture), builders),
        "measure": (queues.measure_queue(CLASS), devices),
    }
    with database.write() as session:
        for stage, (queue, slots) in queue_of.items():
            worker = Worker(id=stage, stage=stage, queues=[queue], slots=slots, host="host", pid=1)
            workers.beat(session, worker, 600)


def trial(label, **fields):
    trace = [[["GetSBlock", [], [str(label), "main"], ["b0"]]], []]
    return batches.NewTrial("search", trace, content_key(trace), **fields)


def add_batch(database, link_id, trials):
    """Returns the batch's id and its trials'."""
    with database.write() as session:
        (batch,) = batches.add_trials(session, session.get_one(Link, link_id), trials, len(trials))
        return batch.id, [each.id for each in batches.members(session, batch)]


def claim(database, batch_id, stage, lease_s=600):
    with database.write() as session:
        batch = session.get_one(Batch, batch_id)
        assert leases.mark_sent(session, batch)
        return leases.claim(session, batch.link.job_id, batch_id, stage, "worker", lease_s)


@contextmanager
def holding(database, held):
    with database.write() as session:
        yield session, leases.hold(session, held)


def build(database, batch_id, trial_ids):
    with holding(database, claim(database, batch_id, "build")) as (session, batch):
        builds = [results.Built(n, 0.1, Library(f"binary {n}".encode())) for n in trial_ids]
        results.record_builds(session, batch, builds)


def timed(trial_id, latency_s, anchor_s=None, outcome="ok", relative_error=1e-6):
    error = None if outcome == "ok" else "it went wrong"
    anchor = [] if anchor_s is None else [anchor_s]
    return Measured(trial_id, outcome, error, relative_error, 1.0, [latency_s], anchor)


def measure(database, link_id, trials, result_for, device_id=1):
    """Take a batch through both stages. `result_for(position, id)` gives each `Measured`."""
    batch_id, trial_ids = add_batch(database, link_id, trials)
    build(database, batch_id, trial_ids)
    with holding(database, claim(database, batch_id, "measure")) as (session, batch):
        measured = [result_for(*pair) for pair in enumerate(trial_ids)]
        results.record_trials(session, batch, device_id, measured)
    return trial_ids


def store_interim(database, held, measured):
    with database.stepwise() as session:
        interim_results.record(session, held, 600, CLASS, 1, measured)


def someone_waits(database):
    """For a lock, on PostgreSQL."""
    with database.read() as session:
        return session.scalar(text("SELECT count(*) FROM pg_locks WHERE NOT granted"))
