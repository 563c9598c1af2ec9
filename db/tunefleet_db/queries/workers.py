"""The workers that are alive, and what they can take."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

from sqlalchemy import Text, bindparam, case, cast, delete, exists, func, select, update
from sqlalchemy.orm import Session

from tunefleet_db.columns import FromNow, IsAmong, Now, Unhurried, now
from tunefleet_db.prepared import Prepared
from tunefleet_db.queries import cluster
from tunefleet_db.tables import Batch, Device, Worker

_BEAT_WEIGHT = 0.15
"""Of each heartbeat, in the moving average of whether a device is busy."""
_IS_LIVE = Worker.expires_at > Now()
_ALIKE = cast(Worker.queues, Text), Worker.fault, Worker.tvm_version
_CREWS = (
    select(*_ALIKE, cluster.VERSION.scalar_subquery(), func.min(Worker.host))
    .add_columns(func.sum(Worker.slots), func.sum(Worker.ahead))
    .where(_IS_LIVE)
    .group_by(*_ALIKE)
)
_FIT = select(Worker.device_id).where(
    _IS_LIVE,
    Worker.device_id.is_not(None),
    Worker.fault.is_(None),
    cluster.accepts(Worker.tvm_version),
)
_DEVICES_UP = select(Device.id, Device.host, Device.name, Device.class_name, Device.id.in_(_FIT))
_ON_DEVICES = (
    select(Worker.device_id, Worker.fault, Worker.tvm_version, cluster.VERSION.scalar_subquery())
    .add_columns(exists().where(Batch.worker_id == Worker.id))
    .where(_IS_LIVE, IsAmong(Worker.device_id, "devices"))
)
_HOLDS = exists().where(Batch.worker_id == bindparam("worker"))
_NOTE_USE = (
    update(Device)
    .filter_by(id=bindparam("device"))
    .values(last_seen_at=Now())
    .values(
        utilisation=Device.utilisation * (1 - _BEAT_WEIGHT) + case((_HOLDS, _BEAT_WEIGHT), else_=0)
    )
)
_STAY_ALIVE = (
    update(Worker)
    .filter_by(id=bindparam("worker"))
    .values(expires_at=FromNow("lease_s"))
    .returning(cluster.VERSION.scalar_subquery(), Unhurried())
)
_BEAT = {
    "sqlite": [Prepared(_NOTE_USE.returning(Device.id)), Prepared(_STAY_ALIVE)],
    "postgresql": [Prepared(_STAY_ALIVE.add_cte(_NOTE_USE.cte()))],
}


class Crew(NamedTuple):
    """Live workers that take from the same queues, or have the same reason not to."""

    queues: list[str]
    fault: str | None
    host: str
    """One of theirs."""
    slots: int
    ahead: int


class Presence(NamedTuple):
    """Of a live worker."""

    fault: str | None
    is_busy: bool


def beat(session: Session, worker: Worker, lease_s: float) -> str | None:
    """Register the worker, or show that it is still alive. Returns the cluster's version."""
    for statement in _BEAT[session.get_bind().dialect.name]:
        found = statement.rows(session, worker=worker.id, device=worker.device_id, lease_s=lease_s)
    for version, _ in found:
        return str(version) if version else None
    worker.expires_at = now(session) + timedelta(seconds=lease_s)
    session.merge(worker)
    return cluster.version(session)


def live(session: Session) -> Sequence[Worker]:
    return session.scalars(select(Worker).where(_IS_LIVE)).all()


def on_devices(session: Session, device_ids: Sequence[int]) -> dict[int, list[Presence]]:
    found = defaultdict(list)
    rows = session.connection().execute(_ON_DEVICES, {"devices": device_ids}).all()
    for device_id, fault, own, wanted, is_busy in rows:
        found[device_id].append(Presence(fault or cluster.version_fault(own, wanted), is_busy))
    return found


def devices_up(session: Session) -> Sequence[Any]:
    """Each device's id, host, name and class, and whether it has a worker that takes work."""
    return session.connection().execute(_DEVICES_UP.order_by(Device.id)).all()


def crews(session: Session) -> list[Crew]:
    return [
        Crew(json.loads(queues), fault or cluster.version_fault(own, wanted), *rest)
        for queues, fault, own, wanted, *rest in session.connection().execute(_CREWS).all()
    ]


def capacities(session: Session) -> tuple[Counter[str], Counter[str]]:
    """How many batches each queue's consumers work on at once, and how many they take ahead."""
    slots, ahead = Counter[str](), Counter[str]()
    for crew in crews(session):
        if crew.fault is None:
            slots.update(dict.fromkeys(crew.queues, crew.slots))
            ahead.update(dict.fromkeys(crew.queues, crew.ahead))
    return slots, ahead


def live_slots(session: Session) -> Counter[str]:
    return capacities(session)[0]


def live_faults(session: Session) -> dict[Worker, str | None]:
    """Each live worker, with the reason why it takes no work, if there is one."""
    wanted = cluster.version(session)
    return {w: w.fault or cluster.version_fault(w.tvm_version, wanted) for w in live(session)}


def set_fault(session: Session, worker_id: str, fault: str | None) -> None:
    session.execute(update(Worker).filter_by(id=worker_id).values(fault=fault))


def set_ahead(session: Session, worker_id: str, per_slot: int) -> None:
    session.execute(update(Worker).filter_by(id=worker_id).values(ahead=Worker.slots * per_slot))


def forget_ended(session: Session, host: str, has_ended: Callable[[int], bool]) -> None:
    """Only their own host can tell, from their process ids."""
    for worker in session.scalars(select(Worker).filter_by(host=host)).all():
        if has_ended(worker.pid):
            forget(session, worker.id)


def forget(session: Session, worker_id: str) -> None:
    """End its leases now, so that its batches need not wait for them to expire."""
    session.execute(delete(Worker).filter_by(id=worker_id))
    session.execute(update(Batch).filter_by(worker_id=worker_id).values(lease_expires_at=Now()))


def forget_expired(session: Session) -> None:
    session.execute(delete(Worker).where(~_IS_LIVE))
