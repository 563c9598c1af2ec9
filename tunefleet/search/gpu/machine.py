"""A rough model of a GPU, which ranks candidates until the cost model knows better."""

from collections.abc import Collection
from dataclasses import dataclass

from tunefleet.core.hardware import Gpu, Hardware
from tunefleet.search.choices import ceil_div

WARP = 32
SCHEDULERS = 4
"""Each issues one warp's instruction a cycle."""
SHARED_BYTES_PER_CYCLE = 128
MEMORY_LATENCY = 500
WIDEST_LOAD_BYTES = 16
LAUNCH_CYCLES = 2500

_BLOCK_START_CYCLES = 60
_REGISTER_FILE = 1 << 16
_RESIDENT_BLOCKS = 16
_L2_BYTES_PER_CYCLE = 44
"""To one multiprocessor."""
_UNFIT = 1000.0
_HALF_RATE = (75, 80)
_RESERVED_SHARED_BYTES = 1024
"""For each block."""
_REGISTERS_AT_ONCE = 8


class Unfit(Exception):
    """The GPU could not run the kernel, or it would spill its registers."""


def gpu_of(hardware: Hardware) -> Gpu:
    if hardware.gpu is None:
        raise ValueError(f"{hardware.model} is no GPU")
    return hardware.gpu


def powers_of_two(low: int, high: int) -> list[int]:
    """Never empty: it has `low` at least."""
    return [low, *(1 << n for n in range(low.bit_length(), high.bit_length()))]


def covering(extent: int) -> int:
    """The least power of two that is not less."""
    return 1 << (extent - 1).bit_length()


def float_units(hardware: Hardware) -> int:
    """Of one multiprocessor."""
    return 64 if gpu_of(hardware).capability in _HALF_RATE else 128


def registers_for(hardware: Hardware, threads: int) -> int:
    """The most that each can have, if so many share a multiprocessor."""
    warps = ceil_div(threads, WARP * SCHEDULERS) * SCHEDULERS
    share = _REGISTER_FILE // (warps * WARP) // _REGISTERS_AT_ONCE * _REGISTERS_AT_ONCE
    return min(hardware.vector_registers, share)


def resident_blocks(hardware: Hardware, threads: int, registers: int, shared_bytes: int) -> int:
    warps = ceil_div(threads, WARP)
    allotted = ceil_div(registers, _REGISTERS_AT_ONCE) * _REGISTERS_AT_ONCE * WARP
    return min(
        _RESIDENT_BLOCKS,
        gpu_of(hardware).resident_threads // (warps * WARP),
        _REGISTER_FILE // SCHEDULERS // allotted * SCHEDULERS // warps,
        hardware.l1_bytes // (shared_bytes + _RESERVED_SHARED_BYTES),
    )


def overlapped(limits: Collection[float]) -> float:
    """Units work at the same time, but never wholly."""
    return 0.8 * max(limits) + 0.2 * sum(limits)


@dataclass(frozen=True)
class Kernel:
    hardware: Hardware
    blocks: int
    threads: int
    registers: int
    busy_cycles: float
    """How long one block keeps a multiprocessor's busiest unit at work."""
    stalled_cycles: float
    """How long one block waits, which other blocks can use."""
    loaded_bytes: float
    """By one block, from beyond its multiprocessor."""
    distinct_bytes: int
    static_shared_bytes: int = 0
    dynamic_shared_bytes: int = 0

    @property
    def fits(self) -> bool:
        target = self.hardware.target
        return bool(
            self.threads <= target["max_threads_per_block"]
            and self.registers <= registers_for(self.hardware, self.threads)
            and self.static_shared_bytes <= target["max_shared_memory_per_block"]
            and self.dynamic_shared_bytes <= gpu_of(self.hardware).shared_bytes
        )

    def require_fit(self) -> None:
        if not self.fits:
            raise Unfit

    def describe(self) -> tuple[float, dict[str, float]]:
        hardware, gpu = self.hardware, gpu_of(self.hardware)
        warps = ceil_div(self.threads, WARP)
        shared = self.static_shared_bytes + self.dynamic_shared_bytes
        resident = resident_blocks(hardware, self.threads, self.registers, shared)
        queued = ceil_div(self.blocks, hardware.cores)
        together = max(1, min(resident, queued))
        alone = self.busy_cycles * max(1, SCHEDULERS / warps) + self.stalled_cycles
        limits = {
            "busy": queued * (self.busy_cycles + _BLOCK_START_CYCLES),
            "stalled": ceil_div(queued, together) * alone,
            "l2": queued * self.loaded_bytes / _L2_BYTES_PER_CYCLE,
            "memory": self.distinct_bytes / gpu.bytes_per_cycle,
        }
        cycles = LAUNCH_CYCLES + overlapped(limits.values())
        features = {f"{name}_share": limit / cycles for name, limit in limits.items()}
        features |= {"blocks": self.blocks, "threads": self.threads, "registers": self.registers}
        features |= {"shared_bytes": shared, "active_warps": together * warps}
        features |= {"waves": self.blocks / hardware.cores / together}
        return cycles * (1 if self.fits else _UNFIT), features
