"""The ways to run a lowered model, and what a build of it follows."""

import math
from collections.abc import Mapping, Sequence
from typing import Literal

from pydantic import BaseModel

from tunefleet.core.dtypes import Narrow
from tunefleet.core.signatures import Argument

Layout = Literal["plain", "channels_last"]
"""`plain` is the model's own order of axes, which for an image is NCHW."""

WEIGHTS = 1
"""Their position among the inputs of a convolution or a matmul."""


class Steps(BaseModel, frozen=True, ser_json_bytes="base64", val_json_bytes="base64"):
    """A product's input becomes `round(x * factor) + zero`, kept within a byte."""

    factors: bytes
    """A float32 for each channel."""
    zero: int


Rounded = Mapping[str, Steps | None]
"""By the ONNX name of each product that is rounded: its bytes, or None for bfloat16."""

_BUILT = {"choices", "trials", "guessed", "source_digest"}


class Implementation(BaseModel, frozen=True):
    kernel: str
    reads: tuple[Layout, ...]
    writes: Layout
    winograd_tile: int = 0
    """If set, the kernel takes its weights transformed for tiles of this size."""
    rounds: tuple[str, ...] = ()
    """The ONNX names of its product, if the kernel rounds the operands."""
    rounds_to: Narrow = "bf16"
    error: float = 0
    """What that alone does to the model's outputs, if the job limits it."""
    rounded_weights: tuple[int, ...] = ()
    """The places of the inputs that it takes in bfloat16."""
    own_constants: dict[int, int] = {}
    """By place, the tensors that it takes in place of the site's inputs, or after them."""


class Site(BaseModel, frozen=True):
    """One call of a fused operator. Tensors go by number."""

    inputs: tuple[int, ...]
    output: int
    implementations: tuple[Implementation, ...]
    needed_plain: bool = False
    """Whether something other than a site reads the output."""
    layer: str = ""
    """Its ONNX node, if that may be given fewer bits."""


class ErrorLimit(BaseModel, frozen=True):
    """On the norm of each output's error, over that output's norm. Samples go by number."""

    max_error: float
    seen: tuple[int, ...]
    """The user's samples that the steps and the errors come from."""
    held_out: tuple[int, ...]
    """Their others."""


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
    steps: dict[str, Steps] = {}
    """By the ONNX name of each product that may multiply bytes."""
    limit: ErrorLimit | None = None

    @property
    def winograd_kernels(self) -> set[str]:
        return {o.kernel for site in self.sites for o in site.implementations if o.winograd_tile}

    def chosen(self, choices: Sequence[int]) -> list[Implementation]:
        return [site.implementations[n] for site, n in zip(self.sites, choices, strict=True)]

    def rounded_products(self, choices: Sequence[int]) -> Rounded:
        return {
            name: self.steps[name] if one.rounds_to == "int8" else None
            for one in self.chosen(choices)
            for name in one.rounds
        }

    def expected_error(self, choices: Sequence[int]) -> float:
        """Different layers' errors are unrelated, so their squares add up."""
        return math.hypot(*(one.error for one in self.chosen(choices)))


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
    allowed_error: float | None = None
    """What the choices' errors were allowed to add up to, if a check has lowered that."""
    tightenings: int = 0
    """How often one has."""
    held_out_error: float | None = None
    """What its own check found."""

    def builds_the_same(self, other: "Recipe") -> bool:
        return self.model_dump(include=_BUILT) == other.model_dump(include=_BUILT)


class Draft(BaseModel, frozen=True):
    """A library that has yet to pass its check."""

    recipe: Recipe
    error: str | None = None
    suspects: tuple[str, ...] = ()
    """The kernels that may be behind the error. None if that is not known."""
    excess: float = 0
    """If all that is wrong is that it is over `max_error`, its error over that."""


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
