"""Decides which job is searched next, as its device class has room."""

import math
import sys
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from tunefleet.core import isas
from tunefleet.search.allocation import (
    LARGEST_BATCH,
    MOST_BATCHES,
    TRIALS_PER_CHILD,
    Claimant,
    allot,
    largest_batch,
)
from tunefleet_db.queries import trials
from tunefleet_db.tables import Job, Link
from tunefleet_scheduler.control.snapshot import Snapshot
from tunefleet_scheduler.kinds import kind_of

_HOPED_FOR_PACE = 1.3
"""Over the pace so far, which the start has held back."""
_FEWEST_WORTH_A_SEARCH = 4
_DEVICES_PER_SPARE_BATCH = 20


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

    @property
    def children(self) -> int:
        """That search for it side by side."""
        return math.ceil(self.count / TRIALS_PER_CHILD)


def next_orders(
    snapshot: Snapshot,
    searching: Collection[Order],
    held_up: Collection[int] = (),
    children: int = 1,
) -> Iterator[Order]:
    """Orders in turn, while their class has room for another batch.

    `held_up` links get none, and none is too large for so many search `children`.
    """
    orders = list(searching)
    hopeless: set[str] = set()
    while True:
        by_job: Counter[str] = Counter()
        by_class: Counter[str] = Counter()
        for ordered in orders:
            by_job[ordered.job_id] += ordered.batches
            by_class[isas.offered_class(ordered.class_name)] += ordered.batches
        for group in snapshot.groups:
            if group.kind == "trials":
                by_job[group.link.job_id] += group.count
                by_class[isas.offered_class(group.link.task.class_name)] += group.count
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
        if (order := _order_for(snapshot, job, orders, room, held_up, children)) is None:
            hopeless.add(job.id)
        else:
            orders.append(order)
            yield order


def _room(snapshot: Snapshot, job: Job, in_flight: int) -> int:
    """For more batches of the class. Any beyond would only be chosen on staler knowledge.

    Each builder and device should have one. Many devices get a stock besides, which lasts them
    through a search and a build. It is refilled only when one search can make several batches.
    """
    if not snapshot.can_run(job):
        return 0
    queues = job.queue("build"), job.queue("measure")
    devices = snapshot.slots[job.queue("measure")]
    wanted = sum(snapshot.slots[queue] + snapshot.ahead[queue] for queue in queues)
    wanted += devices // _DEVICES_PER_SPARE_BATCH
    return 0 if in_flight >= wanted else wanted + min(devices, MOST_BATCHES) - 1 - in_flight


def _order_for(
    snapshot: Snapshot,
    job: Job,
    orders: list[Order],
    room: int,
    held_up: Collection[int],
    children: int,
) -> Order | None:
    """`room` is the job's share of the batches that its class lacks."""
    remaining = LARGEST_BATCH * max(room, MOST_BATCHES) * len(job.links)
    if job.trial_budget is not None:
        ordered = sum(order.count for order in orders if order.job_id == job.id)
        remaining = job.trial_budget - job.trials_reserved - ordered
    remaining = min(remaining, _time_for(snapshot, job, orders))
    busy = {order.task_id for order in orders}
    links = [
        link
        for link in job.links
        if link.state == "searching" and link.task_id not in busy and link.affordable(1)
        if link.id not in held_up
    ]
    if remaining <= 0 or not links:
        return None
    devices = snapshot.slots[job.queue("measure")]
    largest = largest_batch(job.trials_reserved, job.trial_budget, devices)
    claimants = _claimants(snapshot, job, links)
    position, count, size = allot(claimants, remaining, min(room, devices), largest, children)
    link = links[position]
    count, size = link.affordable(count), min(size, job.batch_size or size)
    return Order(job.id, link.id, link.task_id, link.task.class_name, count, size)


def _time_for(snapshot: Snapshot, job: Job, orders: list[Order]) -> int:
    """How many more trials its seconds may leave time for. Any beyond would be built in vain."""
    own = snapshot.by_job[job.id]
    out = sum(group.size for group in own if group.kind == "trials")
    finished = job.trials_reserved - out
    if job.seconds is None or job.started_at is None or finished < LARGEST_BATCH:
        return sys.maxsize
    spent_s = max((snapshot.now - job.started_at).total_seconds(), 1e-3)
    out += sum(order.count for order in orders if order.job_id == job.id)
    expected = round(_HOPED_FOR_PACE * finished * (job.seconds - spent_s) / spent_s) - out
    return expected if expected >= _FEWEST_WORTH_A_SEARCH else 0 if out else _FEWEST_WORTH_A_SEARCH


def _claimants(snapshot: Snapshot, job: Job, links: list[Link]) -> list[Claimant]:
    """With only what the choice will look at, since the rest takes statements to read."""
    begun = {link.alternatives for link in job.links if link.trials_reserved}
    has_choice = len(links) > 1 and all(link.trials_reserved for link in links)
    gains = kind_of(job).gains(trials.leaders_times(snapshot.session, job)) if has_choice else {}
    # While its first results are still out, a second batch would be chosen blind.
    blind = {group.link: 0.0 for group in snapshot.by_job[job.id]}
    return [
        Claimant(
            trials=link.trials_reserved,
            weight=link.weight,
            flop_count=0 if link.trials_reserved else link.task.workload.signature.flop_count,
            operator=link.alternatives,
            has_a_tried_rival=link.alternatives in begun,
            gain=gains.get(link, blind.get(link, math.inf)),
        )
        for link in links
    ]
