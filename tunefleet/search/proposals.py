"""Proposes a task's next traces, from each space that has a share in it."""

import itertools
import math
import random
from dataclasses import replace
from functools import lru_cache
from typing import Literal, get_args

import tvm_ffi

from tunefleet.compiler import traces
from tunefleet.compiler.ir import block_names, load_module
from tunefleet.compiler.patches.type_checks import skip_type_checks
from tunefleet.core.hardware import Hardware
from tunefleet.core.keys import content_key
from tunefleet.search.analysis.blocks import Unrecognised
from tunefleet.search.choices import Candidate, Space, ceil_div
from tunefleet.search.cpu.outer_loops import OuterLoopSpace
from tunefleet.search.cpu.space import DeviceSpace
from tunefleet.search.evolution import Evolution, point_of, with_estimate
from tunefleet.search.gpu.space import GpuSpace
from tunefleet.search.messages import LocateRequest, Point, Proposal, SearchRequest
from tunefleet.search.prior import Prior
from tunefleet.search.rules.plugins import plugin_space
from tunefleet.search.rules.stock import StockSpace
from tunefleet.search.strategy import Knowledge, Learner

_REFUSALS_PER_PROPOSAL = 12
_FAILURES_TO_LEAVE_A_SPACE = 8
_TRIALS_TO_JUDGE_A_SPACE = 32
_CONTENDS_WITHIN = 1.25

_Kind = Literal["device", "plugins", "outer", "stock"]
_KINDS: tuple[_Kind, ...] = get_args(_Kind)
_Task = tuple[str, str, tuple[int, ...]]


class SpaceBroken(Exception):
    def __init__(self, what: str, cause: Exception) -> None:
        first_line = str(cause).strip().partition("\n")[0][:200]
        super().__init__(f"{what} ({type(cause).__name__}: {first_line})")


def propose(request: SearchRequest) -> list[Proposal]:
    """Up to `count` traces that were never tried. None at all means that there are no more.

    If a space breaks, or does not cover the function, the next one stands in and says why.
    """
    proposals: list[Proposal] = []
    known, broken, uncovered = set(request.known_traces), list[SpaceBroken](), None
    task = request.module_json, request.hardware.model_dump_json(), request.constants
    # After the shares, each space in turn makes up for what the others could not give.
    for kind, count in [*_shares(request, task), *((kind, request.count) for kind in _KINDS)]:
        try:
            if not (count := min(count, request.count - len(proposals))):
                continue
            if isinstance(space := _open(kind, *task), Unrecognised) and kind == "device":
                uncovered = f"tunefleet's own space does not cover it, as {space}"
            if space is None or isinstance(space, Unrecognised):
                continue
            pending = [*request.pending, *(p.point for p in proposals if p.point)]
            found = _search(space, replace(request, pending=pending), count, known)
            cause = str(broken[0]) if broken else None if kind == "plugins" else uncovered
            proposals += [replace(proposal, stands_in_for=cause) for proposal in found]
        except SpaceBroken as error:
            # Stock's rules cannot read some functions, such as one that scatters.
            if not (
                kind == "stock" and uncovered and isinstance(_open("outer", *task), OuterLoopSpace)
            ):
                broken.append(error)
    if broken and not proposals:
        raise broken[0]
    return proposals


def locate(request: LocateRequest) -> list[Point | None]:
    space = _open("stock", request.module_json, request.hardware.model_dump_json(), ())
    if not isinstance(space, StockSpace):
        return [None] * len(request.traces)
    found = map(space.locate, request.traces)
    return [point_of(space, with_estimate(each)) if each else None for each in found]


