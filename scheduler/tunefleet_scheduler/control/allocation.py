"""Decides which task gets the next batch, and how large it is."""

import math
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from tunefleet.core import isas
from tunefleet_db.queries import trials
from tunefleet_db.tables import Job, Link
from tunefleet_scheduler.control.snapshot import Snapshot
from tunefleet_scheduler.kinds import kind_of

_FIRST_BATCH = 4
"""Small, so that the first result and the anchor come soon."""
_SMALLEST_LATER_BATCH = 8
_LARGEST_BATCH = 16
_MOST_BATCHES = 8
"""Of one search. Reading the rows and training take as long for many batches as for one."""


@dataclass(frozen=True)
class Order:
    """Batches for one search to fill."""

    job_id: str
    link_id: int
    task_id: int
    class_name: str
    count: int
    batch_size: int

    @property
    def batches(self) -> int:
        return math.ceil(self.count / self.batch_size)


def next_orders(
    snapshot: Snapshot, searching: Collection[Order], held_up: Collection[int] = ()
) -> Iterator[Order]:
    """Orders in turn, while their class has room for another batch. `held_up` links get none."""
    orders = list(searching)
    hopeless: set[str] = set()
    while True:
        by_job: Counter[str] = Counter()
        by_class: Counter[str] = Counter()
        for ordered in orders:
            by_job[ordered.job_id] += ordered.batches
            by_class[isas.offered_class(ordered.class_name)] += ordered.batches
        for batch in snapshot.batches:
            if batch.kind == "trials":
                by_job[batch.link.job_id] += 1
                by_class[isas.offered_class(batch.link.task.class_name)] += 1
        rooms = {
            job: _room(snapshot, job, by_class[job.offered_class])
            for job in snapshot.jobs
            if job.id not in hopeless and job.stop_reason is None and not job.checking
        }
        if not (candidates := [job for job, room in rooms.items() if room > 0]):
            return
        # Within a priority: the job with least in flight, then the one that has waited longest.
        job = min(candidates, key=lambda job: (-job.priority, by_job[job.id], job.turn))
        room = rooms[job] // len(candidates)
        if (order := _order_for(snapshot, job, orders, room, held_up)) is None:
            hopeless.add(job.id)
        else:
            orders.append(order)
            yield order


def _room(snapshot: Snapshot, job: Job, in_flight: int) -> int:
    """For more batches of the class. Any beyond would only be chosen on staler knowledge.

    Each builder and device should have one. Many devices get a stock besides, which is refilled
    only when it has run out, so that one search makes several batches.
    """
    if not snapshot.can_run(job):
        return 0
    builders, devices = (snapshot.slots[job.queue(stage)] for stage in ("build", "measure"))
    if in_flight >= builders + devices:
        return 0
    return builders + devices + min(devices - 1, _MOST_BATCHES - 1) - in_flight


def _order_for(
    snapshot: Snapshot, job: Job, orders: list[Order], room: int, held_up: Collection[int]
) -> Order | None:
    """`room` is the job's share of the batches that its class lacks."""
    remaining = _LARGEST_BATCH * _MOST_BATCHES * len(job.links)
    if job.trial_budget is not None:
        ordered = sum(order.count for order in orders if order.job_id == job.id)
        remaining = job.trial_budget - job.trials_reserved - ordered
    busy = {order.task_id for order in orders}
    links = [
        link
        for link in job.links
        if link.state == "searching" and link.task_id not in busy and link.affordable(1)
        if link.id not in held_up
    ]
    if remaining <= 0 or not links:
        return None
    if untried := [link for link in links if not link.trials_reserved]:
        link = _next_to_try(job, untried)
        count = size = min(_FIRST_BATCH, math.ceil(remaining / len(untried)))
    else:
        link = _with_most_to_gain(snapshot, job, links)
        size = min(max(_SMALLEST_LATER_BATCH, link.trials_reserved // 4), _LARGEST_BATCH)
        # No search more than doubles a task's trials, or takes others' share of a small budget.
        affordable = min(link.trials_reserved, remaining // len(links)) // size
        devices = snapshot.slots[job.queue("measure")]
        count = min(size * max(1, min(room, devices, affordable, _MOST_BATCHES)), remaining)
    count, size = link.affordable(count), min(size, job.batch_size or size)
    return Order(job.id, link.id, link.task_id, link.task.class_name, count, size)


def _flops(link: Link) -> int:
    return link.task.workload.signature.flop_count


def _next_to_try(job: Job, untried: list[Link]) -> Link:
    """Every operator's leanest implementation comes before any of its rivals; heavy ones first."""
    begun = {link.alternatives for link in job.links if link.trials_reserved}
    leanest = {link.alternatives: link for link in sorted(untried, key=_flops, reverse=True)}
    return max(
        leanest.values(),
        key=lambda k: (k.weight > 0, k.alternatives not in begun, k.weight * _flops(k)),
    )


def _with_most_to_gain(snapshot: Snapshot, job: Job, links: list[Link]) -> Link:
    """More may be saved where much time is spent and little has been tried."""
    if len(links) == 1:
        return links[0]
    gains = kind_of(job).gains(trials.leaders_times(snapshot.session, job))

    def gain(link: Link) -> float:
        if link in gains:
            return gains[link]
        # While its first results are still out, a second batch would be chosen blind.
        return 0.0 if any(batch.link is link for batch in snapshot.batches) else math.inf

    return max(links, key=gain)
