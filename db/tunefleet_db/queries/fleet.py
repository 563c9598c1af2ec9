"""Device classes, devices, and the workers that are alive."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta

from sqlalchemy import bindparam, case, delete, exists, select, update
from sqlalchemy.orm import Session

from tunefleet.core import isas
from tunefleet.core.hardware import Hardware
from tunefleet.core.rooflines import Roofline
from tunefleet.errors import BadInput
from tunefleet_db.columns import FromNow, Now, now, upsert
from tunefleet_db.queries import cluster
from tunefleet_db.tables import Batch, Cluster, Device, DeviceClass, Task, Worker

_BEAT_WEIGHT = 0.1
"""Of each heartbeat, in the moving average of whether a device is busy."""
_HEALTHY = select(
    Worker.queues, Worker.slots, Worker.tvm_version, select(Cluster.tvm_version).scalar_subquery()
).where(Worker.expires_at > Now(), Worker.fault.is_(None))
_STAY_ALIVE = update(Worker).filter_by(id=bindparam("worker")).values(expires_at=FromNow("lease_s"))
_HOLDS = exists().where(Batch.finished_at.is_(None), Batch.worker_id == bindparam("worker"))
_NOTE_USE = (
    update(Device)
    .filter_by(id=bindparam("device"))
    .values(last_seen_at=Now())
    .values(
        utilisation=Device.utilisation * (1 - _BEAT_WEIGHT) + case((_HOLDS, _BEAT_WEIGHT), else_=0)
    )
)


def register_device(
    session: Session, class_name: str, hardware: Hardware, host: str, name: str, cores: list[int]
) -> Device:
    known = session.get(DeviceClass, class_name, with_for_update={"key_share": True})
    if known is None:
        session.add(DeviceClass(name=class_name, kind=hardware.kind, described=hardware))
        session.flush()
    elif known.kind != hardware.kind:
        raise BadInput(f"class '{class_name}' is for {known.kind} devices; give another --class")
    elif known.described is None:
        known.described = hardware
    elif known.hardware.target != hardware.target:
        raise BadInput(
            f"class '{class_name}' is for {known.hardware.target}, but this device is "
            f"{hardware.target}; give it another --class"
        )
    elif hardware.gpu and known.hardware.cores != hardware.cores:
        raise BadInput(
            f"class '{class_name}' is for GPUs with {known.hardware.cores} multiprocessors, but "
            f"this one has {hardware.cores}; give it another --class"
        )
    elif lacking := sorted(set(known.hardware.features) - set(hardware.features)):
        raise BadInput(
            f"class '{class_name}' is for devices with {', '.join(lacking)}, which this one "
            "lacks; give it another --class"
        )
    elif set(hardware.features) - set(known.hardware.features):
        # An earlier release looked for fewer.
        known.described = known.hardware.model_copy(update={"features": hardware.features})
    if known is not None and known.hardware.isas != hardware.isas:
        # Any of the class's devices may get a batch. Older releases recorded none.
        common = tuple(n for n in known.hardware.isas or hardware.isas if n in hardware.isas)
        known.described = known.hardware.model_copy(update={"isas": common})
    identity = {"host": host, "name": name, "class_name": class_name}
    device = session.scalar(select(Device).filter_by(**identity)) or Device(**identity, cores=cores)
    session.add(device)
    session.flush()
    return device


def set_roofline(session: Session, class_name: str, roofline: Roofline) -> None:
    session.execute(update(DeviceClass).filter_by(name=class_name).values(roofline=roofline))


def add_if_restricted(session: Session, class_name: str) -> None:
    """Such a class has no worker of its own, so its first job adds it."""
    if isa := isas.isa_of(class_name):
        offered = session.get_one(DeviceClass, isas.offered_class(class_name))
        hardware = isas.restrict(offered.hardware, isa)
        added = upsert(session, DeviceClass).values(name=class_name, kind="cpu", described=hardware)
        session.execute(added.on_conflict_do_nothing())


def declare_classes(session: Session, kinds: Mapping[str, str]) -> None:
    """In place of the earlier declarations that no worker or job has taken up."""
    for known in device_classes(session):
        is_used = known.described or session.scalar(
            select(exists().where(Task.class_name == known.name))
        )
        if not is_used and kinds.get(known.name) != known.kind:
            session.delete(known)
        elif kinds.get(known.name, known.kind) != known.kind:
            raise BadInput(f"class '{known.name}' is for {known.kind} devices; choose another name")
    session.flush()
    for name, kind in kinds.items():
        declared = upsert(session, DeviceClass).values(name=name, kind=kind, described=None)
        session.execute(declared.on_conflict_do_nothing())


def device_classes(session: Session) -> Sequence[DeviceClass]:
    return session.scalars(select(DeviceClass).order_by(DeviceClass.name)).all()


def offered_classes(session: Session) -> list[DeviceClass]:
    """Without those that only restrict another to an instruction set."""
    return [known for known in device_classes(session) if not isas.isa_of(known.name)]


def list_devices(session: Session, after: int, limit: int | None) -> Sequence[Device]:
    return session.scalars(
        select(Device).where(Device.id > after).order_by(Device.id).limit(limit)
    ).all()


def beat(session: Session, worker: Worker, lease_s: float) -> None:
    """Register the worker, or show that it is still alive."""
    connection = session.connection()
    if not connection.execute(_STAY_ALIVE, {"worker": worker.id, "lease_s": lease_s}).rowcount:
        worker.expires_at = now(session) + timedelta(seconds=lease_s)
        session.merge(worker)
    if worker.device_id is not None:
        connection.execute(_NOTE_USE, {"worker": worker.id, "device": worker.device_id})


def live_workers(session: Session) -> Sequence[Worker]:
    return session.scalars(select(Worker).where(Worker.expires_at > Now())).all()


def live_slots(session: Session) -> Counter[str]:
    """How many batches each queue's consumers can work on at once."""
    slots: Counter[str] = Counter()
    for queues, count, own, wanted in session.connection().execute(_HEALTHY).all():
        if version_fault(own, wanted) is None:
            slots.update(dict.fromkeys(queues, count))
    return slots


