"""What can be tuned, whichever job asks for it."""

from datetime import datetime

from sqlalchemy import JSON, CheckConstraint, ForeignKey, UniqueConstraint
from sqlalchemy.orm import Mapped, mapped_column, relationship

from tunefleet.core.conditions import Conditions
from tunefleet.core.model_plan import CompiledKernel
from tunefleet.core.rooflines import LARGEST_READ, Limit, Work
from tunefleet.core.signatures import Signature
from tunefleet.protocol import queues
from tunefleet_db.columns import Document, Now, RowId
from tunefleet_db.tables.base import Row
from tunefleet_db.tables.fleet import DeviceClass, Stage


class Workload(Row):
    """One TIR function, as first seen. Traces name its blocks, so they replay on this module."""

    __tablename__ = "workloads"
    __table_args__ = (UniqueConstraint("structural_hash", "tvm_version", "plugin_set", "ordinal"),)

    id: Mapped[int] = mapped_column(RowId, primary_key=True)
    structural_hash: Mapped[str]
    tvm_version: Mapped[str]
    plugin_set: Mapped[str] = mapped_column(default="")
    ordinal: Mapped[int]
    """Tells apart unequal functions with one hash."""
    family: Mapped[str] = mapped_column(index=True)
    """Equal for functions with one outline, such as two shapes of an operator."""
    module_json: Mapped[str] = mapped_column(deferred=True)
    signature: Mapped[Signature] = mapped_column(Document(Signature))
    created_at: Mapped[datetime] = mapped_column(default=Now())


class Task(Row):
    """A workload on a device class, under given conditions. It belongs to no job."""

    __tablename__ = "tasks"
    __table_args__ = (
        UniqueConstraint("workload_id", "class_name", "conditions_key"),
        CheckConstraint(
            "reference_blob IS NULL OR default_rtol IS NOT NULL", name="reference_sets_tolerance"
        ),
    )

    id: Mapped[int] = mapped_column(RowId, primary_key=True)
    workload_id: Mapped[int] = mapped_column(RowId, ForeignKey("workloads.id"))
    class_name: Mapped[str] = mapped_column(ForeignKey("device_classes.name"))
    conditions_key: Mapped[str]
    conditions: Mapped[Conditions] = mapped_column(Document(Conditions))
    inputs_blob: Mapped[str | None] = mapped_column(ForeignKey("blobs.key"), index=True)
    reference_blob: Mapped[str | None] = mapped_column(ForeignKey("blobs.key"), index=True)
    default_rtol: Mapped[float | None]
    """It stays when the reference is freed, since the stored trials are judged by it."""
    integer_bits: Mapped[list[int] | None] = mapped_column(JSON(none_as_null=True))
    """For each argument, how many bits its second check fills, or 0. The build stage finds them."""
    work: Mapped[Work | None] = mapped_column(Document(Work), nullable=False, server_default="null")
    """The build stage finds it too, for a function that is made of plain loops."""
    name: Mapped[str | None]
    """What its last deleted job, or its dump, called it."""
    leased_by: Mapped[str | None]
    """The scheduler that is searching it."""
    lease_expires_at: Mapped[datetime | None]

    workload: Mapped[Workload] = relationship()
    device_class: Mapped[DeviceClass] = relationship()

    @property
    def limit(self) -> Limit | None:
        """The least time that its device allows it, once both have been looked at."""
        if self.work is None or (roofline := self.device_class.roofline) is None:
            return None
        work, conditions = self.work, self.conditions
        if conditions.flush_cache:
            work = work.model_copy(update={"constant_bytes": work.all_bytes})
        is_cold = conditions.flush_cache or conditions.cold_constants
        return roofline.limit(work, self.device_class.hardware.features, LARGEST_READ * is_cold)

    def queue(self, stage: Stage) -> str:
        """A class that has never had a device has no build queue yet."""
        if stage == "build":
            return queues.build_queue(self.device_class.hardware.toolchain)
        return queues.measure_queue(self.class_name)


class StoredKernel(Row):
    """A schedule of a task as models link it, so that no later build compiles it again."""

    __tablename__ = "compiled_kernels"

    task_id: Mapped[int] = mapped_column(RowId, ForeignKey("tasks.id"), primary_key=True)
    key: Mapped[str] = mapped_column(primary_key=True)
    """Names the schedule, and whatever else the code depends on."""
    kernel: Mapped[CompiledKernel] = mapped_column(Document(CompiledKernel))
