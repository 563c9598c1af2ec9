"""Sends batches to their queues, and keeps those shallow so that priority can still count."""

import itertools
import logging
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from functools import partial

from celery import Celery
from sqlalchemy.orm import Session

from tunefleet.core.traces import TraceJson
from tunefleet.protocol import queues
from tunefleet.service import logs
from tunefleet.service.broker import has_messages
from tunefleet_db.engine import Database
from tunefleet_db.queries import batches, jobs, leases
from tunefleet_db.queries.batch_groups import Group, oldest
from tunefleet_db.tables import Batch
from tunefleet_scheduler.control.snapshot import Snapshot

_BATCHES_PER_CONSUMER = 2
_OPEN_PER_EXTRA_BATCH = 16
"""The more there are, the longer a queue must last until the next pass."""
_RESEND_AFTER = timedelta(seconds=3)

log = logging.getLogger(__name__)


def dispatch(database: Database, app: Celery, snapshot: Snapshot) -> None:
    found = list(due_batches(snapshot, partial(has_messages, app)))
    for job_id, due in itertools.groupby(found, lambda batch: batch.link.job_id):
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


def due_batches(
    snapshot: Snapshot, is_backed_up: Callable[[str], bool] = lambda _: False
) -> Iterator[Batch]:
    by_queue: dict[str, list[Group]] = defaultdict(list)
    for group in snapshot.groups:
        by_queue[group.queue].append(group)
    for queue, groups in by_queue.items():
        slots, counts = snapshot.slots[queue], Counter[str]()
        for group in groups:
            counts[group.state] += group.count
        overdue = [group for group in groups if _is_overdue(snapshot, group)]
        # While a queue has messages, an idle consumer is only slow to take them.
        if overdue and (idle := slots - counts["claimed"]) > 0 and not is_backed_up(queue):
            yield from _unclaimed(snapshot, overdue, idle)
        depth = _BATCHES_PER_CONSUMER * slots + snapshot.ahead[queue]
        depth += snapshot.open_batches // _OPEN_PER_EXTRA_BATCH if slots else 0
        yield from _next_in_turn(snapshot, groups, depth - counts["sent"] - counts["claimed"])


def _is_overdue(snapshot: Snapshot, group: Group) -> bool:
    sent_at = group.first_sent_at or snapshot.now
    return group.state == "sent" and sent_at < snapshot.now - _RESEND_AFTER


def _unclaimed(snapshot: Snapshot, groups: list[Group], idle: int) -> Iterator[Batch]:
    before = snapshot.now - _RESEND_AFTER
    for group in groups:
        if idle > 0:
            idle -= len(found := oldest(snapshot.session, group, idle, before))
            yield from found


def _next_in_turn(snapshot: Snapshot, groups: list[Group], room: int) -> Iterator[Batch]:
    """By priority, then to the job with least in the queue, then to the one that waited longest."""
    shares, tasks_out = Counter[str](), set[int]()
    next_ids: dict[Group, int] = {}
    for group in groups:
        if group.state == "waiting":
            next_ids[group] = group.first_id
        else:
            shares[group.link.job_id] += group.count
            tasks_out.add(group.link.task_id)

    def rank(group: Group) -> tuple[float, ...]:
        job = group.link.job
        return -job.priority, shares[job.id], job.turn, next_ids[group]

    loaded: dict[Group, deque[Batch]] = {}
    while room > 0 and next_ids:
        if _is_ready(snapshot, group := min(next_ids, key=rank), tasks_out):
            if group not in loaded:
                loaded[group] = deque(oldest(snapshot.session, group, room))
            yield loaded[group].popleft()
            room -= 1
            shares[group.link.job_id] += 1
            tasks_out.add(group.link.task_id)
            if loaded[group]:
                next_ids[group] = loaded[group][0].id
                continue
        del next_ids[group]


def _is_ready(snapshot: Snapshot, group: Group, tasks_out: set[int]) -> bool:
    if group.stage == "build":
        return snapshot.can_run(group.link.job)
    task = group.link.task
    is_only_timed = group.among_rivals and group.link.kernel
    if group.kind in ("trials", "race") and task.reference_blob is None and not is_only_timed:
        return False
    # A task's first results choose its anchor, which every later batch needs.
    return group.kind != "trials" or task.id not in tasks_out or task.id in snapshot.anchored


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
