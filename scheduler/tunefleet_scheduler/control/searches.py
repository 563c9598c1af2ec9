"""The searches that a scheduler has under way, each in children of its own and under a lease."""

import logging
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress

from tunefleet.errors import Unreachable
from tunefleet.service import logs
from tunefleet.service.children.handle import Child
from tunefleet_db.engine import Database
from tunefleet_db.queries import tasks
from tunefleet_scheduler.control import proposer, shared_tasks
from tunefleet_scheduler.control.orders import Order, next_orders
from tunefleet_scheduler.control.snapshot import Snapshot

_PAUSE_S = 1.0

log = logging.getLogger(__name__)

UnderWay = dict[Order, Sequence[Child]]


class Searches:
    def __init__(
        self,
        database: Database,
        children: Sequence[Child],
        find: proposer.Finder,
        on_end: Callable[[], None],
    ) -> None:
        self._database, self._children, self._find, self._on_end = database, children, find, on_end
        self._name = uuid.uuid4().hex
        self._under_way: UnderWay = {}
        self._held_up: set[int] = set()
        """Links that have nothing to propose until other jobs' trials have ended."""

    def under_way(self) -> UnderWay:
        return self._under_way.copy()

    def start_due(self, snapshot: Snapshot, earlier: UnderWay) -> None:
        """`earlier` is from before the snapshot, so that every search shows in one of the two."""
        busy = {child for children in earlier.values() for child in children}
        idle = [child for child in self._children if child not in busy]
        if held_up := self._held_up.copy():
            self._held_up -= held_up - shared_tasks.still_held_up(snapshot, held_up)
        orders = next_orders(snapshot, earlier, self._held_up, len(idle))
        while idle and (order := next(orders, None)):
            with self._database.stepwise() as session:
                if not tasks.lease(session, order.task_id, self._name):
                    continue
            shared_tasks.take_back(self._database, snapshot, order.job_id, [order.task_id])
            self._under_way[order] = [idle.pop() for _ in range(min(order.children, len(idle)))]
            threading.Thread(target=self._run, args=(order,), daemon=True).start()

    def keep_leases(self) -> None:
        """For a thread of its own, since a pass may outlast a lease."""
        while True:
            time.sleep(_PAUSE_S)
            if leased := [order.task_id for order in self.under_way()]:
                try:
                    with suppress(Unreachable), self._database.stepwise() as session:
                        tasks.renew_leases(session, leased, self._name)
                except Exception:
                    log.exception("the searches' leases were not renewed")

    def _run(self, order: Order) -> None:
        with logs.about(job=order.job_id, task=order.task_id):
            try:
                found = self._find(self._database, self._under_way[order], order)
                proposer.store(self._database, self._name, order, found)
                if found.is_held_up:
                    self._held_up.add(order.link_id)
            except Exception as error:
                log.warning("no batch was made: %s", error)
                time.sleep(_PAUSE_S)
            finally:
                del self._under_way[order]
                self._on_end()
