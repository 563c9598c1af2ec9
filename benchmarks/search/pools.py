"""A pool is one task's candidates, each with a careful timing."""

import itertools
import random
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path

import numpy as np
import tvm
from pydantic import BaseModel

from benchmarks import suite
from benchmarks.search import gpu_suite
from tunefleet.compiler import traces
from tunefleet.compiler.build import build_candidate
from tunefleet.compiler.cuda.limits import OverLimit
from tunefleet.compiler.ir import load_module
from tunefleet.compiler.patches.type_checks import skip_type_checks
from tunefleet.compiler.workloads import parse_workload
from tunefleet.core.conditions import Conditions, default_rtol
from tunefleet.core.hardware import Hardware
from tunefleet.core.libraries import Library, Usage
from tunefleet.protocol.spec import WorkloadSpec
from tunefleet.protocol.steps import BuildRequest, CudaBuild, ParsedFunction, ParseRequest
from tunefleet.search.choices import Candidate, Chooser, Decisions, Space
from tunefleet.search.cpu.space import DeviceSpace
from tunefleet.search.evolution import Evolution, point_of, with_estimate
from tunefleet.search.gpu.machine import Unfit
from tunefleet.search.gpu.space import GpuSpace
from tunefleet.search.messages import Observation, Point
from tunefleet.search.prior import Prior
from tunefleet.search.strategy import Knowledge, Learner
from tunefleet_workers.measure.messages import Setup
from tunefleet_workers.measure.runner.buffers import Buffers, Recipe, Reference
from tunefleet_workers.measure.runner.gpu.kernels import GpuBuffers, GpuKernel
from tunefleet_workers.measure.runner.timing import Kernel

_BY_THE_ESTIMATE, _AT_RANDOM, _BY_LEARNING = 18, 14, (14, 14)
_DRAWN_FOR_EACH = 12
"""A random candidate is the best of so many by the estimate, since most are hopeless."""
_ROUNDS_AND_MARGINS = (3, np.inf), (6, 1.4), (14, 1.1)
_STEADY = (1, np.inf), (2, 1.1)
"""A GPU's clock hardly drifts."""
_SAMPLE_S = 0.001
_SMALLEST_COLD_BYTES = 256 << 10


class Pool(BaseModel):
    name: str
    hardware: Hardware
    timed: list[tuple[Decisions, float]]
    usage: list[tuple[Usage, ...]] = []
    """For a GPU, that of each."""

    @property
    def kind(self) -> str:
        return self.name.partition("@")[0]

    @cached_property
    def observations(self) -> list[Observation]:
        """With today's features, so that a change to those needs no new timings."""
        space = _space(self.name, self.hardware.model_dump_json())
        found = ((space.candidate(Chooser.repeating(d)), d, s) for d, s in self.timed)
        return [Observation(_point(space, x), s) for x, d, s in found if x.decisions == d]


def read(path: Path) -> list[Pool]:
    return [*map(Pool.model_validate_json, path.read_text().splitlines())]


