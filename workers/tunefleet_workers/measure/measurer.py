"""Measures one batch at a time on one device."""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

from sqlalchemy.orm import Session

from tunefleet.core.measurements import Measured
from tunefleet.errors import TunefleetError
from tunefleet.protocol.children import ChildOptions, Fault
from tunefleet.protocol.queues import BatchMessage
from tunefleet.service import logs
from tunefleet.service.children.handle import Child
from tunefleet.service.settings import Settings
from tunefleet_db.engine import Database
from tunefleet_db.queries import (
    assignments,
    blobs,
    job_models,
    job_plugins,
    leases,
    results,
    trials,
)
from tunefleet_db.tables import Batch, Model, Task
from tunefleet_workers import faults
from tunefleet_workers.lease import Lease, Leaser
from tunefleet_workers.measure import baseline, final_race
from tunefleet_workers.measure.device import Device
from tunefleet_workers.measure.health import Health
from tunefleet_workers.measure.messages import ModelCheck, ModelReply, Setup, TrialRequest
from tunefleet_workers.measure.nurseries import runner_options
from tunefleet_workers.standby import Standby

_WRITE_INTERVAL_S = 1.0
"""The most measuring that a crash can cost."""
_REMEMBERED_TASKS = 64


@dataclass
class _Work:
    requests: dict[int, TrialRequest]
    """By trial."""
    widened: bytes | None
    setup: Setup | None
    """Only for a reference batch. For the others, the device has been loaded."""
    has_anchor: bool


class Measurer:
    def __init__(
        self,
        settings: Settings,
        new_child: Callable[[ChildOptions], Child],
        worker_id: str,
        device_id: int,
        cores: tuple[int, ...],
        standby: Standby,
        is_gpu: bool = False,
    ) -> None:
        options = runner_options(settings.run_memory_mb, settings.lock_dir, cores, is_gpu)
        child = new_child(options)
        self._device = Device(child, is_gpu)
        self._device_id = device_id
        self._database = Database(settings.database, unattended=True)
        self._plugins = job_plugins.reader(self._database)
        self._bare_setup = lru_cache(_REMEMBERED_TASKS)(self._read_bare_setup)
        self._health = Health(new_child(options), self._device, self._database, worker_id, standby)
        self._leaser = Leaser(
            self._database, worker_id, "measure", settings.lease_s, [child], standby
        )

    def __call__(self, payload: dict[str, Any]) -> str:
        message = BatchMessage.model_validate(payload)
        summary = self._leaser.run(message, partial(self._work, message))
        self._health.recover()
        return summary

    def _work(self, message: BatchMessage, lease: Lease) -> str:
        work: dict[str, Callable[[Lease, BatchMessage], str]] = {
            "trials": self._trials,
            "reference": self._reference,
            "race": self._race,
            "export": self._model,
            "check": self._check,
        }
        self._device.use_plugins(self._plugins(message.job))
        try:
            return work[message.kind](lease, message)
        except TunefleetError:
            self._health.require()
            raise

    def _before_storing(self, measured: Iterable[Measured]) -> None:
        if any(result.outcome != "ok" for result in measured):
            self._health.require()

    def _check(self, lease: Lease, _: BatchMessage) -> str:
        if error := faults.of_plugins(self._device.check_plugins, "measure"):
            self._health.require()
        lease.write(partial(job_plugins.record_check, error=error))
        return "the plugins failed their check" if error else "the plugins run"

    def _trials(self, lease: Lease, message: BatchMessage) -> str:
        finished: list[Measured] = []
        work = self._fetch(message)
        while work.requests:
            measured = self._measure_for_a_while(work.requests, finished)
            self._before_storing(measured)
            lease.write(partial(results.record_trials, device_id=self._device_id, results=measured))
            for result in measured:
                faults.log_outcome(result.trial_id, result.outcome, result.error)
                del work.requests[result.trial_id]
            finished += measured
            if work.requests and not work.has_anchor:
                # That write may have chosen one.
                work = self._fetch(message)
        logs.add(trials=[result.trial_id for result in finished])
        return _summarise(finished)

    def _measure_for_a_while(
        self, requests: dict[int, TrialRequest], earlier: list[Measured]
    ) -> list[Measured]:
        measured, deadline = [], time.monotonic() + _WRITE_INTERVAL_S
        best_ratio = min(map(_ratio_if_right, earlier), default=math.inf)
        for trial_id, request in requests.items():
            best_ratio = min(best_ratio, request.best_ratio)
            result = self._device.measure(trial_id, replace(request, best_ratio=best_ratio))
            best_ratio = min(best_ratio, _ratio_if_right(result))
            measured.append(result)
            if time.monotonic() > deadline:
                break
        return measured

    def _reference(self, lease: Lease, message: BatchMessage) -> str:
        work = self._fetch(message)
        if work.setup is None or not work.requests:
            raise leases.LeaseLost
        ((trial_id, request),) = work.requests.items()
        found = baseline.establish(
            self._device, work.setup, trial_id, request.binary, work.widened, request.limit_s
        )
        self._before_storing([found.default])
        if found.reference is None:
            error = f"the function as submitted cannot be checked: {found.default.error}"
            default = replace(found.default, samples_s=[])
            lease.write(
                partial(
                    results.record_no_reference,
                    device_id=self._device_id,
                    default=default,
                    error=error,
                )
            )
            return error
        lease.write(
            partial(
                results.record_reference,
                device_id=self._device_id,
                default=found.default,
                reference=found.reference,
                default_rtol=found.rtol,
            )
        )
        return f"reference stored; default {found.default.outcome}"

    def _race(self, lease: Lease, message: BatchMessage) -> str:
        with self._database.read() as session:
            spent = session.get_one(Batch, message.batch).link.trials_reserved
        finalists, duration_s = self._fetch(message).requests, final_race.duration_after(spent)
        placings = final_race.run_race(self._device, finalists, message.batch, duration_s)
        self._before_storing(placing.measured for placing in placings)
        lease.write(partial(results.record_race, device_id=self._device_id, placings=placings))
        return f"raced {len(placings)} finalists"

    def _model(self, lease: Lease, message: BatchMessage) -> str:
        with self._database.read() as session:
            request = _model_check(session, session.get_one(Model, message.job))
        try:
            reply = self._device.check_model(request)
        except Fault as fault:
            reply = ModelReply(f"it failed: {faults.while_running(fault, request.limit_s)[1]}")
        if reply.mismatch is not None:
            self._health.require()
            lease.write(partial(job_models.record_failure, error=reply.mismatch))
            return reply.mismatch
        found = reply.relative_error, reply.latency_s, reply.onnxruntime_latency_s
        lease.write(partial(job_models.record_check, checked=job_models.Checked(*found)))
        return f"the model is right, and takes {reply.latency_s * 1e3:,.2f} ms"

    def _fetch(self, message: BatchMessage) -> _Work:
        bare = self._bare_setup(message.job, message.task)
        with self._database.read() as session:
            terms = assignments.terms_of(session, message.batch)
            libraries = assignments.libraries_in(session, message.batch, message.kind)
            asked = terms.limit_s, terms.tolerance, terms.best_ratio
            requests = {
                trial_id: TrialRequest(each, *asked) for trial_id, each in libraries.items()
            }
            if message.kind == "reference":
                widened = _blob(session, terms.widened_blob)
                return _Work(requests, widened, _with_blobs(session, bare, None), False)
            key = message.task, terms.reference_blob, terms.anchor_blob
            if not self._device.has_loaded(key):
                self._device.load(_with_blobs(session, bare, terms), key)
            return _Work(requests, None, None, terms.anchor_blob is not None)

    def _read_bare_setup(self, _job_id: str, task_id: int) -> Setup:
        """Remembered by job as well, since SQLite gives a deleted task's id to the next one."""
        with self._database.read() as session:
            task = session.get_one(Task, task_id)
            return Setup(task.workload.signature, task.conditions, None, None)


