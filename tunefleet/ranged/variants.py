"""Turns the sizes at which a function was tuned into the variants that one kernel chooses from."""

import random
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tunefleet.compiler.signatures import bind_variables
from tunefleet.compiler.workloads import entry_module
from tunefleet.core.hardware import Hardware
from tunefleet.protocol.steps import TunedSize
from tunefleet.ranged.indices import Index
from tunefleet.ranged.planning import Planner
from tunefleet.ranged.program import Block, Program, Tensor
from tunefleet.ranged.stages import Rows, Variant
from tunefleet.search.analysis.blocks import Unrecognised
from tunefleet.search.choices import Candidate, Chooser, Space
from tunefleet.search.cpu.space import DeviceSpace
from tunefleet.search.evolution import with_estimate
from tunefleet.search.prior import Prior

_SAMPLES, _CLIMBS, _MOST_STEPS = 80, 2, 6
_CLOSE = 1.1
_LAYOUT_DECISIONS = ("sketch", "vector_axis", "width", "dot")


@dataclass(frozen=True)
class Tuning:
    """A function with what was tuned for it."""

    function: Any
    sizes: Sequence[Any]
    """The function's variables."""
    hardware: Hardware
    constants: tuple[int, ...]
    tuned: Sequence[TunedSize]


@dataclass(frozen=True)
class Variants:
    program: Program
    """Without the blocks that run ahead of time."""
    ahead: tuple[Block, ...]
    """Those that depend only on constants, and whose results are kept."""
    by_tuned: dict[int, Variant]
    """By position in `tuned`. One that cannot share the first one's constants is left out."""


def find_variants(program: Program, tuning: Tuning) -> Variants:
    constants = {program.parameters[position] for position in tuning.constants}
    constants = {tensor for tensor in constants if _is_static(tensor.shape)}
    usual = {size: Index.of((size.low + size.high + 1) // 2) for size in program.sizes}
    base = Planner(program, tuning.hardware, usual, constants, tuning.hardware.cores)
    ahead, leader, found = tuple[Block, ...](), dict[str, int](), dict[int, Variant]()
    for position, tuned in enumerate(tuning.tuned):
        sizes = dict(zip(program.sizes, map(Index.of, tuned.sizes), strict=True))
        if (space := _space_at(program, tuning, sizes)) is None:
            continue
        given = tuned.decisions
        best = first_guess(space) if given is None else space.candidate(Chooser.repeating(given))
        if not found:
            ahead = _ahead_in(replace(base, sizes=sizes).variant(best.plans), program, constants)
            left = replace(program, blocks=tuple(b for b in program.blocks if b not in ahead))
            base = replace(base, program=left, constants=constants | {b.output for b in ahead})
            leader = {n: v for n, v in best.decisions.items() if n.endswith(_LAYOUT_DECISIONS)}
        planner, first = replace(base, sizes=sizes), next(iter(found.values()), None)
        variant = planner.variant(best.plans)
        if first and variant.layouts != first.layouts:
            refitted = space.candidate(Chooser.repeating(best.decisions | leader))
            variant = planner.variant(refitted.plans)
        if not first or variant.layouts == first.layouts:
            found[position] = variant
    return Variants(base.program, ahead, found or {0: base.untuned()})


def first_guess(space: Space) -> Candidate:
    """Like the search's, but from fewer candidates. It climbs by the estimate, which is smooth."""
    rng = random.Random(0)
    samples = {each.key: each for each in (space.candidate(Chooser(rng)) for _ in range(_SAMPLES))}

    def cycles(candidate: Candidate) -> float:
        return candidate.cycles

    def steps(parent: Candidate) -> Iterator[Candidate]:
        for name, options in parent.options.items():
            for option in set(options) - {parent.decisions[name]}:
                yield space.candidate(Chooser(rng, parent.decisions | {name: option}))

    def climb(best: Candidate) -> Candidate:
        for _ in range(_MOST_STEPS):
            if (better := min([best, *steps(best)], key=cycles)) is best:
                break
            best = better
        return best

    tops = [*map(climb, sorted(samples.values(), key=cycles)[:_CLIMBS])]
    around = [with_estimate(each) for top in tops for each in (top, *steps(top))]
    close = [each for each in around if each.cycles <= _CLOSE * min(map(cycles, tops))]
    return close[Prior.shipped(space.name).log_cycles([each.features for each in close]).argmin()]


def fixed_blocks(program: Program, constants: Collection[Tensor]) -> list[Block]:
    """Those that depend on neither the sizes nor the other inputs."""
    known, found = set(constants), []
    for block in program.blocks:
        if (
            not program.is_parameter(block.output)
            and _is_static(block.extents)
            and block.value.variables.isdisjoint(program.sizes)
            and all(load.tensor in known for load in block.loads())
        ):
            known.add(block.output)
            found.append(block)
    return found


def _ahead_in(variant: Variant, program: Program, constants: set[Tensor]) -> tuple[Block, ...]:
    stored = {b for stage in variant.stages if isinstance(stage, Rows) for b in stage.blocks}
    fixed = fixed_blocks(program, constants) if constants else []
    return tuple(block for block in fixed if block in stored or block.combiner)


def _is_static(shape: Sequence[Index]) -> bool:
    return all(size.number for size in shape)


def _space_at(program: Program, tuning: Tuning, sizes: dict[Any, Index]) -> DeviceSpace | None:
    extents = (extent for block in program.blocks for extent in block.extents)
    if not all(extent.substitute(sizes).high for extent in extents):
        return None
    values = {
        variable: size.high for variable, size in zip(tuning.sizes, sizes.values(), strict=True)
    }
    twin = entry_module(bind_variables(tuning.function, values))
    constants = [list(program.parameters).index(position) for position in tuning.constants]
    try:
        return DeviceSpace(twin, tuning.hardware, constants)
    except Unrecognised:
        return None
