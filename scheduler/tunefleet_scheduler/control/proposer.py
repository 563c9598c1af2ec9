"""Fills an order: reads the task's rows, searches in children, and stores the batches."""

import itertools
import logging
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace

from tunefleet.core.keys import content_key
from tunefleet.core.traces import TraceJson
from tunefleet.errors import PluginFailed
from tunefleet.protocol.children import Fault
from tunefleet.search.messages import LOCATE, PROPOSE, LocateRequest, Point, Proposal, SearchRequest
from tunefleet.service.children.handle import Child
from tunefleet_db.engine import Database
from tunefleet_db.queries import batches, job_plugins, jobs, tallies, tasks
from tunefleet_db.queries.search_requests import search_request
from tunefleet_db.tables import Link, Origin
from tunefleet_scheduler.control.orders import Order

_SEARCH_LIMIT_S = 120
_SEARCH_ATTEMPTS = 3

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Found:
    proposals: list[Proposal]
    search_s: float | None = None
    fault: Exception | None = None
    is_held_up: bool = False
    """There may be more to propose, if another job's unmeasured trials are dropped."""


Finder = Callable[[Database, Sequence[Child], Order], Found]


def find(database: Database, children: Sequence[Child], order: Order) -> Found:
    """The user's own traces while any are left, and then the search's."""
    with database.read() as session:
        link = session.get_one(Link, order.link_id)
        plugins = job_plugins.of_job(session, link.job_id)
        request = search_request(session, link, order.count)
        own = {content_key(trace): trace for trace in link.own_traces}
        untried = [trace for key, trace in own.items() if key not in request.known_traces]
        is_held_up = batches.others_have_trials_out(session, link)
        if not untried and not link.job.spec.search:
            return Found([], is_held_up=is_held_up)
    for child in children:
        child.use_plugins(plugins)
    try:
        if untried:
            return Found(_own_proposals(children[0], request, untried[: order.count]))
        proposals = _search_side_by_side(children, request)
        return Found(
            proposals,
            sum(child.last_step_s for child in children),
            is_held_up=is_held_up and not proposals,
        )
    except (Fault, PluginFailed) as fault:
        # The job's warning has all of it.
        log.warning("the search failed: %s", str(fault).partition("\n")[0])
        return Found([], fault=fault)


def _own_proposals(child: Child, request: SearchRequest, own: list[TraceJson]) -> list[Proposal]:
    """Those that stock's rules wrote get their points, so that the search can go on from them."""
    points: Sequence[Point | None] = [None] * len(own)
    with suppress(Fault):
        located = LocateRequest(request.module_json, request.hardware, own)
        points = child.run(LOCATE, located, _SEARCH_LIMIT_S)
    return [Proposal(*pair, is_users=True) for pair in zip(own, points, strict=True)]


def store(database: Database, scheduler: str, order: Order, found: Found) -> None:
    """The scheduler must hold the task's lease, which this gives up."""
    proposed = [_trial(proposal) for proposal in found.proposals[: order.count]]
    with database.write() as session:
        job = jobs.find(session, order.job_id, lock=True)
        link = jobs.link_of(session, job, order.link_id)
        if found.search_s is not None:
            tallies.add_stage(session, "search", order.class_name, found.search_s)
            tallies.add_to_job(session, job.id, "search", found.search_s)
        is_wanted = (
            job.finished_at is None and job.stop_reason is None and link.state == "searching"
        )
        if not tasks.release(session, order.task_id, scheduler) or not is_wanted:
            return
        if not proposed and not found.is_held_up:
            link.state, link.stop_reason = "stopped", "exhausted"
            if found.fault is not None:
                link.stop_reason = "search_failed"
                warning = f"{link.name}: its search ended early: {found.fault}"
                job.warnings = [*job.warnings, warning]
        if cause := next(filter(None, (p.stands_in_for for p in found.proposals)), None):
            warning = f"{link.name}: {cause}, so other rules stood in, and the kernel may be slower"
            job.warnings = [*dict.fromkeys([*job.warnings, warning])]
        if job.trial_budget is not None:
            proposed = proposed[: job.trial_budget - job.trials_reserved]
        proposed = proposed[: link.affordable(len(proposed))]
        batches.add_trials(session, link, proposed, order.batch_size)


def _search_side_by_side(children: Sequence[Child], request: SearchRequest) -> list[Proposal]:
    if (parts := len(children)) == 1:
        return _search(children[0], request)
    count, seed = math.ceil(request.count / parts), request.seed
    requests = [
        replace(request, count=count, part=part, parts=parts, seed=seed + part * _SEARCH_ATTEMPTS)
        for part in range(parts)
    ]
    with ThreadPoolExecutor(parts) as threads:
        found = list(threads.map(_search, children, requests))
    # Each one's best come first. Other decisions may still have led to the same trace.
    in_turn = filter(None, itertools.chain(*itertools.zip_longest(*found)))
    return list({each.key or content_key(each.trace): each for each in in_turn}.values())


def _search(child: Child, request: SearchRequest) -> list[Proposal]:
    """A candidate that takes TVM down would do so again, so each attempt has another seed."""
    for attempt in range(1, _SEARCH_ATTEMPTS):
        try:
            return child.run(PROPOSE, request, _SEARCH_LIMIT_S)
        except Fault as fault:
            log.info("searching again after a fault: %s", str(fault).partition("\n")[0])
            request = replace(request, seed=request.seed + attempt)
    return child.run(PROPOSE, request, _SEARCH_LIMIT_S)


def _trial(proposal: Proposal) -> batches.NewTrial:
    trace, point, key = proposal.trace, proposal.point, proposal.key or content_key(proposal.trace)
    if point is None:
        return batches.NewTrial("user", trace, key)
    origin: Origin = "user" if proposal.is_users else "search"
    return batches.NewTrial(
        origin, trace, key, point.space, point.decisions, point.features, proposal.predicted_s
    )