def _with_blobs(session: Session, bare: Setup, terms: assignments.Terms | None) -> Setup:
    """The task's inputs and, given terms, its reference and anchor."""
    keys = [
        bare.conditions.inputs_blob,
        terms and terms.reference_blob,
        terms and terms.anchor_blob,
    ]
    contents = blobs.get_all(session, [key for key in keys if key])
    inputs, reference, binary = (contents[key] if key else None for key in keys)
    anchor = trials.as_library(binary, terms.anchor_packed) if terms and binary else None
    return replace(bare, samples=inputs, reference=reference, anchor=anchor)


def _ratio_if_right(result: Measured) -> float:
    return (result.outcome == "ok" and result.anchor_ratio) or math.inf


def _summarise(finished: list[Measured]) -> str:
    outcomes = Counter(result.outcome for result in finished)
    counts = ", ".join(f"{count} {outcome}" for outcome, count in outcomes.items())
    times = [result.latency_s for result in finished if result.outcome == "ok" and result.latency_s]
    return f"{counts}; fastest {min(times) * 1e6:,.1f} µs" if times else counts


def _model_check(session: Session, model: Model) -> ModelCheck:
    if model.library_blob is None:
        raise leases.LeaseLost
    job = model.job
    return ModelCheck(
        library=blobs.get(session, model.library_blob),
        onnx=blobs.get(session, model.onnx_blob),
        arguments=model.signature.arguments,
        inputs=blobs.get(session, model.inputs_blob),
        rtol=job.rtol,
        atol=job.atol,
        limit_s=job.run_timeout_s * len(model.links),
    )


def _blob(session: Session, key: str | None) -> bytes | None:
    return None if key is None else blobs.get(session, key)
