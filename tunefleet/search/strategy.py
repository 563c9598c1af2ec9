"""Chooses a task's next trials: evolution for breadth, then single steps around the leaders."""

import itertools
import math
import random
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import lru_cache
from typing import Literal, get_args

import numpy as np
import tvm_ffi

from tunefleet.compiler import traces
from tunefleet.compiler.ir import block_names, load_module
from tunefleet.compiler.patches.type_checks import skip_type_checks
from tunefleet.core.hardware import Hardware
from tunefleet.core.keys import content_key
from tunefleet.core.traces import TraceJson
from tunefleet.search.analysis.blocks import Unrecognised
from tunefleet.search.choices import Candidate, Chooser, Decisions, Space, ceil_div, decisions_key
from tunefleet.search.cost_model import ESTIMATE, CostModel
from tunefleet.search.cpu.space import DeviceSpace
from tunefleet.search.gpu.space import GpuSpace
from tunefleet.search.messages import LocateRequest, Point, Proposal, SearchRequest
from tunefleet.search.rules.plugins import plugin_space
from tunefleet.search.rules.stock import StockSpace

_SAMPLES = 300
_GENERATIONS = 3
_PARENTS = 32
_OFFSPRING = 200
_LEADERS = 3
_REFITS_PER_NEIGHBOUR = 2
_SHORTLIST = 256
_REFUSALS_PER_PROPOSAL = 12
_FAILURES_TO_LEAVE_A_SPACE = 8
_TRIALS_TO_JUDGE_A_SPACE = 32
_CONTENDS_WITHIN = 1.25

_Kind = Literal["device", "plugins", "stock"]
_KINDS: tuple[_Kind, ...] = get_args(_Kind)
_Task = tuple[str, str, tuple[int, ...]]


class SpaceBroken(Exception):
    def __init__(self, what: str, cause: Exception) -> None:
        first_line = str(cause).strip().partition("\n")[0][:200]
        super().__init__(f"{what} ({type(cause).__name__}: {first_line})")


def propose(request: SearchRequest) -> list[Proposal]:
    """Up to `count` traces that were never tried. None at all means that there are no more.

    If a space breaks, the next one stands in, and its proposals say why.
    """
    proposals: list[Proposal] = []
    known, broken = set(request.known_traces), list[SpaceBroken]()
    task = request.module_json, request.hardware.model_dump_json(), request.constants
    # After the shares, each space in turn makes up for what the others could not give.
    for kind, count in [*_shares(request, task), *((kind, request.count) for kind in _KINDS)]:
        try:
            if (count := min(count, request.count - len(proposals))) and (
                space := _open(kind, *task)
            ):
                pending = [*request.pending, *(p.point for p in proposals if p.point)]
                found = _Search(space, replace(request, pending=pending)).propose(count, known)
                proposals += [
                    replace(p, stands_in_for=str(broken[0])) if broken else p for p in found
                ]
        except SpaceBroken as error:
            broken.append(error)
    if broken and not proposals:
        raise broken[0]
    return proposals


def locate(request: LocateRequest) -> list[Point | None]:
    space = _open("stock", request.module_json, request.hardware.model_dump_json(), ())
    if not isinstance(space, StockSpace):
        return [None] * len(request.traces)
    found = map(space.locate, request.traces)
    return [_point(space, _with_estimate(each)) if each else None for each in found]


def _shares(request: SearchRequest, task: _Task) -> list[tuple[_Kind, int]]:
    """A part for the plugins' rules, and for stock's while an imported trace of theirs is good."""
    fastest_s: dict[str, float] = {}
    for observation in request.observations:
        if seconds := observation.latency_s:
            name = observation.point.space
            fastest_s[name] = min(seconds, fastest_s.get(name, seconds))
    leader_s = min(fastest_s.values(), default=math.inf)
    shares: list[tuple[_Kind, int]] = []
    if space := _open("plugins", *task):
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
) -> Space | None:
    skip_type_checks()
    module, hardware = load_module(module_json), Hardware.model_validate_json(hardware_json)
    if kind == "plugins":
        return plugin_space(module, hardware)
    if not block_names(module):
        return None
    try:
        if kind == "stock":
            return StockSpace(module, hardware)
        if hardware.gpu is not None:
            return GpuSpace(module, hardware)
        return DeviceSpace(module, hardware, constants)
    except Unrecognised:
        return None
    except MemoryError:
        raise
    except Exception as error:
        # The cache keeps no exception, so the next search tries again.
        raise SpaceBroken(f"the {kind} space could not be opened", error) from error


def _with_estimate(candidate: Candidate) -> Candidate:
    candidate.features[ESTIMATE] = math.log(max(candidate.cycles, 1))
    return candidate


def _point(space: Space, candidate: Candidate) -> Point:
    """In plain numbers: unpickling one of a space's enums would import TVM into the scheduler."""
    decisions = {name: int(value) for name, value in candidate.decisions.items()}
    features = {name: round(float(value), 4) for name, value in candidate.features.items()}
    return Point(space.name, decisions, features)


