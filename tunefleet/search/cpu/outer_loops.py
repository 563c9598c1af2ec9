"""The space for any other function, such as a scan: only its outer loops are shared out."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import s_tir, tirx

from tunefleet.compiler.independence import has_independent_turns
from tunefleet.compiler.ir import block_names, find_all
from tunefleet.compiler.patches import parallel_loops
from tunefleet.core.hardware import Hardware
from tunefleet.search import loops as rewrite
from tunefleet.search.analysis.blocks import Unrecognised
from tunefleet.search.choices import Candidate, Chooser, decide_stages, imbalance


class OuterLoopSpace:
    """Raises `Unrecognised` for a function with no loop that the cores could share."""

    name = "outer/1"

    def __init__(self, module: tvm.IRModule, hardware: Hardware) -> None:
        root, self._module, names = module["main"].body, module, block_names(module)
        body = root.block.body if isinstance(root, s_tir.SBlockRealize) else root
        nests = body.seq if isinstance(body, tirx.SeqStmt) else [body]
        self._stages = [stage for nest in nests if (stage := _stage_of(nest, names, hardware))]
        if not self._stages or hardware.cores < 2:
            raise Unrecognised

    def candidate(self, chooser: Chooser) -> Candidate:
        return decide_stages(self._stages, chooser, 0)

    def schedule(self, candidate: Candidate) -> s_tir.Schedule:
        schedule = s_tir.Schedule(self._module, seed=1, error_render_level="fast")
        for plan in candidate.plans:
            plan.apply(schedule)
        return schedule


@dataclass(frozen=True)
class _Nest:
    block: str
    """Any one inside it."""
    first: int
    extents: list[int]
    """Of the independent loops from the `first` on."""
    cores: int

    def decide(self, chooser: Chooser) -> "_Shared":
        return _Shared(self, chooser.choose("loops", range(len(self.extents) + 1)))


@dataclass(frozen=True)
class _Shared:
    nest: _Nest
    loops: int

    def describe(self) -> tuple[float, dict[str, float]]:
        nest = self.nest
        uneven = imbalance(math.prod(nest.extents[: self.loops]), nest.cores)
        return math.prod(nest.extents) * uneven + self.loops, {"loops": self.loops}

    def apply(self, schedule: s_tir.Schedule) -> None:
        if not self.loops:
            return
        loops = list(schedule.get_loops(schedule.get_sblock(self.nest.block)))
        shared = rewrite.fuse(schedule, loops[self.nest.first :][: self.loops])
        try:
            schedule.parallel(shared)
        except s_tir.ScheduleError:
            parallel_loops.mark(schedule, shared)


def _stage_of(nest: Any, names: list[str], hardware: Hardware) -> _Nest | None:
    loops = []
    while isinstance(nest, tirx.For) and nest.kind == tirx.ForKind.SERIAL and not nest.annotations:
        loops.append(nest)
        nest = nest.body
    # A schedule finds a loop through a block that no other block is around.
    outermost = [str(block.name_hint) for block in find_all(nest, s_tir.SBlock)[-1:]]
    if not outermost or names.count(outermost[0]) > 1:
        return None
    fits = [_is_fixed(loop) and has_independent_turns(loop) for loop in loops]
    if True not in fits:
        return None
    first = fits.index(True)
    count = len([*itertools.takewhile(bool, fits[first:])])
    extents = [int(loop.extent) for loop in loops[first : first + count]]
    return _Nest(outermost[0], first, extents, hardware.cores)


def _is_fixed(loop: Any) -> bool:
    return isinstance(loop.extent, tirx.IntImm) and getattr(loop.min, "value", None) == 0
