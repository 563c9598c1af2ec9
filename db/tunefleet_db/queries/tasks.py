"""Workloads and tasks: finding them by their keys, and leasing them for a search."""

from collections.abc import Collection
from datetime import timedelta

from sqlalchemy import Update, bindparam, or_, select, update
from sqlalchemy.orm import Session

from tunefleet.core.conditions import Conditions
from tunefleet.core.keys import content_key
from tunefleet.protocol.steps import ParsedFunction
from tunefleet_db.columns import FromNow, Now
from tunefleet_db.tables import Task, Workload

LEASE = timedelta(seconds=4)

_IS_OURS = Task.leased_by == bindparam("scheduler")
_ONE = update(Task).where(Task.id == bindparam("task"))
_TAKE = _ONE.where(or_(Task.leased_by.is_(None), _IS_OURS, Task.lease_expires_at < Now())).values(
    leased_by=bindparam("scheduler"), lease_expires_at=FromNow("lease_s")
)
_RENEW = _ONE.where(_IS_OURS).values(lease_expires_at=FromNow("lease_s"))
_RELEASE = _ONE.where(_IS_OURS).values(leased_by=None, lease_expires_at=None)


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


def find(
    session: Session, workload_id: int, class_name: str, conditions: Conditions
) -> Task | None:
    return session.scalar(select(Task).filter_by(**_key(workload_id, class_name, conditions)))


def find_or_add(
    session: Session, workload_id: int, class_name: str, conditions: Conditions
) -> Task:
    key = _key(workload_id, class_name, conditions)
    # The lock keeps the deletion of its last job from freeing its files meanwhile.
    task = session.scalar(select(Task).filter_by(**key).with_for_update(read=True, key_share=True))
    if task is None:
        task = Task(**key, conditions=conditions)
        session.add(task)
    task.inputs_blob = conditions.inputs_blob
    session.flush()
    return task


def lease(session: Session, task_id: int, scheduler: str) -> bool:
    return _change_lease(session, _TAKE, task_id, scheduler)


def renew_leases(session: Session, task_ids: Collection[int], scheduler: str) -> None:
    for task_id in sorted(task_ids):
        _change_lease(session, _RENEW, task_id, scheduler)


def release(session: Session, task_id: int, scheduler: str) -> bool:
    """False if the lease had passed to another scheduler."""
    return _change_lease(session, _RELEASE, task_id, scheduler)


def _key(workload_id: int, class_name: str, conditions: Conditions) -> dict[str, object]:
    return {
        "workload_id": workload_id,
        "class_name": class_name,
        # Defaults are left out, so that a field added later leaves the stored keys valid.
        "conditions_key": content_key(conditions.model_dump(mode="json", exclude_defaults=True)),
    }


def _change_lease(session: Session, change: Update, task_id: int, scheduler: str) -> bool:
    session.flush()
    terms = {"task": task_id, "scheduler": scheduler, "lease_s": LEASE.total_seconds()}
    return session.connection().execute(change, terms).rowcount == 1