class _Search:
    def __init__(self, space: Space, request: SearchRequest) -> None:
        self._space = space
        self._module = load_module(request.module_json)
        self._rng = random.Random(f"{request.seed} {len(request.known_traces)}")
        self._observations = [o for o in request.observations if o.point.space == space.name]
        self._pending = [point for point in request.pending if point.space == space.name]
        self._related = [
            [o for o in group if o.point.space == space.name] for group in request.related
        ]
        self._model = CostModel(self._observations, request.seed, self._related)
        points = [*self._pending, *(o.point for o in self._observations)]
        self._tried = {decisions_key(point.decisions) for point in points}
        self._scores: dict[tuple[tuple[str, int], ...], float] = {}
        self._pool: list[Candidate] = []
        self._refusal: Exception | None = None

    def propose(self, count: int, known: set[str]) -> list[Proposal]:
        measured = [o for o in self._observations if o.latency_s is not None]
        if not measured and len(self._observations) >= _FAILURES_TO_LEAVE_A_SPACE:
            return []
        measured.sort(key=lambda observation: observation.latency_s or 0)
        leaders = [self._candidate(o.point.decisions) for o in measured[:_LEADERS]]
        nearby = self._add(step for leader in leaders for step in self._single_steps(leader))
        winners = (o for group in self._related for o in group[:_REFITS_PER_NEIGHBOUR])
        refitted = self._add(self._candidate(o.point.decisions) for o in winners if not measured)
        self._evolve([*leaders, *refitted])

        proposals: list[Proposal] = []
        for candidate in itertools.islice(
            self._picks(refitted, nearby), count * _REFUSALS_PER_PROPOSAL
        ):
            trace = self._trace_of(candidate)
            if trace is not None and (key := content_key(trace)) not in known:
                known.add(key)
                point = _point(self._space, candidate)
                predicted_s = math.exp(self._scores[candidate.key]) if self._model.trained else None
                proposals.append(Proposal(trace, point, predicted_s, key=key))
            if len(proposals) == count:
                break
        is_stocks = isinstance(self._space, StockSpace)
        if self._refusal and not (proposals or self._tried or is_stocks):
            raise SpaceBroken(
                f"TVM refused every schedule of the space {self._space.name}", self._refusal
            )
        return proposals

    def _trace_of(self, candidate: Candidate) -> TraceJson | None:
        """None if TVM refuses it, or if it leaves the function as it is."""
        try:
            schedule = self._space.schedule(candidate)
        except Exception as error:
            self._refusal = error
            return None
        is_default = tvm_ffi.structural_equal(schedule.mod, self._module)
        return None if is_default else traces.encode(schedule.trace)

    def _candidate(self, kept: Decisions | None = None) -> Candidate:
        return _with_estimate(self._space.candidate(Chooser(self._rng, kept)))

    def _single_steps(self, parent: Candidate) -> Iterator[Candidate]:
        for name, options in parent.options.items():
            for option in options:
                if option != parent.decisions[name]:
                    yield self._candidate(parent.decisions | {name: option})

    def _mutant(self, parent: Candidate) -> Candidate:
        names = list(parent.decisions)
        changed = self._rng.sample(names, min(len(names), self._rng.choice((1, 1, 2, 3))))
        return self._candidate({n: v for n, v in parent.decisions.items() if n not in changed})

    def _evolve(self, leaders: list[Candidate]) -> None:
        self._add(self._candidate() for _ in range(_SAMPLES))
        for _ in range(_GENERATIONS):
            if parents := [*leaders, *self._ranked(self._pool)[:_PARENTS]]:
                self._add(self._mutant(self._rng.choice(parents)) for _ in range(_OFFSPRING))

    def _add(self, candidates: Iterable[Candidate]) -> list[Candidate]:
        """Score the candidates that are new, and add them to the pool."""
        fresh = {
            candidate.key: candidate
            for candidate in candidates
            if candidate.key not in self._tried and candidate.key not in self._scores
        }
        scores = self._model.predict([candidate.features for candidate in fresh.values()])
        self._scores.update(zip(fresh, scores.tolist(), strict=True))
        self._pool += fresh.values()
        return list(fresh.values())

    def _ranked(self, candidates: list[Candidate]) -> list[Candidate]:
        return sorted(candidates, key=lambda candidate: self._scores[candidate.key])

    def _picks(self, refitted: list[Candidate], nearby: list[Candidate]) -> Iterator[Candidate]:
        """Candidates in the order to try them, drawn in turn from each way of choosing."""
        ranked = self._ranked(self._pool)
        varied, steps = self._varied(ranked[:_SHORTLIST]), iter(self._ranked(nearby))
        promising = ranked[: max(_SHORTLIST, len(ranked) // 4)]
        lucky = iter(self._rng.sample(promising, len(promising)))
        turns = (varied, steps, varied, steps, varied, steps, varied, lucky)
        drawn = (next(source, None) for _ in range(_SHORTLIST) for source in turns)
        seen = set()
        for candidate in itertools.chain(self._ranked(refitted), drawn, ranked):
            if candidate is not None and candidate.key not in seen:
                seen.add(candidate.key)
                yield candidate

    def _varied(self, shortlist: list[Candidate]) -> Iterator[Candidate]:
        """The best first, but each pick counts against those like it: they would teach little."""
        penalty = 0.1 if self._model.trained else 0.4
        scores = np.array([self._scores[candidate.key] for candidate in shortlist])
        names = list({name for candidate in shortlist for name in candidate.decisions})
        table = np.array([_in_order(candidate.decisions, names) for candidate in shortlist])
        likeness = np.zeros(len(shortlist))
        picked = [point.decisions for point in self._pending]
        for _ in shortlist:
            for decisions in picked:
                shared = (table == _in_order(decisions, names)).sum(axis=1)
                likeness = np.maximum(likeness, shared / max(1, len(decisions)))
            best = int(np.argmin(scores + penalty * likeness))
            scores[best] = math.inf
            picked = [shortlist[best].decisions]
            yield shortlist[best]


def _in_order(decisions: Decisions, names: list[str]) -> list[float]:
    """One that was not made equals no other."""
    return [decisions.get(name, math.nan) for name in names]
