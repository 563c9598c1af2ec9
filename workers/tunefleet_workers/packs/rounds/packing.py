"""`tunefleet pack`: searches and builds a round's candidates, in supervised children."""

import math
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace
from queue import SimpleQueue
from typing import Any

from tunefleet.core import catalog
from tunefleet.core.keys import content_key
from tunefleet.core.libraries import Library
from tunefleet.core.measurements import Measured
from tunefleet.core.traces import EMPTY_TRACE
from tunefleet.errors import BadInput, TunefleetError
from tunefleet.host import linkers
from tunefleet.host.memory import build_child_count
from tunefleet.protocol import steps
from tunefleet.protocol.children import ChildOptions, Fault, Request, Result, Step
from tunefleet.protocol.spec import JobSpec
from tunefleet.search.messages import PROPOSE, Proposal, SearchRequest
from tunefleet.search.rounds import Entrant, Round, RoundTask
from tunefleet.service.children.handle import Child
from tunefleet.service.launch import BUILDING, PARSING, SEARCHING, Launch, Service
from tunefleet.service.running import run_service
from tunefleet.service.settings import Settings
from tunefleet_workers import faults
from tunefleet_workers.build import toolchains
from tunefleet_workers.build.builder import HEAVY_FLOPS
from tunefleet_workers.measure.messages import Setup
from tunefleet_workers.packs import archive
from tunefleet_workers.packs.rounds import cargo, promise

_LIMIT_S = 120
_A_SEARCH = 24
"""Each search breeds its own candidates, and keeps away from those of the searches before it."""
_FEWEST_A_TASK = 4


def main(settings: Settings, launch: Launch) -> None:
    if (order := launch.pack) is None:
        raise BadInput("run `tunefleet pack JOB FILE`")
    given = Round.model_validate_json(sys.stdin.buffer.read())
    options = ChildOptions(settings.build_memory_mb << 20, settings.lock_dir, turn="shared")
    with ExitStack() as stack:
        new = (Child(launch.nursery or "", options) for _ in range(build_child_count() + 1))
        children = [stack.enter_context(child) for child in new]
        packer = _Packer(given, children, settings, stack)
        tasks = [packer.pack(*share) for share in _shares(given.tasks, order.candidates)]
    if not (count := sum(each.binary is not None for task in tasks for each in task.candidates)):
        raise TunefleetError("the job has no untried schedule that builds, so nothing was packed")
    packed = cargo.Cargo(given.job_name, given.spec, given.class_name, given.hardware, tasks)
    is_gpu = given.hardware.gpu is not None
    size = archive.write_pack(order.path, "rounds", {cargo.NAME: packed}, is_gpu)
    print(
        f"{order.path} has {count} candidates, and takes {size / 2**20:.1f} MiB. "
        f"On the other host: sh {order.path.name} --seconds 60 --out results.json"
    )


def _shares(tasks: Sequence[RoundTask], count: int) -> list[tuple[RoundTask, int]]:
    """Even ones. If there are too few for all, they go to the least tried, then the heaviest."""

    def need(task: RoundTask) -> tuple[int, float]:
        return len(task.search.observations), -task.subject.weight * task.signature.flop_count

    chosen = sorted(tasks, key=need)[: math.ceil(count / _FEWEST_A_TASK)]
    return [(task, len(range(n, count, len(chosen)))) for n, task in enumerate(chosen)]


