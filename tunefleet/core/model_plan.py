"""The ways to run a lowered model, and the choice of the fastest."""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel

from tunefleet.core.signatures import Argument

Layout = Literal["plain", "channels_last"]
"""`plain` is the model's own order of axes, which for an image is NCHW."""

WINOGRAD_WEIGHTS = 1
"""Their position among a convolution's inputs."""

_Held = frozenset[tuple[int, Layout]]

_PLAIN: Layout = "plain"
_STATES_KEPT = 256
_BUILT = {"choices", "trials", "guessed", "source_digest"}


class Implementation(BaseModel, frozen=True):
    kernel: str
    reads: tuple[Layout, ...]
    writes: Layout
    winograd_tile: int = 0
    """If set, the kernel takes its weights transformed for tiles of this size."""
    rounds: tuple[str, ...] = ()
    """The ONNX names of its product, if the kernel rounds the operands to bfloat16."""
    rounded_weights: tuple[int, ...] = ()
    """The places of the inputs that it takes rounded already."""


class Site(BaseModel, frozen=True):
    """One call of a fused operator. Tensors go by number."""

    inputs: tuple[int, ...]
    output: int
    implementations: tuple[Implementation, ...]
    needed_plain: bool = False
    """Whether something other than a site reads the output."""


class Plan(BaseModel, frozen=True):
    sites: tuple[Site, ...]
    layout_changes: dict[int, dict[Layout, str]]
    """By tensor, the kernel that gives it each layout. None is needed if both are alike."""
    other_calls: dict[str, int]
    """The tasks that count whatever is chosen."""
    guessed_s: dict[str, float]
    """Stands in for a kernel's time until it has been measured."""
    gains_from_bfloat16: bool = False
    written: tuple[str, ...] = ()
    """The kernels that have a writer, and no task."""

    @property
    def winograd_kernels(self) -> set[str]:
        return {o.kernel for site in self.sites for o in site.implementations if o.winograd_tile}

    def rounded_products(self, choices: Sequence[int]) -> frozenset[str]:
        chosen = (site.implementations[n] for site, n in zip(self.sites, choices, strict=True))
        return frozenset(name for one in chosen for name in one.rounds)


class Recipe(BaseModel, frozen=True):
    """All that a build of the model follows. Everything goes by kernel name, never by position."""

    choices: tuple[int, ...]
    """For each site, one of its implementations."""
    calls: dict[str, int]
    trials: dict[str, int]
    """The verified trial of each kernel that has one."""
    guessed: tuple[str, ...] = ()
    """The kernels that get the search's first guess, which is checked only within the model."""
    is_final: bool = False
    """Whether the search had ended when it was written."""
    shunned: tuple[str, ...] = ()
    """Kernels that a failed check cast doubt on. They keep their default schedules, or give way."""
    failures: tuple[str, ...] = ()
    """What was wrong with the libraries that this one is to make up for."""
    source_digest: str = ""
    """Of the tunefleet that wrote it."""

    def builds_the_same(self, other: "Recipe") -> bool:
        return self.model_dump(include=_BUILT) == other.model_dump(include=_BUILT)


class Draft(BaseModel, frozen=True):
    """A library that has yet to pass its check."""

    recipe: Recipe
    error: str | None = None
    suspects: tuple[str, ...] = ()
    """The kernels that may be behind the error. None if that is not known."""


class Landmark(BaseModel, frozen=True):
    """A place where a session shows one of the ONNX file's values, if it is being checked."""

    value: str
    layout: Layout
    kernels: tuple[str, ...]
    """Those that run between the last landmark and this one."""


class CompiledKernel(BaseModel, frozen=True, ser_json_bytes="base64", val_json_bytes="base64"):
    """A scheduled kernel, ready to be linked into any model that calls it."""

    symbol: str
    code: bytes
    """An object file. The kernel takes the `kept` inputs, the `packed` tensors and the output."""
    kept: tuple[int, ...]
    constants: tuple[int, ...] = ()
    packed: tuple[Argument, ...] = ()
    packer: bytes = b""
    """A library for the host that compiled it, which makes `packed` from the `constants`."""


@dataclass(frozen=True)
class Choice:
    implementations: tuple[int, ...] = ()
    kernels: tuple[str, ...] = ()
    seconds: float = 0.0

    @property
    def calls(self) -> dict[str, int]:
        return dict(Counter(self.kernels))


def choose(plan: Plan, measured_s: Mapping[str, float], avoided: Collection[str] = ()) -> Choice:
    """The least sum of kernels and layout changes.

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
                total = so_far.seconds + sum(seconds[k] for k in (option.kernel, *changes))
                kept = frozenset(e for e in produced | wanted if last_use.get(e[0], 0) > position)
                if total < (following[kept].seconds if kept in following else math.inf):
                    kernels = (*so_far.kernels, option.kernel, *changes)
                    following[kept] = Choice((*so_far.implementations, number), kernels, total)
        best = dict(sorted(following.items(), key=lambda item: item[1].seconds)[:_STATES_KEPT])
    return next(iter(best.values()))


def _contenders(
    site: Site, written: Collection[str], measured_s: Mapping[str, float], avoided: Collection[str]
) -> list[int]:
    """A written kernel beats any other, and a guess never beats a measurement."""
    allowed = [n for n, one in enumerate(site.implementations) if one.kernel not in avoided]
    for names in (written, measured_s):
        if found := [n for n in allowed if site.implementations[n].kernel in names]:
            return found
    return allowed
