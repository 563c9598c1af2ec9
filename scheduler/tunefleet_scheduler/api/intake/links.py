"""Finds or adds the task for each function of a job, and links the job to it."""

from sqlalchemy.orm import Session

from tunefleet.core.conditions import Conditions
from tunefleet.core.traces import TraceJson
from tunefleet.errors import BadInput
from tunefleet.protocol import steps
from tunefleet.protocol.children import Fault
from tunefleet.protocol.plugin_files import key_of
from tunefleet.protocol.spec import JobSpec
from tunefleet.service.children.handle import Child
from tunefleet_db.queries import tasks
from tunefleet_db.tables import Link
from tunefleet_scheduler.api.intake.contents import PARSE_LIMIT_S, Contents, Entry
from tunefleet_scheduler.api.intake.naming import task_names


def links_for(
    session: Session, child: Child, spec: JobSpec, class_name: str, contents: Contents
) -> list[Link]:
    entries, links = contents.entries, list[Link]()
    plugin_set = key_of(contents.plugins)
    names = task_names([(entry.workload, entry.function) for entry in entries])
    groups = [(id(e.workload), e.function.rivals or n) for n, e in enumerate(entries)]
    for entry, name, group in zip(entries, names, map(groups.index, groups), strict=True):
        function, workload = entry.function, entry.workload
        workload_id, traces = _match(session, child, entry, name, plugin_set)
        is_rival = group < len(links) and not workload.onnx and function.reference is None
        conditions = Conditions(
            inputs_blob=workload.inputs if function.sample_names else None,
            sample_names=function.sample_names,
            ranges=function.ranges,
            constants=function.constants,
            flush_cache=spec.flush_cache,
            cold_constants=function.cold_constants,
            generator=function.generator,
            reference=function.reference,
            params=function.params,
            rival_of=links[group].task.workload_id if is_rival else None,
        )
        link = Link(
            task=tasks.find_or_add(session, workload_id, class_name, conditions),
            name=name,
            weight=workload.weight * function.calls,
            alternatives=group,
            kernel=function.name if workload.onnx else None,
            argument_names=[argument.name for argument in function.signature.arguments],
            own_traces=traces,
            trial_budget=workload.trials,
        )
        links.append(link)
    return links


def _match(
    session: Session, child: Child, entry: Entry, name: str, plugin_set: str
) -> tuple[int, list[TraceJson]]:
    """The stored workload's id, and the user's traces with its names."""
    function, match = entry.function, steps.Match(None, entry.workload.traces)
    if stored := tasks.workloads_like(session, function, plugin_set):
        request = steps.MatchRequest(function.module_json, stored, match.traces)
        try:
            match = child.run(steps.MATCH, request, PARSE_LIMIT_S)
        except Fault as fault:
            raise BadInput(f"{name}: its traces could not be replayed: {fault}") from None
    known = match.workload_id or tasks.add_workload(session, function, len(stored), plugin_set)
    return known, match.traces