class _Packer:
    def __init__(
        self, given: Round, children: list[Child], settings: Settings, stack: ExitStack
    ) -> None:
        self._searcher, *builders = children
        self._idle: SimpleQueue[Child] = SimpleQueue()
        for child in builders:
            self._idle.put(child)
        self._threads = ThreadPoolExecutor(len(builders))
        stack.callback(self._threads.shutdown, cancel_futures=True)
        self._tools = toolchains.Toolchains(linkers.require_linkers())
        archive.require_own_architecture(given.hardware.architecture)
        if given.hardware.gpu:
            wanted = "auto" if settings.cuda_compiler == "none" else settings.cuda_compiler
            compiler = toolchains.working_cuda_compiler(self._searcher, wanted)
            self._tools = replace(self._tools, cuda_compiler=compiler)
        self._limit_s = given.spec.build_timeout_s
        self._operators = dict(self._catalog_calls(given.spec))

    def pack(self, task: RoundTask, count: int) -> cargo.PackedTask:
        print(f"Building {count} candidates of {task.subject.name}...", flush=True)
        search, conditions = task.search, task.subject.conditions
        request = self._tools.request(search.hardware, search.module_json, search.constants)
        source = replace(request, is_heavy=task.signature.flop_count > HEAVY_FLOPS)
        if task.rival_json is not None:
            source = replace(request, module_json=task.rival_json, is_rivals=True)

        def built(proposals: Any) -> Iterator[Entrant]:
            return self._threads.map(lambda each: self._build(request, each), proposals)

        known = [EMPTY_TRACE, *task.holders, *([task.anchor] if task.anchor else [])]
        default, *holders = built(Proposal(trace, None) for trace in known)
        anchor = holders.pop() if task.anchor else None
        reference, integer_bits = None, list[int]()
        with suppress(Fault):
            reference = self._run(steps.BUILD_REFERENCE, source, self._limit_s)[0].content
        if conditions.drawn_integers(task.signature):
            modules = list({request.module_json, source.module_json})
            integers = steps.IntegersRequest(modules, task.signature, conditions)
            integer_bits = self._run(steps.INTEGER_BITS, integers, _LIMIT_S)[0] or []
        candidates = list(built(self._proposals(search, count)))
        return cargo.PackedTask(
            task.subject,
            Setup(task.signature, conditions, task.samples, None, integer_bits=tuple(integer_bits)),
            default,
            reference,
            Library(anchor.binary, anchor.packed) if anchor and anchor.binary else None,
            content_key(anchor.trace) if anchor and anchor.binary else None,
            [holder for holder in holders if holder.binary],
            promise.in_order(candidates, search),
            self._operators.get(task.subject.structural_hash),
        )

    def _proposals(self, search: SearchRequest, count: int) -> Iterator[Proposal]:
        while count > 0:
            try:
                found = self._searcher.run(
                    PROPOSE, replace(search, count=min(count, _A_SEARCH)), _LIMIT_S
                )
            except Fault as fault:
                print(f"warning: its search ended early: {fault}", file=sys.stderr)
                return
            if not found:
                return
            yield from found
            count -= len(found)
            search = replace(
                search,
                pending=[*search.pending, *(each.point for each in found if each.point)],
                known_traces=search.known_traces | {content_key(each.trace) for each in found},
            )

    def _build(self, request: steps.BuildRequest, proposal: Proposal) -> Entrant:
        own = Entrant(trace=proposal.trace, point=proposal.point, predicted_s=proposal.predicted_s)
        try:
            request = replace(request, trace=proposal.trace)
            library, own.build_s = self._run(steps.BUILD, request, self._limit_s)
            own.binary, own.packed, own.usage = library
        except Fault as fault:
            own.measured = Measured(0, *faults.while_building(fault, self._limit_s))
        return own

    def _catalog_calls(self, spec: JobSpec) -> Iterator[tuple[str, dict[str, Any]]]:
        """By the hash of each one's function."""
        for workload in spec.workloads:
            if workload.op in catalog.OPERATORS and not workload.ranges:
                plain = workload.model_copy(update={"inputs": None})
                parsed, _ = self._run(
                    steps.PARSE, steps.ParseRequest(plain, workload.op, None), _LIMIT_S
                )
                for function in parsed.functions:
                    call = catalog.resolve(
                        workload.op, workload.params | function.dims, workload.dtype
                    )
                    yield function.structural_hash, vars(call)

    def _run(
        self, step: Step[Request, Result], request: Request, limit_s: float
    ) -> tuple[Result, float]:
        child = self._idle.get()
        try:
            return child.run(step, request, limit_s), child.last_step_s
        finally:
            self._idle.put(child)


if __name__ == "__main__":
    run_service(Service.PACK, main, [*PARSING, *SEARCHING, *BUILDING])