def collect(
    name: str,
    hardware: Hardware,
    prior: Prior,
    in_builders: Callable[..., Iterable[Library | None]] = map,
    turn: AbstractContextManager[object] = nullcontext(),  # noqa: B008
) -> Pool:
    """Its candidates are the estimate's favourites, random ones, and a search's later finds.

    The device is used only in its `turn`.
    """
    function, rng = _function(name, is_gpu := hardware.gpu is not None), random.Random(name)
    space = _space(name, hardware.model_dump_json())
    is_cold = not is_gpu and _is_cold(name)
    conditions = Conditions(constants=function.constants, cold_constants=is_cold)
    new_buffers, load = (GpuBuffers, GpuKernel) if is_gpu else (Buffers, Kernel)
    buffers = new_buffers(Setup(function.signature, conditions, None, None), Recipe())
    points, kernels, usage = list[Point](), list[Kernel](), list[tuple[Usage, ...]]()
    references, tolerance = list[Reference](), 2 * default_rtol(function.signature)

    def add(candidates: Iterator[Candidate], count: int) -> None:
        tried = [point.decisions for point in points]
        fresh = {x.key: x for x in itertools.islice(candidates, count) if x.decisions not in tried}
        jobs = [(name, hardware, _point(space, x).decisions) for x in fresh.values()]
        for candidate, library in zip(fresh.values(), [*in_builders(_build, jobs)], strict=True):
            if library is None:
                continue
            with turn:
                buffers.reset("output")
                (kernel := load(library, buffers)).run()
            if not references:
                references.append(Reference(Recipe(), buffers.outputs()))
            verdict = buffers.check(references[0])
            if verdict.relative_error is None or verdict.relative_error > tolerance:
                raise RuntimeError(f"{name} with {candidate.decisions}: {verdict.detail}")
            points.append(_point(space, candidate))
            kernels.append(kernel)
            usage.append(library.usage)

    def timed(plan: Sequence[tuple[int, float]]) -> list[float]:
        with turn:
            return _side_by_side(kernels, _STEADY if is_gpu else plan, rng)

    def searched(known: Knowledge) -> Iterator[Candidate]:
        return (each for each, _ in Evolution(space, known, Learner(known, rng), rng).picks())

    def drawn() -> Candidate:
        options = (space.candidate(Chooser(rng)) for _ in range(rng.randint(1, _DRAWN_FOR_EACH)))
        return min(options, key=lambda candidate: candidate.cycles)

    add(searched(Knowledge()), _BY_THE_ESTIMATE)
    add(iter(drawn, None), _AT_RANDOM)
    for count in _BY_LEARNING:
        seconds = timed(_ROUNDS_AND_MARGINS[:1])
        add(searched(Knowledge([*map(Observation, points, seconds)], prior=prior)), count)
    times = zip((point.decisions for point in points), timed(_ROUNDS_AND_MARGINS), strict=True)
    return Pool(name=name, hardware=hardware, timed=[*times], usage=usage * is_gpu)


def _is_cold(name: str) -> bool:
    """With every second seed, large weights come from memory, as they do in a large model."""
    function = _function(name, False)
    size = sum(function.signature.arguments[n].nbytes for n in function.constants)
    return size > _SMALLEST_COLD_BYTES and int(name.partition("@")[2]) % 2 == 1


def _side_by_side(
    kernels: Sequence[Kernel], plan: Sequence[tuple[int, float]], rng: random.Random
) -> list[float]:
    """In shuffled rounds, each scaled by its own pace. The slow ones drop out on the way."""
    samples: list[list[float]] = [[] for _ in kernels]
    seconds = [1.0] * len(kernels)
    for rounds, margin in plan:
        running = [n for n, own in enumerate(seconds) if own <= margin * min(seconds)]
        for _ in range(rounds):
            found = {n: kernels[n].sample(_SAMPLE_S) for n in rng.sample(running, len(running))}
            pace = statistics.median(found[n] / seconds[n] for n in found) if samples[0] else 1
            for n, own in found.items():
                samples[n].append(own / pace)
            seconds = [*map(statistics.median, samples)]
    return seconds


def _build(job: tuple[str, Hardware, Decisions]) -> Library | None:
    """None if it is too much for the GPU."""
    name, hardware, decisions = job
    space = _space(name, hardware.model_dump_json())
    function = _function(name, hardware.gpu is not None)
    cuda = CudaBuild("nvrtc", hardware.gpu.shared_bytes) if hardware.gpu else None
    try:
        trace = traces.encode(space.schedule(space.candidate(Chooser.repeating(decisions))).trace)
        request = BuildRequest(function.module_json, hardware.target, trace, function.constants)
        return build_candidate(replace(request, cuda=cuda))
    except (Unfit, OverLimit):
        return None


def _point(space: Space, candidate: Candidate) -> Point:
    return point_of(space, with_estimate(candidate))


@cache
def _function(name: str, is_gpu: bool) -> ParsedFunction:
    case = (gpu_suite if is_gpu else suite).case_of(name)
    constants = [case.function.params[n].name for n in case.constants]
    workload = WorkloadSpec(ir_json=tvm.ir.save_json(case.function), constants=constants)
    return parse_workload(ParseRequest(workload, name, None)).functions[0]


@cache
def _space(name: str, hardware_json: str) -> Space:
    skip_type_checks()
    hardware = Hardware.model_validate_json(hardware_json)
    function = _function(name, hardware.gpu is not None)
    module = load_module(function.module_json)
    return (GpuSpace if hardware.gpu else DeviceSpace)(module, hardware, function.constants)
