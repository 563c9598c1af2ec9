"""Sends batches to their queues, and keeps those shallow so that priority can still count."""

import itertools
import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from datetime import timedelta

from celery import Celery
from sqlalchemy.orm import Session

from tunefleet.core.traces import TraceJson
from tunefleet.protocol import queues
from tunefleet.service import logs
from tunefleet_db.engine import Database
from tunefleet_db.queries import batches, jobs, leases
from tunefleet_db.tables import Batch
from tunefleet_scheduler.control.snapshot import Snapshot

_BATCHES_PER_CONSUMER = 2
_RESEND_AFTER = timedelta(seconds=3)

log = logging.getLogger(__name__)


def dispatch(database: Database, app: Celery, snapshot: Snapshot) -> None:
    for job_id, due in itertools.groupby(list(due_batches(snapshot)), lambda b: b.link.job_id):
        with database.write(notify=False) as session:
            jobs.mark_served(session, job_id)
            marked = [batch for batch in due if leases.mark_sent(session, batch)]
        for batch, message in zip(marked, messages_for(snapshot.session, marked), strict=True):
            try:
                _send(app, batch, message)
            except Exception as error:
                with logs.about(job=message.job, task=message.task, batch=batch.id):
                    log.warning("the batch was not sent, and will be sent again: %s", error)
                return


def _send(app: Celery, batch: Batch, message: queues.BatchMessage) -> None:
    app.send_task(
        queues.BUILD_TASK if batch.stage == "build" else queues.MEASURE_TASK,
        [dict(message)],
        queue=batch.queue,
        argsrepr=f"job {message.job}, task {batch.link.name}, {batch.kind} × {batch.size}",
    )


def due_batches(snapshot: Snapshot) -> Iterator[Batch]:
    by_queue: dict[str, list[Batch]] = defaultdict(list)
    for batch in snapshot.batches:
        by_queue[batch.queue].append(batch)
    for queue, queued in by_queue.items():
        slots, states = snapshot.slots[queue], Counter(batch.state for batch in queued)
        unclaimed = [
            batch
            for batch in queued
            if batch.state == "sent"
            and batch.sent_at
            and batch.sent_at < snapshot.now - _RESEND_AFTER
        ]
        yield from unclaimed[: max(0, slots - states["claimed"])]

        room = _BATCHES_PER_CONSUMER * slots - states["sent"] - states["claimed"]
        out = [batch for batch in queued if batch.state != "waiting"]
        waiting = [batch for batch in queued if batch.state == "waiting"]
        while room > 0 and waiting:
            shares = Counter(batch.link.job_id for batch in out)
            batch = min(waiting, key=lambda b: _rank(b, shares))
            waiting.remove(batch)
            if _is_ready(snapshot, batch, out):
                out.append(batch)
                room -= 1
                yield batch


def _rank(batch: Batch, shares: Counter[str]) -> tuple[float, ...]:
    job = batch.link.job
    return -job.priority, shares[job.id], job.turn, batch.id


def _is_ready(snapshot: Snapshot, batch: Batch, out: list[Batch]) -> bool:
    if batch.stage == "build":
        return snapshot.can_run(batch.link.job)
    task = batch.link.task
    is_only_timed = batch.among_rivals and batch.link.kernel
    if batch.kind in ("trials", "race") and task.reference_blob is None and not is_only_timed:
        return False
    if batch.kind != "trials":
        return True
    # A task's first results choose its anchor, which every later batch needs.
    alone = not any(other.link.task_id == task.id for other in out)
    return alone or task.id in snapshot.anchored


def messages_for(session: Session, seen: Sequence[Batch]) -> list[queues.BatchMessage]:
    traces = batches.unbuilt_traces(session, [batch for batch in seen if batch.stage == "build"])
    return [_message(batch, traces.get(batch.id)) for batch in seen]


def _message(seen: Batch, traces: dict[int, TraceJson] | None) -> queues.BatchMessage:
    link = seen.link
    message = queues.BatchMessage(
        batch=seen.id, kind=seen.kind, job=link.job_id, task=link.task_id, size=seen.size
    )
    if traces is None:
        return message
    return queues.BuildMessage(**dict(message), workload=link.task.workload_id, traces=traces)
