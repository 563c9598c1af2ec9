"""Schedules a function with ranges of sizes for a GPU, as its tasks were tuned.

Each task's decisions are made again for a twin whose sizes are odd primes, so that none counts on
a size being 1 or a multiple of anything. The twin's plans are then applied to the function itself.
"""

import itertools
import random
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial, reduce
from typing import Any

import tvm
from tvm import s_tir, tirx

from tunefleet.compiler import traces
from tunefleet.compiler.cuda import defaults, libraries
from tunefleet.compiler.cuda.pipelines.writer import pipelined
from tunefleet.compiler.ir import find_all
from tunefleet.compiler.libraries import compile_module
from tunefleet.compiler.signatures import bind_variables
from tunefleet.compiler.unscheduled import with_empty_sums
from tunefleet.compiler.workloads import entry_module
from tunefleet.protocol.steps import RangedBuild, RangedLibraryBuild, TunedSize
from tunefleet.ranged.functions import range_checks
from tunefleet.ranged.variants import first_guess
from tunefleet.search.choices import Candidate, Chooser, divisors
from tunefleet.search.gpu import products
from tunefleet.search.gpu.space import DIRECT, GpuSpace

_FOR_ANY_SIZE = {"chunks": 1, "banded": 0, "height": 1}
_COMPLETIONS = 40


def schedule_ranged(request: RangedBuild) -> str:
    """The scheduled module, in JSON."""
    return str(tvm.ir.save_json(tvm.IRModule({"main": _scheduled(request)})))


def build_library(request: RangedLibraryBuild) -> bytes:
    assert request.cuda is not None
    function, ranges = _scheduled(request.kernel), request.kernel.ranges
    buffers, sizes = [*function.params][: -len(ranges)], [*function.params][-len(ranges) :]
    body = tirx.stmt_seq(*range_checks(sizes, ranges), function.body)
    entry = entry_module(tirx.PrimFunc(buffers, body, function.ret_type, function.attrs))
    lower = partial(compile_module, entry, target := request.kernel.hardware.target, False)
    return libraries.build_library(lower, target, request.cuda, request.linker).content


def _scheduled(request: RangedBuild) -> Any:
    """With dlight's schedule, if no task's can be applied."""
    module, target = tvm.ir.load_json(request.module_json), request.hardware.target
    function, roots = module["main"], dict[tuple[int, ...], Any]()
    sizes = [*function.params][len(function.params) - len(request.ranges) :]
    for tuned in request.tuned:
        with suppress(Exception):
            defaults.require_lowering(variant := _variant(module, sizes, tuned, request), target)
            roots[tuned.sizes] = variant["main"].body.block
    if not roots:
        whole = tvm.IRModule({"main": with_empty_sums(function)})
        roots[()] = defaults.default_schedule(whole, target).mod["main"].body.block
    buffers = dict.fromkeys(buffer for root in roots.values() for buffer in root.alloc_buffers)
    bodies = {at: _without_empty_launches(root.body) for at, root in roots.items()}
    root = s_tir.SBlock([], [], [], "root", _nearest(sizes, bodies), None, [*buffers])
    return function.with_body(s_tir.SBlockRealize([], True, root))


def _variant(module: Any, sizes: list[Any], tuned: TunedSize, request: RangedBuild) -> Any:
    values = dict(zip(sizes, _odd_primes(tuned.sizes), strict=True))
    twin = GpuSpace(entry_module(bind_variables(module["main"], values)), request.hardware)
    candidate = _decided(_AnySize(twin, module), tuned.decisions)
    schedule = traces.replay(module, traces.encode(twin.outline.schedule.trace))
    pipelines = [work for plan in candidate.plans for work in getattr(plan, "works", ())]
    extents = [products.sizes_in(schedule, work) for work in pipelines]
    for plan in candidate.plans:
        plan.apply(schedule)
    return pipelined(schedule.mod, extents, dict(zip(sizes, request.ranges, strict=True)))


class _AnySize:
    """The part of a twin's space that holds for the function."""

    def __init__(self, twin: GpuSpace, module: tvm.IRModule) -> None:
        self.name, self.schedule, self._twin = twin.name, twin.schedule, twin
        blocks = find_all(module["main"].body, s_tir.SBlock)
        sums = [x for block in blocks for x in block.iter_vars if x.iter_type == x.CommReduce]
        rows_vary = not all(isinstance(axis.dom.extent, tirx.IntImm) for axis in sums)
        self._forced = _FOR_ANY_SIZE | ({"holds": 0} if rows_vary else {})

    def candidate(self, chooser: Chooser) -> Candidate:
        chooser.forced = self._forced
        return self._twin.candidate(chooser)


def _decided(space: _AnySize, decisions: Mapping[str, int] | None) -> Candidate:
    if decisions is None:
        return first_guess(space)
    kept, rng = dict(decisions), random.Random(0)
    # With a single row, the task was no matrix product and had no choice of ways.
    for name, value in decisions.items():
        stage, _, own = name.rpartition(".")
        if stage.count(".") == 1:
            kept = {f"{stage}.way": DIRECT, f"{stage}.{DIRECT}.{own}": value} | kept
    completed = (space.candidate(Chooser(rng, kept)) for _ in range(_COMPLETIONS))
    return min(completed, key=lambda candidate: candidate.cycles)


def _odd_primes(sizes: Sequence[int]) -> list[int]:
    """The nearest below each, if there is one. They differ, so that no two sizes seem one."""
    found: list[int] = []
    for size in sizes:
        tried = itertools.chain(range(size, 2, -1), itertools.count(3))
        found.append(next(n for n in tried if len(divisors(n)) == 2 and n not in found))
    return found


def _without_empty_launches(body: Any) -> Any:
    """CUDA refuses a grid of no blocks."""
    guarded = []
    for nest in body.seq if isinstance(body, tirx.SeqStmt) else [body]:
        bound = (loop for loop in find_all(nest, tirx.For) if loop.thread_binding is not None)
        grid = [loop.extent > 0 for loop in bound if "block" in loop.thread_binding.thread_tag]
        guarded.append(tirx.IfThenElse(tirx.all(tirx.const(True), *grid), nest, None))
    return tirx.stmt_seq(*guarded)


def _nearest(sizes: Sequence[Any], bodies: Mapping[tuple[int, ...], Any]) -> Any:
    """The variant whose sizes' product is nearest by ratio."""
    ordered = sorted(bodies, key=_product)
    work, chosen = _product([size.astype("float64") for size in sizes]), bodies[ordered[-1]]
    for smaller, larger in reversed([*itertools.pairwise(ordered)]):
        middle = tirx.const((_product(smaller) * _product(larger)) ** 0.5, "float64")
        chosen = tirx.IfThenElse(work < middle, bodies[smaller], chosen)
    return chosen


def _product(sizes: Sequence[Any]) -> Any:
    return reduce(lambda total, size: total * (size + 1), sizes, 1)
