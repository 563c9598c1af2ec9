"""The rows. Constraints guard the state machine; each is named for what it protects."""

from tunefleet_db.tables.base import Row
from tunefleet_db.tables.batches import Batch, BatchState
from tunefleet_db.tables.blobs import Blob, BlobPart
from tunefleet_db.tables.fleet import Cluster, Device, DeviceClass, Stage, Worker
from tunefleet_db.tables.jobs import Job, JobPlugin, Link, LinkState, Model, ModelState
from tunefleet_db.tables.service import Tally, Token
from tunefleet_db.tables.tasks import Task, Workload
from tunefleet_db.tables.trials import TIMEOUTS, Finalist, Measurement, Origin, RaceResult, Trial

__all__ = [
    "TIMEOUTS",
    "Batch",
    "BatchState",
    "Blob",
    "BlobPart",
    "Cluster",
    "Device",
    "DeviceClass",
    "Finalist",
    "Job",
    "JobPlugin",
    "Link",
    "LinkState",
    "Measurement",
    "Model",
    "ModelState",
    "Origin",
    "RaceResult",
    "Row",
    "Stage",
    "Tally",
    "Task",
    "Token",
    "Trial",
    "Worker",
    "Workload",
]
