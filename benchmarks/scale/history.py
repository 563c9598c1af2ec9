"""What everyday requests cost as the database grows. The stored trials are made up."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import TypeVar

from sqlalchemy import text

from benchmarks.interleave import speed
from benchmarks.scale import simulated
from benchmarks.scale.cluster import Cluster, running
from benchmarks.scale.examples import proposals_for
from tunefleet.core.libraries import Library
from tunefleet.core.measurements import Measured
from tunefleet.protocol import queues
from tunefleet.protocol.children import ChildOptions
from tunefleet.search.features import ESTIMATE
from tunefleet.service.children.handle import Child
from tunefleet.service.children.nursery import Nursery
from tunefleet.service.launch import SEARCHING
from tunefleet_db.queries import batches, blobs, jobs, leases, results, tasks, workers
from tunefleet_db.tables import Worker
from tunefleet_scheduler.control import proposer
from tunefleet_scheduler.control.orders import Order, next_orders
from tunefleet_scheduler.control.snapshot import Snapshot

SMALL, LARGE = 100_000, 1_000_000
_TRIALS_PER_TASK = 1000
_ROUNDS = 15
# Stock TVM's schedules have none, and count as slow.
_WITHOUT_AN_ESTIMATE = 20.0
_TUNED = "matmul:m=256,n=384,k=512"
_NEW = "matmul:m=256,n=512,k={k}"

_Result = TypeVar("_Result")

# Copies of the one tuned task, with its job, each under another hash.
_COPY_TASKS = """
WITH copies AS (
    INSERT INTO workloads (structural_hash, tvm_version, plugin_set, ordinal, family,
        module_json, signature, created_at)
    SELECT 'copy ' || n, tvm_version, plugin_set, 0, family, module_json, signature, created_at
    FROM workloads, generate_series(1, :count) n RETURNING id
), new_tasks AS (
    INSERT INTO tasks (workload_id, class_name, conditions_key, conditions, reference_blob,
        default_rtol)
    SELECT copies.id, class_name, conditions_key, conditions, reference_blob, default_rtol
    FROM tasks, copies RETURNING id
), new_jobs AS (
    INSERT INTO jobs (id, name, spec, task_set, priority, atol, build_timeout_s, run_timeout_s,
        state, trials_reserved, trials_reused, warnings, created_at, finished_at)
    SELECT 'copy' || new_tasks.id, name, spec, 'copy' || new_tasks.id, 0, 0, 30, 10,
        state, trials_reserved, 0, warnings, created_at, finished_at
    FROM jobs, new_tasks
), links AS (
    INSERT INTO job_tasks (job_id, task_id, name, weight, alternatives, argument_names,
        own_traces, state, trials_reserved)
    SELECT 'copy' || new_tasks.id, new_tasks.id, name, 1, 0, argument_names,
        own_traces, state, trials_reserved
    FROM job_tasks, new_tasks RETURNING id, job_id, task_id
), new_batches AS (
    INSERT INTO batches (link_id, kind, size, stage, state, attempt, losses, created_at,
        finished_at)
    SELECT links.id, kind, size, stage, state, attempt, 0, created_at, finished_at
    FROM batches, links
), new_trials AS (
    INSERT INTO trials (task_id, job_id, link_id, origin, trace, trace_hash, space, decisions,
        features, packed, outcome, relative_error, absolute_error, latency_s, anchor_ratio,
        is_anchor, device_id, finished_at)
    SELECT links.task_id, links.job_id, links.id, origin, trace, trace_hash, space, decisions,
        features, packed, outcome, relative_error, absolute_error, latency_s, anchor_ratio,
        is_anchor, device_id, finished_at
    FROM links, trials ORDER BY links.id, trials.id RETURNING id, device_id, finished_at
)
INSERT INTO measurements (trial_id, device_id, kind, samples_s, anchor_samples_s, created_at)
SELECT id, device_id, 'trials', '[0.001]', '[0.001]', finished_at FROM new_trials
"""


class _Store:
    """A database of this many trials, all of one family of tasks, with an API and no scheduler."""

    def __init__(self, cluster: Cluster, child: Child, trials: int) -> None:
        self._cluster, self._child, self._database = cluster, child, cluster.database
        self.samples_s: dict[str, list[float]] = defaultdict(list)
        self._tuned_job = self._tune(simulated.register_device(self._database, 0))
        with self._database.write() as session:
            session.execute(text(_COPY_TASKS), {"count": trials // _TRIALS_PER_TASK - 1})
            names = [queues.build_queue("x86_64"), queues.measure_queue(simulated.CLASS)]
            worker = Worker(id="absent", stage="measure", queues=names, slots=1, host="", pid=0)
            workers.beat(session, worker, 86400)
        with self._database.stepwise() as session:
            # What the server would do in the background, and then disturb the timings with.
            for statement in ("VACUUM ANALYZE", "CHECKPOINT"):
                session.execute(text(statement))
        if (stored := cluster.value("SELECT count(*) FROM trials")) != trials:
            raise RuntimeError(f"{stored} trials were stored, not {trials}")

    def time_round(self, number: int) -> None:
        api, submit = self._cluster.api, self._cluster.submit
        job_id = self._timed("submit", lambda: submit(_TUNED, trials=64, reuse=False))
        self._timed("next batch, of a tuned task", self._next_batch)
        api.cancel(job_id)
        job_id = submit(_NEW.format(k=64 * (number + 1)), trials=64)
        self._timed("next batch, of a new task", self._next_batch)
        api.cancel(job_id)
        self._timed("status", lambda: api.job(self._tuned_job))
        self._timed("best record (export)", lambda: api.export(self._tuned_job))

    def _timed(self, name: str, action: Callable[[], _Result]) -> _Result:
        started = time.perf_counter()
        result = action()
        self.samples_s[name].append(time.perf_counter() - started)
        return result

    def _next_batch(self) -> None:
        with self._database.read() as session:
            order = next(next_orders(Snapshot.take(session, None), []))
        self._store(order, proposer.find(self._database, [self._child], order))

    def _store(self, order: Order, found: proposer.Found) -> None:
        if not found.proposals:
            raise RuntimeError(f"the search found nothing: {found.fault}")
        with self._database.write() as session:
            tasks.lease(session, order.task_id, "benchmark")
        proposer.store(self._database, "benchmark", order, found)

    def _tune(self, device_id: int) -> str:
        """Real proposals, whose estimates stand in for their times."""
        job_id = self._cluster.submit(_TUNED, trials=_TRIALS_PER_TASK)
        with self._database.write() as session:
            link = jobs.find(session, job_id).links[0]
            link.task.reference_blob, link.task.default_rtol = blobs.put(session, b"none"), 1e-4
        order = Order(job_id, link.id, link.task_id, "", _TRIALS_PER_TASK, 16)
        self._store(order, proposer.Found(proposals_for(_TUNED, _TRIALS_PER_TASK)))
        with self._database.write() as session:
            for batch in [leases.lock(session, b.id) for b in batches.open_batches(session)]:
                members = batches.members(session, batch)
                built = [results.Built(t.id, 0, Library(t.trace_hash.encode())) for t in members]
                results.record_builds(session, batch, built)
                times = {t.id: t.features[ESTIMATE] or _WITHOUT_AN_ESTIMATE for t in members}
                timed = [Measured(id_, "ok", None, 0, 0, [s], [10]) for id_, s in times.items()]
                results.record_trials(session, batch, device_id, timed)
        return self._cluster.api.cancel(job_id).id


def compare(
    folder: Path, sizes: tuple[int, int] = (SMALL, LARGE), rounds: int = _ROUNDS
) -> dict[str, tuple[float, float]]:
    """For each request: its time in the small database, and the large one's over that."""
    with ExitStack() as stack:
        nursery = stack.enter_context(Nursery(SEARCHING))
        child = stack.enter_context(Child(nursery.address, ChildOptions(4 << 30, folder)))
        small, large = (
            _Store(stack.enter_context(running(folder / str(size))), child, size) for size in sizes
        )
        for number in range(rounds):
            for store in (small, large) if number % 2 else (large, small):
                store.time_round(number)
    return {
        name: (statistics.median(times), speed(times, large.samples_s[name]))
        for name, times in small.samples_s.items()
    }