def live_faults(session: Session) -> dict[Worker, str | None]:
    """Each live worker, with the reason why it takes no work, if there is one."""
    wanted = cluster.tvm_version(session)
    return {w: w.fault or version_fault(w.tvm_version, wanted) for w in live_workers(session)}


def version_fault(own: str | None, wanted: str | None) -> str | None:
    if None in (own, wanted) or own == wanted:
        return None
    return f"it has TVM {own} and the cluster has {wanted}; install the same tunefleet on both"


def set_fault(session: Session, worker_id: str, fault: str | None) -> None:
    session.execute(update(Worker).filter_by(id=worker_id).values(fault=fault))


def busy_worker_ids(session: Session) -> set[str | None]:
    return set(session.scalars(select(Batch.worker_id).where(Batch.finished_at.is_(None))))


def forget_ended_workers(session: Session, host: str, has_ended: Callable[[int], bool]) -> None:
    """Only their own host can tell, from their process ids."""
    for worker in session.scalars(select(Worker).filter_by(host=host)).all():
        if has_ended(worker.pid):
            forget_worker(session, worker.id)


def forget_worker(session: Session, worker_id: str) -> None:
    """End its leases now, so that its batches need not wait for them to expire."""
    session.execute(delete(Worker).filter_by(id=worker_id))
    claimed = update(Batch).where(Batch.finished_at.is_(None), Batch.worker_id == worker_id)
    session.execute(claimed.values(lease_expires_at=Now()))


def forget_expired_workers(session: Session) -> None:
    session.execute(delete(Worker).where(Worker.expires_at <= Now()))
