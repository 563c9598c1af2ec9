"""Builds one batch at a time, spreading its traces over supervised children."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import lru_cache, partial
from queue import SimpleQueue
from typing import Any

from tunefleet.protocol import steps
from tunefleet.protocol.children import ChildOptions, Fault, Result, Step
from tunefleet.protocol.queues import BuildMessage
from tunefleet.service import logs
from tunefleet.service.children.handle import Child
from tunefleet.service.settings import Settings
from tunefleet_db.engine import Database
from tunefleet_db.queries import job_plugins, jobs, results
from tunefleet_db.tables import Task, Workload
from tunefleet_workers import faults
from tunefleet_workers.build.models import ModelBuilder
from tunefleet_workers.build.toolchains import Toolchains
from tunefleet_workers.lease import Lease
from tunefleet_workers.plugins import plugin_reader
from tunefleet_workers.slot import Slot, Work
from tunefleet_workers.standby import Standby

_REMEMBERED_TASKS = 64
_ANALYSIS_LIMIT_S = 60
HEAVY_FLOPS = 3e8
"""Unscheduled, so many may take a second."""


class Builder:
    def __init__(
        self,
        settings: Settings,
        new_child: Callable[[ChildOptions], Child],
        worker_id: str,
        child_count: int,
        toolchains: Toolchains,
        standby: Standby,
    ) -> None:
        self._toolchains = toolchains
        options = ChildOptions(settings.build_memory_mb << 20, settings.lock_dir, turn="shared")
        children = self._children = [new_child(options) for _ in range(child_count)]
        self._idle: SimpleQueue[Child] = SimpleQueue()
        for child in children:
            self._idle.put(child)
        self._threads = ThreadPoolExecutor(child_count)
        self._terms = lru_cache(_REMEMBERED_TASKS)(self._read_terms)
        self._database = Database(settings.database, unattended=True)
        self._plugins = plugin_reader(self._database)
        self._slot = Slot(self._database, worker_id, "build", settings.lease_s, children, standby)

    def __call__(self, payload: dict[str, Any]) -> str:
        message = BuildMessage.model_validate(payload)
        return self._slot.run(message, partial(self._work_for, message))

    def _work_for(self, message: BuildMessage) -> Work:
        # Both are remembered.
        self._plugins(message.job)
        self._terms(message.job, message.task)
        special = {"export": self._build_model, "check": self._check}
        build = special.get(message.kind, self._build_batch)
        return lambda lease: build(lease, message)

    def _check(self, lease: Lease, message: BuildMessage) -> str:
        request, limit_s = self._prepare(message)
        error = faults.of_plugins(
            partial(self._run, steps.CHECK_BUILDER, request, limit_s), "build"
        )
        lease.write(partial(job_plugins.record_check, error=error))
        return "the plugins failed their check" if error else "the plugins run"

    def _build_model(self, lease: Lease, message: BuildMessage) -> str:
        builder = ModelBuilder(self._database, self._threads, self._child)
        return builder.build(lease, message.job, *self._prepare(message))

    def _build_batch(self, lease: Lease, message: BuildMessage) -> str:
        request, limit_s = self._prepare(message)
        pending = [
            self._threads.submit(
                self._build_trial, trial_id, replace(request, trace=trace), limit_s
            )
            for trial_id, trace in message.traces.items()
        ]
        reference, integer_bits, work = None, None, None
        try:
            if message.kind == "reference":
                source = self._reference_request(message.task, request)
                integer_bits = self._integer_bits(message.task, [request, source], limit_s)
                # Some functions cannot be widened. The function as submitted then stands in.
                with suppress(Fault):
                    reference = self._run(steps.BUILD_REFERENCE, source, limit_s)[0].content
                with suppress(Fault):
                    work, _ = self._run(steps.WORK, request, limit_s)
        finally:
            wait(pending)
        builds = [future.result() for future in pending]
        record = partial(results.record_builds, builds=builds, reference=reference)
        lease.write_behind(partial(record, integer_bits=integer_bits, work=work))
        for built in builds:
            if built.outcome is not None:
                faults.log_outcome(built.trial_id, built.outcome, built.error)
        logs.add(trials=list(message.traces))
        return f"built {sum(built.binary is not None for built in builds)} of {len(builds)}"

    def _prepare(self, message: BuildMessage) -> tuple[steps.BuildRequest, float]:
        for child in self._children:
            child.use_plugins(self._plugins(message.job))
        return self._terms(message.job, message.task)

    def _reference_request(self, task_id: int, own: steps.BuildRequest) -> steps.BuildRequest:
        with self._database.read() as session:
            task = session.get_one(Task, task_id)
            if (rival := task.conditions.rival_of) is None:
                return replace(own, is_heavy=task.workload.signature.flop_count > HEAVY_FLOPS)
            module_json = session.get_one(Workload, rival).module_json
        return replace(own, module_json=module_json, is_rivals=True)

    def _integer_bits(
        self, task_id: int, functions: list[steps.BuildRequest], limit_s: float
    ) -> list[int] | None:
        with self._database.read() as session:
            task = session.get_one(Task, task_id)
            signature, conditions = task.workload.signature, task.conditions
        if not conditions.drawn_integers(signature):
            return None
        modules = list({function.module_json for function in functions})
        with self._child() as child:
            request = steps.IntegersRequest(modules, signature, conditions)
            return child.run(steps.INTEGER_BITS, request, max(limit_s, _ANALYSIS_LIMIT_S))

    def _read_terms(self, job_id: str, task_id: int) -> tuple[steps.BuildRequest, float]:
        """All of a build but its trace, and its time limit. Neither changes during a job."""
        with self._database.read() as session:
            task = session.get_one(Task, task_id)
            request = self._toolchains.request(
                task.device_class.hardware, task.workload.module_json, task.conditions.constants
            )
            return request, jobs.find(session, job_id).build_timeout_s

    def _build_trial(
        self, trial_id: int, request: steps.BuildRequest, limit_s: float
    ) -> results.Built:
        try:
            binary, build_s = self._run(steps.BUILD, request, limit_s)
        except Fault as fault:
            outcome, error = faults.while_building(fault, limit_s)
            return results.Built(trial_id, None, outcome=outcome, error=error)
        return results.Built(trial_id, build_s, binary)

    def _run(
        self, step: Step[steps.BuildRequest, Result], request: steps.BuildRequest, limit_s: float
    ) -> tuple[Result, float]:
        with self._child() as child:
            return child.run(step, request, limit_s), child.last_step_s

    @contextmanager
    def _child(self) -> Iterator[Child]:
        child = self._idle.get()
        try:
            yield child
        finally:
            self._idle.put(child)
