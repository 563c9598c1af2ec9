"""Builds a model's library: its kernels side by side, each only once, and then the files."""

import time
from collections.abc import Callable
from concurrent.futures import Executor, wait
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

from sqlalchemy.orm import Session

from tunefleet.core.limits import MAX_STOCK_MODEL_BYTES, MODEL_COPIES
from tunefleet.core.model_plan import CompiledKernel, Recipe
from tunefleet.errors import PluginFailed
from tunefleet.protocol import steps
from tunefleet.protocol.children import Fault
from tunefleet.search.messages import PROPOSE
from tunefleet.service.children.handle import Child
from tunefleet_db.engine import Database
from tunefleet_db.files import Files, Stored
from tunefleet_db.model_folders import Lowered, scratch_folder, store_tensors
from tunefleet_db.queries import job_models, leases
from tunefleet_db.tables import Model
from tunefleet_workers import faults
from tunefleet_workers.build.model_kernels import Kernel, kernels_of, ranged_library_of
from tunefleet_workers.lease import Lease

_GUESS_LIMIT_S = 120
_SLOWEST_BYTES_PER_S = 5 << 20


@dataclass(frozen=True)
class _Order:
    lowered: Lowered
    recipe: Recipe
    kernels: list[Kernel]
    compiled: dict[str, CompiledKernel]
    """By an earlier build."""
    terms: steps.BuildRequest
    size: int
    whole_s: float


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
        with self.database.read() as session:
            model = session.get_one(Model, job_id)
            if model.draft is None:
                raise leases.LeaseLost
            recipe = model.draft.recipe
            if model.is_ranged_function:
                request = ranged_library_of(session, model, recipe, terms)
                make = partial(self._build_ranged, lease, request, recipe, limit_s)
            else:
                lowered = Lowered.of(session, model)
                kernels = kernels_of(session, model, recipe, lowered, terms)
                size = job_models.onnx_bytes(session, model)
                whole_s = limit_s * (len(model.links) + 1) + size / _SLOWEST_BYTES_PER_S
                order = _Order(lowered, recipe, *kernels, terms, size, whole_s)
                make = partial(self._build_model, lease, order, limit_s)
        try:
            return make()
        except _Failed as failed:
            error = str(failed)
            lease.write(partial(job_models.record_failure, error=error, suspects=failed.suspects))
            return error

    def _build_ranged(
        self, lease: Lease, request: steps.RangedLibraryBuild, recipe: Recipe, limit_s: float
    ) -> str:
        whole_s, files = (
            limit_s * (len(request.references) + len(recipe.calls)),
            Files(self.database),
        )
        with self.child() as child, scratch_folder() as folder:
            try:
                made = child.run(steps.BUILD_RANGED, request, whole_s)
            except Fault as fault:
                raise _Failed(fault, whole_s, *recipe.calls) from None
            for name, content in made.items():
                (folder / name).write_bytes(content)
            stored = {name: store_tensors(files, folder / name, []) for name in made}
        lease.write(partial(_record, stored, {}))
        return "built the library for its ranges"

    def _build_model(self, lease: Lease, order: _Order, limit_s: float) -> str:
        started, files, terms = time.monotonic(), Files(self.database), order.terms
        new = {} if terms.cuda else self._compile_all(lease, order.kernels, limit_s)
        for_gpu = self._schedule_all(order.kernels, limit_s) if terms.cuda else {}
        compiled_at = time.monotonic()
        with scratch_folder() as folder:
            request = steps.ModelBuild(
                order.lowered.fetch(files, order.recipe.choices, folder),
                terms.target,
                order.compiled | new,
                {n: x for n, x in for_gpu.items() if isinstance(x, steps.BuildRequest)},
                terms.linker,
                terms.cuda,
                for_stock=order.size <= MAX_STOCK_MODEL_BYTES,
                ranged={n: x for n, x in for_gpu.items() if isinstance(x, str)},
            )
            made = self._link(request, order.size, order.whole_s)
            stored = {name: store_tensors(files, folder / name, made[name]) for name in made}
        phases_s = {"compiling": compiled_at - started, "linking": time.monotonic() - compiled_at}
        lease.write(partial(_record, stored, phases_s))
        return f"built the model, with {len(order.kernels)} new kernels"

    def _compile_all(
        self, lease: Lease, kernels: list[Kernel], limit_s: float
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

    def _schedule_all(
        self, kernels: list[Kernel], limit_s: float
    ) -> dict[str, steps.BuildRequest | str | None]:
        """A GPU's kernels are compiled together, as its library is linked."""

        def scheduled(kernel: Kernel) -> steps.BuildRequest | str | None:
            if not isinstance(request := self._with_schedule(kernel), steps.RangedBuild):
                return request
            with self.child() as child:
                try:
                    return child.run(steps.SCHEDULE_RANGED, request, limit_s * len(kernel.tasks))
                except Fault as fault:
                    raise _Failed(fault, limit_s, *kernel.tasks) from None

        names = [kernel.name for kernel in kernels]
        return dict(zip(names, self.threads.map(scheduled, kernels), strict=True))

    def _with_schedule(self, kernel: Kernel) -> steps.BuildRequest | steps.RangedBuild | None:
        """None if the search has none for it."""
        if kernel.search is None or not isinstance(kernel.request, steps.BuildRequest):
            return kernel.request
        with self.child() as child, suppress(Fault, PluginFailed):
            for proposal in child.run(PROPOSE, kernel.search, _GUESS_LIMIT_S):
                return replace(kernel.request, trace=proposal.trace)
        return None

    def _compile(self, kernel: Kernel, limit_s: float) -> CompiledKernel | None:
        if (request := self._with_schedule(kernel)) is None:
            return None
        with self.child() as child:
            try:
                if isinstance(request, steps.RangedBuild):
                    return child.run(steps.COMPILE_RANGED, request, limit_s * len(kernel.tasks))
                return child.run(steps.COMPILE_KERNEL, request, limit_s)
            except Fault as fault:
                raise _Failed(fault, limit_s, *kernel.tasks) from None

    def _link(
        self, request: steps.ModelBuild, size: int, limit_s: float
    ) -> dict[str, steps.Extents]:
        with self.child() as child, child.with_room(MODEL_COPIES * size):
            try:
                return child.run(steps.BUILD_MODEL, request, limit_s)
            except Fault as fault:
                raise _Failed(fault, limit_s) from None


def _record(
    stored: dict[str, Stored], phases_s: dict[str, float], session: Session, batch: leases.Held
) -> None:
    job_models.add_time(session.get_one(Model, batch.job_id), phases_s)
    job_models.record_library(
        session, batch, {n: file.attach(session) for n, file in stored.items()}
    )
