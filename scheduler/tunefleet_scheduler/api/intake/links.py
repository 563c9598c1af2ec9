"""Finds or adds the task for each function of a job, and links the job to it."""

from sqlalchemy.orm import Session

from tunefleet.core.conditions import Conditions
from tunefleet_db.queries import tasks
from tunefleet_db.tables import Link
from tunefleet_scheduler.api.intake.contents import Entry
from tunefleet_scheduler.api.intake.matching import Matched, workload_ids
from tunefleet_scheduler.api.intake.naming import task_names


def links_for(
    session: Session, matches: list[Matched], class_name: str, plugin_set: str
) -> list[Link]:
    entries, ids = [match.entry for match in matches], workload_ids(session, matches, plugin_set)
    names = task_names([(entry.workload, entry.function) for entry in entries])
    conditions = [_conditions(entry, position, ids) for position, entry in enumerate(entries)]
    # In one order for all requests, so that two of them cannot deadlock.
    order = sorted(range(len(ids)), key=lambda n: (ids[n], conditions[n].model_dump_json()))
    found = {n: tasks.find_or_add(session, ids[n], class_name, conditions[n]) for n in order}
    return [
        Link(
            task=found[position],
            name=names[position],
            weight=entry.workload.weight * entry.function.calls,
            alternatives=entry.group,
            kernel=entry.function.kernel,
            argument_names=entry.argument_names,
            own_traces=matches[position].traces,
            trial_budget=entry.workload.trials,
        )
        for position, entry in enumerate(entries)
    ]


def _conditions(entry: Entry, position: int, workloads: list[int]) -> Conditions:
    """Outside a model, the first implementation of an operator defines the right result."""
    if entry.group == position or entry.workload.onnx or entry.conditions.reference:
        return entry.conditions
    return entry.conditions.model_copy(update={"rival_of": workloads[entry.group]})