def _shares(request: SearchRequest, task: _Task) -> list[tuple[_Kind, int]]:
    """A part for the plugins' rules, and for stock's while an imported trace of theirs is good."""
    fastest_s: dict[str, float] = {}
    for observation in request.observations:
        if seconds := observation.latency_s:
            name = observation.point.space
            fastest_s[name] = min(seconds, fastest_s.get(name, seconds))
    leader_s = min(fastest_s.values(), default=math.inf)
    shares: list[tuple[_Kind, int]] = []
    if (space := _open("plugins", *task)) and not isinstance(space, Unrecognised):
        tried = sum(o.point.space == space.name for o in request.observations)
        contends = fastest_s.get(space.name, math.inf) <= _CONTENDS_WITHIN * leader_s
        parts = 2 if contends or tried < _TRIALS_TO_JUDGE_A_SPACE else 8
        shares.append(("plugins", ceil_div(request.count, parts)))
    if fastest_s.get(StockSpace.name, math.nan) <= _CONTENDS_WITHIN * leader_s:
        shares.append(("stock", request.count // (2 + 2 * len(shares))))
    return shares


@lru_cache(maxsize=128)
def _open(
    kind: _Kind, module_json: str, hardware_json: str, constants: tuple[int, ...]
) -> Space | Unrecognised | None:
    skip_type_checks()
    module, hardware = load_module(module_json), Hardware.model_validate_json(hardware_json)
    if kind == "plugins":
        return plugin_space(module, hardware)
    if not block_names(module):
        return None
    try:
        if kind == "stock":
            return StockSpace(module, hardware)
        if kind == "outer":
            is_needed = isinstance(
                _open("device", module_json, hardware_json, constants), Exception
            )
            return OuterLoopSpace(module, hardware) if is_needed and not hardware.gpu else None
        if hardware.gpu is not None:
            return GpuSpace(module, hardware, constants)
        return DeviceSpace(module, hardware, constants)
    except Unrecognised as refusal:
        return refusal
    except MemoryError:
        raise
    except Exception as error:
        # The cache keeps no exception, so the next search tries again.
        raise SpaceBroken(f"the {kind} space could not be opened", error) from error


def _search(space: Space, request: SearchRequest, count: int, taken: set[str]) -> list[Proposal]:
    """Adds the hashes of its traces to those that are `taken`."""
    known = _knowledge(request, space.name)
    has_results = any(o.latency_s for o in known.observations)
    if not has_results and len(known.observations) >= _FAILURES_TO_LEAVE_A_SPACE:
        return []
    rng = random.Random(f"{request.seed} {len(request.known_traces)}")
    strategy, module = Learner(known, rng), load_module(request.module_json)
    picks, proposals, refusal = Evolution(space, known, strategy, rng).picks(), [], None
    if request.parts > 1:
        picks = (pick for pick in picks if _part_of(pick[0], request.parts) == request.part)
    for candidate, score in itertools.islice(picks, count * _REFUSALS_PER_PROPOSAL):
        try:
            schedule = space.schedule(candidate)
        except Exception as error:
            refusal = error
            continue
        if tvm_ffi.structural_equal(schedule.mod, module):
            continue
        if (key := content_key(trace := traces.encode(schedule.trace))) not in taken:
            taken.add(key)
            predicted_s = math.exp(score) if strategy.predicts_seconds else None
            proposals.append(Proposal(trace, point_of(space, candidate), predicted_s, key=key))
        if len(proposals) == count:
            break
    is_new = not (proposals or known.observations or known.pending)
    if refusal and is_new and not isinstance(space, StockSpace):
        raise SpaceBroken(f"TVM refused every schedule of the space {space.name}", refusal)
    return proposals


def _part_of(candidate: Candidate, parts: int) -> int:
    decisions = [[name, int(value)] for name, value in candidate.key]
    return int(content_key(decisions), 16) % parts


def _knowledge(request: SearchRequest, space: str) -> Knowledge:
    own, *related = (
        [o for o in group if o.point.space == space]
        for group in (request.observations, *request.related)
    )
    prior = Prior.shipped(space, request.fleets_trees)
    return Knowledge(own, [p for p in request.pending if p.space == space], related, prior)
