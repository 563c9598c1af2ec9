"""Workloads and tasks: finding them by their keys, and leasing them for a search."""

from collections.abc import Collection
from datetime import timedelta

from sqlalchemy import or_, select, update
from sqlalchemy.orm import Session

from tunefleet.kernel import Conditions, content_key
from tunefleet.steps import ParsedFunction
from tunefleet_db.columns import Now, now
from tunefleet_db.models import Task, Workload

LEASE = timedelta(seconds=4)


def workloads_like(
    session: Session, function: ParsedFunction, plugin_set: str = ""
) -> dict[int, str]:
    """The stored modules that may be this function, by id."""
    query = select(Workload.id, Workload.module_json).filter_by(
        structural_hash=function.structural_hash,
        tvm_version=function.tvm_version,
        plugin_set=plugin_set,
    )
    return {row.id: row.module_json for row in session.execute(query)}


def add_workload(
    session: Session, function: ParsedFunction, ordinal: int, plugin_set: str = ""
) -> int:
    """Raises `IntegrityError` if another request has stored one with this hash meanwhile."""
    workload = Workload(
        structural_hash=function.structural_hash,
        tvm_version=function.tvm_version,
        plugin_set=plugin_set,
        ordinal=ordinal,
        family=function.family,
        module_json=function.module_json,
        signature=function.signature,
    )
    session.add(workload)
    session.flush()
    return workload.id


def find_or_add(
    session: Session, workload_id: int, class_name: str, conditions: Conditions
) -> Task:
    key = {
        "workload_id": workload_id,
        "class_name": class_name,
        # Defaults are left out, so that a field added later leaves the stored keys valid.
        "conditions_key": content_key(conditions.model_dump(mode="json", exclude_defaults=True)),
    }
    # The lock keeps the deletion of its last job from freeing its files meanwhile.
    task = session.scalar(select(Task).filter_by(**key).with_for_update(read=True, key_share=True))
    if task is None:
        task = Task(**key, conditions=conditions)
        session.add(task)
    task.inputs_blob = conditions.inputs_blob
    session.flush()
    return task


def lease(session: Session, task_id: int, scheduler: str) -> bool:
    free = or_(Task.leased_by.is_(None), Task.leased_by == scheduler, Task.lease_expires_at < Now())
    taken = update(Task).where(Task.id == task_id, free).returning(Task.id)
    values = {"leased_by": scheduler, "lease_expires_at": now(session) + LEASE}
    return session.scalar(taken.values(values)) is not None


def renew_leases(session: Session, task_ids: Collection[int], scheduler: str) -> None:
    ours = update(Task).where(Task.id.in_(task_ids), Task.leased_by == scheduler)
    session.execute(ours.values(lease_expires_at=now(session) + LEASE))


def release(session: Session, task_id: int, scheduler: str) -> bool:
    """False if the lease had passed to another scheduler."""
    ours = update(Task).filter_by(id=task_id, leased_by=scheduler).returning(Task.id)
    return session.scalar(ours.values(leased_by=None, lease_expires_at=None)) is not None
