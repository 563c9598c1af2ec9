"""What the cluster is made of: device classes, devices and workers."""

from datetime import datetime
from typing import Literal

from sqlalchemy import JSON, BigInteger, CheckConstraint, ForeignKey, Text, UniqueConstraint
from sqlalchemy.orm import Mapped, mapped_column, relationship

from tunefleet.core.hardware import Hardware
from tunefleet.core.rooflines import Roofline
from tunefleet_db.columns import Document, Now, RowId
from tunefleet_db.tables.base import Row, one_of

Stage = Literal["build", "measure"]


class DeviceClass(Row):
    """The devices whose timings are interchangeable."""

    __tablename__ = "device_classes"

    name: Mapped[str] = mapped_column(primary_key=True)
    kind: Mapped[str]
    described: Mapped[Hardware | None] = mapped_column(
        "hardware", Document(Hardware), nullable=False
    )
    """JSON's null while the class has only been declared. Its first worker fills this in."""
    roofline: Mapped[Roofline | None] = mapped_column(
        Document(Roofline), nullable=False, server_default="null"
    )
    """Of a CPU, from its first task on."""

    @property
    def hardware(self) -> Hardware:
        if self.described is None:
            raise LookupError(f"class {self.name} has never had a worker")
        return self.described


class FleetPrior(Row):
    """The latest try at improving the shipped prior from a class's own trials."""

    __tablename__ = "priors"

    class_name: Mapped[str] = mapped_column(ForeignKey("device_classes.name"), primary_key=True)
    shipped_key: Mapped[str]
    last_trial: Mapped[int] = mapped_column(BigInteger)
    trials: Mapped[int]
    trees: Mapped[bytes | None]
    """The rest is as in `Retrained`, or null if there was too little to judge by."""
    score: Mapped[float | None]
    prior_score: Mapped[float | None]
    estimate_score: Mapped[float | None]
    trained_at: Mapped[datetime]


class Device(Row):
    __tablename__ = "devices"
    __table_args__ = (UniqueConstraint("host", "name", "class_name"),)

    id: Mapped[int] = mapped_column(RowId, primary_key=True)
    host: Mapped[str]
    name: Mapped[str]
    class_name: Mapped[str] = mapped_column(ForeignKey("device_classes.name"))
    cores: Mapped[list[int]] = mapped_column(JSON)
    last_seen_at: Mapped[datetime] = mapped_column(default=Now())
    utilisation: Mapped[float] = mapped_column(default=0, server_default="0")

    device_class: Mapped[DeviceClass] = relationship(lazy="joined", innerjoin=True)


class Worker(Row):
    """A running consumer. The row goes when the worker does."""

    __tablename__ = "workers"
    __table_args__ = (one_of("stage", Stage),)

    id: Mapped[str] = mapped_column(primary_key=True)
    stage: Mapped[Stage] = mapped_column(Text)
    queues: Mapped[list[str]] = mapped_column(JSON)
    """A build worker has one for each toolchain that it has."""
    slots: Mapped[int]
    """How many batches it works on at once."""
    ahead: Mapped[int] = mapped_column(default=0, server_default="0")
    """How many more it holds, to fetch and store them meanwhile, if the database is far away."""
    host: Mapped[str]
    pid: Mapped[int]
    supervisor_pid: Mapped[int | None]
    device_id: Mapped[int | None] = mapped_column(RowId, ForeignKey("devices.id"))
    tvm_version: Mapped[str | None]
    fault: Mapped[str | None]
    """Set while its device fails its health check."""
    expires_at: Mapped[datetime]


class Cluster(Row):
    __tablename__ = "cluster"
    __table_args__ = (CheckConstraint("id = 1", name="is_one_row"),)

    id: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    tvm_version: Mapped[str | None]
    """That of the API which started last, since it turns what users send into stored modules.
    The schema's follows it."""
    scheduler_seen_at: Mapped[datetime | None]
