"""What the devices of one class are like."""

import re
from typing import Any

from pydantic import BaseModel

from tunefleet.errors import BadInput

DEVICE_KINDS = ("cpu", "cuda")
BYTE_DOT, BFLOAT16_DOT, NEON_DOT = "avx512_vnni", "avx512_bf16", "asimddp"
EMULATED = "emulated"
AMPERE = 80
"""The first compute capability with asynchronous copies, and tensor cores for bfloat16."""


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
    isas: tuple[str, ...] = ()
    """The instruction sets that a job may restrict it to."""
    gpu: Gpu | None = None

    @property
    def kind(self) -> str:
        return "cpu" if self.gpu is None else "cuda"

    @property
    def is_emulated(self) -> bool:
        """Its kernels can be verified, but their times say nothing of any real device."""
        return self.model.startswith(EMULATED)

    @property
    def multiplies_bfloat16(self) -> bool:
        return self.gpu.capability >= AMPERE if self.gpu else BFLOAT16_DOT in self.features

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


def check_class_name(name: str) -> str:
    """Returns it in lower case."""
    name = name.strip().lower()
    if name in DEVICE_KINDS or not re.fullmatch(r"[a-z0-9][a-z0-9._-]{0,99}", name):
        raise BadInput(
            f"'{name}' cannot name a class; use letters, digits, '.', '_' and '-', "
            "and more than just 'cpu' or 'cuda'"
        )
    return name
