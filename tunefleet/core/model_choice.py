"""Chooses an implementation for each of a plan's sites."""

import math
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import partial

from tunefleet.core.model_plan import Implementation, Layout, Plan, Site

_Held = frozenset[tuple[int, Layout]]

_PLAIN: Layout = "plain"
_STATES_KEPT = 256
_FIRST_SHARE = 0.9
"""Of `max_error`. The rest is for the samples that the choice does not see."""
_GAINS = {"bf16": 2, "int8": 4}
_OCTAVES, _BISECTIONS = 16.0, 10


@dataclass(frozen=True)
class Choice:
    implementations: tuple[int, ...] = ()
    kernels: tuple[str, ...] = ()
    seconds: float = 0.0

    @property
    def calls(self) -> dict[str, int]:
        return dict(Counter(self.kernels))


def choose(
    plan: Plan,
    measured_s: Mapping[str, float],
    avoided: Collection[str] = (),
    allowed_error: float | None = None,
) -> Choice:
    """The fastest whose expected error is allowed, as nearly as one price for errors finds it."""
    fastest = partial(_cheapest, plan, measured_s, avoided)
    best = fastest(0)
    if plan.limit is None:
        return best
    allowed = _FIRST_SHARE * plan.limit.max_error if allowed_error is None else allowed_error
    if plan.expected_error(best.implementations) <= allowed:
        return best
    # The whole model's time for all that is allowed, give or take many powers of two.
    unit, low, high = best.seconds / (allowed or 1) ** 2, -_OCTAVES, _OCTAVES
    best = fastest(math.inf)
    for _ in range(_BISECTIONS if allowed else 0):
        found = fastest(unit * 2 ** (middle := (low + high) / 2))
        if plan.expected_error(found.implementations) <= allowed:
            best, high = found, middle
        else:
            low = middle
    return best


def _cheapest(
    plan: Plan, measured_s: Mapping[str, float], avoided: Collection[str], price_s: float
) -> Choice:
    """The least sum of kernels, layout changes and squared errors at this price.

    Site by site, it keeps the best way to each combination of layouts of the tensors still needed.
    """
    seconds = plan.guessed_s | dict(measured_s)
    last_use = {tensor: n for n, site in enumerate(plan.sites) for tensor in site.inputs}
    made = {site.output for site in plan.sites}
    others = tuple(Counter(plan.other_calls).elements())
    best: dict[_Held, Choice] = {frozenset(): Choice((), others, sum(seconds[k] for k in others))}
    for position, site in enumerate(plan.sites):
        following: dict[_Held, Choice] = {}
        for held, so_far in best.items():
            at_hand = held | {(t, _PLAIN) for t in site.inputs if t not in made}
            for number in _contenders(site, plan.written, measured_s, avoided):
                option = site.implementations[number]
                produced = at_hand | {(site.output, option.writes)}
                wanted = set(zip(site.inputs, option.reads, strict=True))
                wanted |= {(site.output, _PLAIN)} if site.needed_plain else set()
                changes = [
                    plan.layout_changes[tensor][layout]
                    for tensor, layout in sorted(wanted - produced)
                    if tensor in plan.layout_changes
                ]
                total = so_far.seconds + _seconds_of(option, site, plan.written, seconds)
                total += sum(seconds[k] for k in changes)
                total += option.error and price_s * option.error**2
                kept = frozenset(e for e in produced | wanted if last_use.get(e[0], 0) > position)
                if total < (following[kept].seconds if kept in following else math.inf):
                    kernels = (*so_far.kernels, option.kernel, *changes)
                    following[kept] = Choice((*so_far.implementations, number), kernels, total)
        best = dict(sorted(following.items(), key=lambda item: item[1].seconds)[:_STATES_KEPT])
    return next(iter(best.values()))


def _seconds_of(
    option: Implementation, site: Site, written: Collection[str], seconds: Mapping[str, float]
) -> float:
    """A written kernel is not timed. With fewer bits, it gains what its instruction does."""
    if not (option.error and option.kernel in written):
        return seconds[option.kernel]
    plain = (one for one in site.implementations if not (one.error or one.winograd_tile))
    return min(seconds[one.kernel] for one in plain) / _GAINS[option.rounds_to]


def _contenders(
    site: Site, written: Collection[str], measured_s: Mapping[str, float], avoided: Collection[str]
) -> list[int]:
    """A written kernel beats any other, and a guess never beats a measurement."""

    def best_known(numbers: list[int]) -> list[int]:
        for names in (written, measured_s):
            if found := [n for n in numbers if site.implementations[n].kernel in names]:
                return found
        return numbers

    allowed = [n for n, one in enumerate(site.implementations) if one.kernel not in avoided]
    found, exact = best_known(allowed), [n for n in allowed if not site.implementations[n].error]
    # Whatever has been measured, there must be a way to make no error.
    return found if {*found} & {*exact} else [*found, *best_known(exact)]
