"""The rows. Constraints guard the state machine; each is named for what it protects."""

from tunefleet_db.tables.base import Row
from tunefleet_db.tables.batches import Batch, BatchState
from tunefleet_db.tables.blobs import Blob, BlobPart
from tunefleet_db.tables.fleet import Cluster, Device, DeviceClass, FleetPrior, Stage, Worker
from tunefleet_db.tables.jobs import Job, JobPlugin, Link, LinkState, Model, ModelFile, ModelState
from tunefleet_db.tables.pieces import BlobPiece, LooseObject, Piece, PieceHold
from tunefleet_db.tables.service import JournalEntry, Tally, Token
from tunefleet_db.tables.tasks import StoredKernel, Task, Workload
from tunefleet_db.tables.trials import TIMEOUTS, Finalist, Measurement, Origin, RaceResult, Trial

__all__ = [
    "TIMEOUTS",
    "Batch",
    "BatchState",
    "Blob",
    "BlobPart",
    "BlobPiece",
    "Cluster",
    "Device",
    "DeviceClass",
    "Finalist",
    "FleetPrior",
    "Job",
    "JobPlugin",
    "JournalEntry",
    "Link",
    "LinkState",
    "LooseObject",
    "Measurement",
    "Model",
    "ModelFile",
    "ModelState",
    "Origin",
    "Piece",
    "PieceHold",
    "RaceResult",
    "Row",
    "Stage",
    "StoredKernel",
    "Tally",
    "Task",
    "Token",
    "Trial",
    "Worker",
    "Workload",
]
