"""A device with its database and its health check: what every kind of batch works with."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import lru_cache

from sqlalchemy.orm import Session

from tunefleet.core.measurements import Measured
from tunefleet.protocol.queues import BatchMessage
from tunefleet_db.engine import Database
from tunefleet_db.queries import assignments, blobs, trials
from tunefleet_db.tables import Task
from tunefleet_workers.measure.device import Device
from tunefleet_workers.measure.health import Health
from tunefleet_workers.measure.messages import Setup, TrialRequest

_REMEMBERED_TASKS = 64


@dataclass
class Assignment:
    class_name: str
    requests: dict[int, TrialRequest]
    """By trial."""
    widened: bytes | None
    setup: Setup
    key: object
    """Equal for equal setups. A reference batch has none, and loads the device itself."""


class Station:
    def __init__(self, device: Device, device_id: int, database: Database, health: Health) -> None:
        self.device, self.device_id = device, device_id
        self.database, self.health = database, health
        self._bare_setup = lru_cache(_REMEMBERED_TASKS)(self._read_bare_setup)
        self._latest: tuple[object, Setup] | None = None

    def before_storing(self, measured: Iterable[Measured]) -> None:
        if any(result.outcome != "ok" for result in measured):
            self.health.require()

    def fetch(self, message: BatchMessage) -> Assignment:
        self.load(assignment := self.read(message))
        return assignment

    def read(self, message: BatchMessage) -> Assignment:
        """It leaves the device alone, which may be at work on another batch."""
        bare = self._bare_setup(message.job, message.task)
        with self.database.read() as session:
            terms = assignments.terms_of(session, message.batch)
            libraries = assignments.libraries_in(session, message.batch, message.kind)
            asked = terms.limit_s, terms.tolerance, terms.best_ratio
            requests = {
                trial_id: TrialRequest(each, *asked) for trial_id, each in libraries.items()
            }
            if message.kind == "reference":
                widened = _blob(session, terms.widened_blob)
                setup = _with_blobs(session, bare, terms, False)
                return Assignment(terms.class_name, requests, widened, setup, None)
            key, latest = (message.task, terms.reference_blob, terms.anchor_blob), self._latest
            if latest is None or latest[0] != key:
                latest = self._latest = key, _with_blobs(session, bare, terms, True)
            return Assignment(terms.class_name, requests, None, latest[1], key)

    def load(self, assignment: Assignment) -> None:
        if assignment.key is not None and not self.device.has_loaded(assignment.key):
            self.device.load(assignment.setup, assignment.key)

    def _read_bare_setup(self, _job_id: str, task_id: int) -> Setup:
        """Remembered by job as well, since SQLite gives a deleted task's id to the next one."""
        with self.database.read() as session:
            task = session.get_one(Task, task_id)
            return Setup(task.workload.signature, task.conditions, None, None)


def _with_blobs(session: Session, bare: Setup, terms: assignments.Terms, to_compare: bool) -> Setup:
    """The task's inputs and, to compare trials with, its reference and anchor."""
    keys = [bare.conditions.inputs_blob, None, None]
    if to_compare:
        keys[1:] = terms.reference_blob, terms.anchor_blob
    contents = blobs.get_all(session, [key for key in keys if key])
    inputs, reference, binary = (contents[key] if key else None for key in keys)
    return replace(
        bare,
        samples=inputs,
        reference=reference,
        anchor=trials.as_library(binary, terms.anchor_packed) if binary else None,
        anchor_s=terms.anchor_s,
        integer_bits=tuple(terms.integer_bits or ()),
    )


def _blob(session: Session, key: str | None) -> bytes | None:
    return None if key is None else blobs.get(session, key)
