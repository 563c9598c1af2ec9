"""Device classes and their devices."""

from collections.abc import Mapping, Sequence

from sqlalchemy import exists, select, update
from sqlalchemy.orm import Session, lazyload

from tunefleet.core import isas
from tunefleet.core.hardware import EMULATED, Hardware
from tunefleet.core.rooflines import Roofline
from tunefleet.errors import BadInput
from tunefleet_db.columns import upsert
from tunefleet_db.tables import Device, DeviceClass, Task


def register_device(
    session: Session, class_name: str, hardware: Hardware, host: str, name: str, cores: list[int]
) -> Device:
    if hardware.is_emulated and EMULATED not in class_name:
        raise BadInput(
            f"the device is emulated, so its times are not real; put '{EMULATED}' in its --class"
        )
    known = session.get(DeviceClass, class_name, with_for_update={"key_share": True})
    if known is None:
        session.add(DeviceClass(name=class_name, kind=hardware.kind, described=hardware))
        session.flush()
    elif known.kind != hardware.kind:
        raise BadInput(f"class '{class_name}' is for {known.kind} devices; give another --class")
    elif known.described is None:
        known.described = hardware
    elif known.hardware.is_emulated != hardware.is_emulated:
        raise BadInput(f"class '{class_name}' cannot mix emulated devices with real ones")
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


def list_devices(session: Session, after: int, limit: int) -> Sequence[Device]:
    """A class is read once, and not with each of its devices."""
    page = select(Device).where(Device.id > after).order_by(Device.id).limit(limit)
    return session.scalars(page.options(lazyload(Device.device_class))).all()
