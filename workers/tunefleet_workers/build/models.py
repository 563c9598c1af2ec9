"""Builds a model's library: its kernels side by side, each only once, and then the files."""

import platform
import time
from collections.abc import Callable
from concurrent.futures import Executor, wait
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

from sqlalchemy.orm import Session

from tunefleet.core.keys import content_key
from tunefleet.core.limits import MAX_STOCK_MODEL_BYTES, MODEL_COPIES
from tunefleet.core.model_plan import CompiledKernel, Recipe
from tunefleet.errors import PluginFailed
from tunefleet.host.versions import source_digest
from tunefleet.protocol import steps
from tunefleet.protocol.children import Fault
from tunefleet.search.messages import PROPOSE, SearchRequest
from tunefleet.service.children.handle import Child
from tunefleet_db.engine import Database
from tunefleet_db.files import Files, Stored
from tunefleet_db.model_folders import Lowered, scratch_folder, store_tensors
from tunefleet_db.queries import job_models, leases
from tunefleet_db.queries.search_requests import search_request
from tunefleet_db.tables import Link, Model, Trial
from tunefleet_workers import faults
from tunefleet_workers.lease import Lease

_GUESS_LIMIT_S = 120
_SLOWEST_BYTES_PER_S = 5 << 20


@dataclass(frozen=True)
class _Kernel:
    name: str
    key: tuple[int, str]
    request: steps.BuildRequest
    search: SearchRequest | None = None
    """For one whose schedule has yet to be guessed."""


class _Failed(Exception):
    def __init__(self, fault: Fault, limit_s: float, *suspects: str) -> None:
        subject = f"its kernel {suspects[0]}" if suspects else "it"
        super().__init__(f"{subject} failed: {faults.while_building(fault, limit_s)[1]}")
        self.suspects = suspects


@dataclass(frozen=True)
class ModelBuilder:
    database: Database
    threads: Executor
    child: Callable[[], AbstractContextManager[Child]]

    def build(self, lease: Lease, job_id: str, terms: steps.BuildRequest, limit_s: float) -> str:
        """`terms` has the target and the toolchain, and `limit_s` is for one kernel."""
        started = time.monotonic()
        with self.database.read() as session:
            model = session.get_one(Model, job_id)
            if model.draft is None:
                raise leases.LeaseLost
            recipe, lowered = model.draft.recipe, Lowered.of(session, model)
            kernels, compiled = _kernels_of(session, model, recipe, terms)
            arguments, kernel_count = model.signature.arguments, len(model.links)
            size = job_models.onnx_bytes(session, model)
        files = Files(self.database)
        try:
            if terms.cuda is None:
                compiled |= self._compile_all(lease, kernels, limit_s)
            compiled_at = time.monotonic()
            with scratch_folder() as folder:
                request = steps.ModelBuild(
                    lowered.fetch(files, recipe.choices, folder),
                    arguments,
                    terms.target,
                    compiled,
                    {kernel.name: kernel.request for kernel in kernels if terms.cuda},
                    terms.linker,
                    terms.cuda,
                    for_stock=size <= MAX_STOCK_MODEL_BYTES,
                )
                whole_s = limit_s * (kernel_count + 1) + size / _SLOWEST_BYTES_PER_S
                made = self._link(request, size, whole_s)
                stored = {name: store_tensors(files, folder / name, made[name]) for name in made}
        except _Failed as failed:
            error = str(failed)
            lease.write(partial(job_models.record_failure, error=error, suspects=failed.suspects))
            return error
        phases_s = {"compiling": compiled_at - started, "linking": time.monotonic() - compiled_at}
        lease.write(partial(_record, stored, phases_s))
        return f"built the model, with {len(kernels)} new kernels"

    def _compile_all(
        self, lease: Lease, kernels: list[_Kernel], limit_s: float
    ) -> dict[str, CompiledKernel]:
        pending = {k.name: self.threads.submit(self._compile, k, limit_s) for k in kernels}
        wait(pending.values())
        errors = [error for future in pending.values() if (error := future.exception())]
        done = {
            n: k
            for n, future in pending.items()
            if not future.exception() and (k := future.result())
        }
        new = {kernel.key: done[kernel.name] for kernel in kernels if kernel.name in done}
        lease.write(lambda session, _: job_models.store_kernels(session, new))
        if errors:
            if isinstance(first := errors[0], _Failed):
                first.suspects = tuple(chain(*(getattr(e, "suspects", ()) for e in errors)))
            raise first
        return done

    def _compile(self, kernel: _Kernel, limit_s: float) -> CompiledKernel | None:
        """None if the search has no schedule for it."""
        with self.child() as child:
            request = kernel.request
            if kernel.search is not None:
                proposals = []
                with suppress(Fault, PluginFailed):
                    proposals = child.run(PROPOSE, kernel.search, _GUESS_LIMIT_S)
                if not proposals:
                    return None
                request = replace(request, trace=proposals[0].trace)
            try:
                return child.run(steps.COMPILE_KERNEL, request, limit_s)
            except Fault as fault:
                raise _Failed(fault, limit_s, kernel.name) from None

    def _link(
        self, request: steps.ModelBuild, size: int, limit_s: float
    ) -> dict[str, steps.Extents]:
        with self.child() as child, child.with_room(MODEL_COPIES * size):
            try:
                return child.run(steps.BUILD_MODEL, request, limit_s)
            except Fault as fault:
                raise _Failed(fault, limit_s) from None


def _kernels_of(
    session: Session, model: Model, recipe: Recipe, terms: steps.BuildRequest
) -> tuple[list[_Kernel], dict[str, CompiledKernel]]:
    """Those to compile, the heaviest first, and those that an earlier build has compiled."""
    links, kernels = model.links, []
    # On a GPU, a kernel without trials gets dlight's schedule as it is built.
    for name in [*recipe.trials, *(() if terms.cuda else recipe.guessed)]:
        trace = session.get_one(Trial, recipe.trials[name]).trace if name in recipe.trials else None
        if trace is None or trace[0]:
            task = links[name].task
            # The stored workload, since the trace names its blocks.
            request = replace(
                terms,
                module_json=task.workload.module_json,
                constants=task.conditions.constants,
                trace=trace or terms.trace,
            )
            key = content_key([trace, platform.machine(), source_digest()])
            kernels.append(_Kernel(name, (task.id, key), request))
    stored = job_models.stored_kernels(session, [kernel.key for kernel in kernels])
    lacking = [
        replace(k, search=_first_search(session, links[k.name])) if k.name in recipe.guessed else k
        for k in sorted(kernels, key=lambda kernel: -len(kernel.request.module_json))
        if k.key not in stored
    ]
    return lacking, {k.name: stored[k.key] for k in kernels if k.key in stored}


def _first_search(session: Session, link: Link) -> SearchRequest:
    """The search may have begun, and its best guess must not be passed over as taken."""
    request = search_request(session, link, 1)
    return (
        request if request.observations else replace(request, pending=[], known_traces=frozenset())
    )


def _record(
    stored: dict[str, Stored], phases_s: dict[str, float], session: Session, batch: leases.Held
) -> None:
    job_models.add_time(session.get_one(Model, batch.job_id), phases_s)
    job_models.record_library(
        session, batch, {n: file.attach(session) for n, file in stored.items()}
    )
