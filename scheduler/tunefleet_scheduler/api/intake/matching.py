"""Which stored workload each function of a job is. TVM decides that, before the job's write."""

from dataclasses import dataclass

from sqlalchemy.orm import Session

from tunefleet.core.traces import TraceJson
from tunefleet.errors import BadInput
from tunefleet.protocol import steps
from tunefleet.protocol.children import Fault
from tunefleet.protocol.plugin_files import key_of
from tunefleet.service.children.handle import Child
from tunefleet_db.queries import tasks
from tunefleet_scheduler.api.context import Services
from tunefleet_scheduler.api.intake.contents import PARSE_LIMIT_S, Contents, Entry


@dataclass(frozen=True, eq=False)
class Candidate:
    """A workload that is stored, or that the job is about to store."""

    module_json: str
    id: int | None
    ordinal: int


@dataclass(frozen=True)
class Matched:
    entry: Entry
    workload: Candidate
    traces: list[TraceJson]
    """The user's, with that workload's block names."""


def match_all(context: Services, child: Child, contents: Contents) -> list[Matched]:
    by_hash: dict[str, list[Candidate]] = {}
    functions = {entry.function.structural_hash: entry.function for entry in contents.entries}
    plugin_set = key_of(contents.plugins)
    with context.database.read() as session:
        for key, function in functions.items():
            stored = tasks.workloads_like(session, function, plugin_set).items()
            by_hash[key] = [Candidate(text, known, n) for n, (known, text) in enumerate(stored)]
    return [_match(child, e, by_hash[e.function.structural_hash]) for e in contents.entries]


def workload_ids(session: Session, matches: list[Matched], plugin_set: str) -> list[int]:
    """Stores the new ones. Raises `IntegrityError` if another request has stored one meanwhile."""
    ids: dict[Candidate, int] = {}
    # In one order for all requests, so that two of them cannot deadlock.
    for match in sorted(matches, key=lambda match: match.entry.function.structural_hash):
        if (workload := match.workload) not in ids:
            ids[workload] = workload.id or tasks.add_workload(
                session, match.entry.function, workload.ordinal, plugin_set
            )
    return [ids[match.workload] for match in matches]


def _match(child: Child, entry: Entry, candidates: list[Candidate]) -> Matched:
    """A function that equals none of the candidates becomes one."""
    function, traces = entry.function, entry.workload.traces
    for candidate in candidates:
        if candidate.module_json == function.module_json:
            return Matched(entry, candidate, traces)
    if candidates:
        modules = [candidate.module_json for candidate in candidates]
        request = steps.MatchRequest(function.module_json, modules, traces)
        try:
            found = child.run(steps.MATCH, request, PARSE_LIMIT_S)
        except Fault as fault:
            name = entry.workload.name or function.name
            raise BadInput(f"{name}: its traces could not be replayed: {fault}") from None
        if found.position is not None:
            return Matched(entry, candidates[found.position], found.traces)
    candidates.append(Candidate(function.module_json, None, len(candidates)))
    return Matched(entry, candidates[-1], traces)
