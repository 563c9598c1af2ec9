"""Races two kernels, in a child."""

import time
from dataclasses import replace

import tvm

from tunefleet.compiler.patches import custom_types
from tunefleet.compiler.patches.thread_pool import start_thread_pool
from tunefleet.compiler.signatures import read_signature
from tunefleet.core import tensors
from tunefleet.core.conditions import Conditions, default_rtol
from tunefleet.core.signatures import Signature
from tunefleet.errors import BadInput
from tunefleet.formats import stock_files
from tunefleet_workers.compare.messages import KernelRace, Rounds
from tunefleet_workers.measure.messages import Setup
from tunefleet_workers.measure.runner import contention, timing
from tunefleet_workers.measure.runner.buffers import Buffers, Recipe, Reference
from tunefleet_workers.measure.runner.gpu.kernels import GpuBuffers, GpuKernel

_HEATS, _ROUNDS_A_HEAT, _HEAT_S = 8, 8, 0.5
_SAMPLE_S = 0.004
_LARGEST_TO_COPY = 32 << 20
_BOTH_MAY_ROUND = 2


def race_kernels(race: KernelRace) -> Rounds:
    """Each heat has tensors of its own, since their pages can favour one kernel by a tenth."""
    if not race.on_gpu:
        start_thread_pool()
    signature = _signature_of(race)
    setups = [_setup(race, signature, conditions) for _, conditions in race.sides]
    new_buffers, load = (GpuBuffers, GpuKernel) if race.on_gpu else (Buffers, timing.Kernel)
    count = _HEATS if signature.nbytes <= _LARGEST_TO_COPY else 1
    # All at once, or the allocator would hand out the same pages again.
    placements = [new_buffers(setups[0], Recipe()) for _ in range(count)]
    times_s, others = list[tuple[float, float]](), contention.Contention()
    for heat in range(_HEATS):
        buffers = placements[heat % count]
        kernels = [
            load(library, buffers.under(setup.conditions))
            for (library, _), setup in zip(race.sides, setups, strict=True)
        ]
        if not heat:
            difference = _difference(kernels, buffers)
        times_s += _heat(kernels)
    agrees = difference is not None and difference <= _BOTH_MAY_ROUND * default_rtol(signature)
    is_busy = not race.on_gpu and others.share() > contention.BUSY_ABOVE
    return Rounds(times_s, difference, agrees, is_busy)


def _signature_of(race: KernelRace) -> Signature:
    wanted, found = [(each.shape, each.dtype) for each in race.arguments], []
    for workload in stock_files.read(race.workloads, b""):
        module = tvm.ir.load_json(custom_types.with_widths(workload.module_json))
        signature = read_signature(module, "its function")
        if wanted == [(each.shape, each.dtype) for each in signature.arguments]:
            found.append(signature)
    if not found:
        raise BadInput(f"{stock_files.WORKLOADS} lacks its function; export its job again")
    # Where several have these arguments, its indices must suit them all.
    arguments = []
    for own, *theirs in zip(race.arguments, *(each.arguments for each in found), strict=True):
        limit = min((each.index_limit for each in theirs if each.index_limit), default=None)
        arguments.append(theirs[0].model_copy(update={"name": own.name, "index_limit": limit}))
    return Signature(arguments=tuple(arguments), flop_count=max(each.flop_count for each in found))


def _setup(race: KernelRace, signature: Signature, conditions: Conditions) -> Setup:
    arrays = tensors.read_samples(race.samples, "--inputs") if race.samples else {}
    names = tensors.match_samples(signature, arrays, "--inputs")
    if conditions.sample_names.keys() - names.keys():
        raise BadInput("it was tuned on sample inputs; give those as --inputs")
    setup = Setup(signature, conditions, race.samples, None, on_gpu=race.on_gpu)
    return replace(setup, conditions=conditions.model_copy(update={"sample_names": names}))


def _difference(kernels: list[timing.Kernel], buffers: Buffers) -> float | None:
    first, second = kernels
    buffers.reset("output", "inout")
    first.run()
    reference = Reference(Recipe(), buffers.outputs())
    buffers.reset("output", "inout")
    second.run()
    return buffers.check(reference).relative_error


def _heat(kernels: list[timing.Kernel]) -> list[tuple[float, float]]:
    """Each goes first in every second round."""
    for kernel in kernels:
        kernel.run()
        kernel.sample(_SAMPLE_S)
    (first, second), rounds, deadline = (
        kernels,
        list[tuple[float, float]](),
        time.monotonic() + _HEAT_S,
    )
    while len(rounds) < (_ROUNDS_A_HEAT if time.monotonic() < deadline else 2):
        times_s = [kernel.sample(_SAMPLE_S) for kernel in (first, second, second, first)]
        rounds += [(times_s[0], times_s[1]), (times_s[3], times_s[2])]
    return rounds
