"""What services know about a kernel and a device without loading TVM."""

import hashlib
import json
import math
import re
import statistics
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel

from tunefleet import dtypes
from tunefleet.errors import BadInput

TraceJson = list[Any]
"""`[instructions, decisions]`, as stock TVM writes a trace, in plain JSON values."""

EMPTY_TRACE: TraceJson = [[], []]

DEVICE_KINDS = ("cpu", "cuda")
PACK_ENTRY, PACKED_ENTRY = "pack", "main_packed"
WIDENED_ENTRY, SUBMITTED_ENTRY = "widened", "as_submitted"
"""The entries of a reference library for a task whose default cannot stand in for it."""

Outcome = Literal["ok", "build_error", "build_timeout", "run_error", "run_timeout", "wrong_result"]


def content_key(value: object) -> str:
    """A stable key for a JSON value, such as a trace."""
    text = json.dumps(value, sort_keys=True, separators=(",", ":"), check_circular=False)
    return hashlib.sha256(text.encode()).hexdigest()


class Argument(BaseModel, frozen=True):
    name: str
    shape: tuple[int, ...]
    dtype: str
    role: Literal["input", "output", "inout"]
    index_limit: int | None = None
    """Set where the function indexes another buffer with these values: that buffer's extent."""
    tolerance: float | None = None
    """Set for a plugin's type."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * dtypes.item_size(self.dtype)


class Signature(BaseModel, frozen=True):
    arguments: tuple[Argument, ...]
    flop_count: int

    @property
    def nbytes(self) -> int:
        return sum(argument.nbytes for argument in self.arguments)

    @property
    def shapes(self) -> str:
        return ",".join("x".join(map(str, argument.shape)) for argument in self.arguments)


class Library(NamedTuple):
    """A shared library. With packed tensors, it has `pack` and `main_packed` beside `main`."""

    content: bytes
    packed: tuple[Argument, ...] = ()


class Conditions(BaseModel, frozen=True):
    """What a task's trials run on. Results under other conditions are not comparable.

    Arguments go by position, because equal workloads may name them differently.
    """

    inputs_blob: str | None = None
    sample_names: dict[int, str] = {}
    ranges: dict[int, tuple[float, float]] = {}
    constants: tuple[int, ...] = ()
    flush_cache: bool = False
    cold_constants: bool = False
    """The constants are flushed from the caches before each run, as a large model's would be."""
    generator: str | None = None
    reference: str | None = None
    """The names under which the plugins supply these two."""
    params: dict[str, Any] = {}
    """The operator's, for that reference."""
    rival_of: int | None = None
    """The workload that defines the right result, if this is another implementation of it."""

    @property
    def has_outside_reference(self) -> bool:
        return self.reference is not None or self.rival_of is not None


class Tolerance(BaseModel, frozen=True):
    rtol: float
    atol: float = 0.0

    def accepts(self, relative_error: float | None, absolute_error: float | None) -> bool:
        if relative_error is None or absolute_error is None:
            return False
        return relative_error <= self.rtol or absolute_error <= self.atol


class Gpu(BaseModel, frozen=True):
    """What a GPU's driver reports, beyond its target."""

    capability: int
    """90 for compute capability 9.0."""
    shared_bytes: int
    """The most that one block may ask for. The target has the limit for static allocations."""
    resident_threads: int
    """Of one multiprocessor."""
    bytes_per_cycle: float
    """The memory's bandwidth."""


class Hardware(BaseModel, frozen=True):
    """A device class, as the measure worker that offers it sees it.

    A GPU's cores are its multiprocessors, its L1 is their shared memory, its registers are one
    thread's, and its architecture is its host's.
    """

    model: str
    architecture: str
    target: dict[str, Any]
    cores: int
    vector_bits: int
    vector_registers: int
    l1_bytes: int
    l2_bytes: int
    features: tuple[str, ...] = ()
    """Instructions that the search has schedules for, by their names in /proc/cpuinfo."""
    gpu: Gpu | None = None

    @property
    def kind(self) -> str:
        return "cpu" if self.gpu is None else "cuda"

    @property
    def class_name(self) -> str:
        """Unless its worker is given another."""
        return f"cpu-{self.model}-{self.cores}c" if self.gpu is None else f"cuda-{self.model}"

    @property
    def toolchain(self) -> str:
        """What a build worker must have."""
        return self.architecture if self.gpu is None else cuda_toolchain(self.architecture)


def cuda_toolchain(host_architecture: str) -> str:
    return "cuda" if host_architecture == "x86_64" else f"cuda-{host_architecture}"


def paired_ratio(samples_s: Sequence[float], anchor_samples_s: Sequence[float]) -> float | None:
    """A kernel's time over the anchor's, pair by pair, so that drift between the pairs cancels."""
    ratios = [own / anchor for own, anchor in zip(samples_s, anchor_samples_s, strict=False)]
    return statistics.median(ratios) if ratios else None


def check_class_name(name: str) -> str:
    """Returns it in lower case."""
    name = name.strip().lower()
    if name in DEVICE_KINDS or not re.fullmatch(r"[a-z0-9][a-z0-9._-]{0,99}", name):
        raise BadInput(
            f"'{name}' cannot name a class; use letters, digits, '.', '_' and '-', "
            "and more than just 'cpu' or 'cuda'"
        )
    return name
