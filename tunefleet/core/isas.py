"""The older instruction sets that a CPU can tune for. Each makes a device class of its own."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from tunefleet.core.hardware import Hardware
from tunefleet.errors import BadInput, suggest

MARK = "@"
"""Between a class and an ISA. No worker's class can have it in its name."""


@dataclass(frozen=True)
class _Isa:
    architecture: str
    flags: str
    """What it needs beyond the one before it, by the names in /proc/cpuinfo."""
    mcpu: str
    mattr: tuple[str, ...] = ()
    vector_bits: int = 128
    vector_registers: int = 16


_ISAS = {
    "x86-64": _Isa("x86_64", "cmov cx8 fxsr mmx sse sse2", "x86-64"),
    "x86-64-v2": _Isa("x86_64", "cx16 lahf_lm popcnt pni ssse3 sse4_1 sse4_2", "x86-64-v2"),
    "x86-64-v3": _Isa(
        "x86_64", "avx avx2 bmi1 bmi2 f16c fma abm movbe xsave", "x86-64-v3", vector_bits=256
    ),
    "x86-64-v4": _Isa(
        "x86_64",
        "avx512f avx512bw avx512cd avx512dq avx512vl",
        "x86-64-v4",
        vector_bits=512,
        vector_registers=32,
    ),
    "armv8-a": _Isa("aarch64", "fp asimd", "generic", ("+neon",), vector_registers=32),
    "armv8.2-a": _Isa(
        "aarch64", "atomics asimdrdm crc32 dcpop", "generic", ("+v8.2a",), vector_registers=32
    ),
}
NAMES = tuple(_ISAS)
_AVX2 = "x86-64-v3"


def read_name(given: str) -> str:
    """Raises `ValueError`."""
    name = given.strip().lower().replace("_", "-").replace("x86-64-v1", "x86-64")
    if name not in _ISAS:
        raise ValueError(f"there is no instruction set '{given}' ({suggest(name, NAMES)})")
    return name


def runnable_with(architecture: str, flags: Collection[str]) -> tuple[str, ...]:
    """Oldest first."""
    found = []
    for name, isa in _ISAS.items():
        if isa.architecture == architecture:
            if not all(flag in flags for flag in isa.flags.split()):
                break
            found.append(name)
    return tuple(found)


def has_only_avx2(hardware: Hardware) -> bool:
    """And no wider vectors."""
    names = *hardware.isas, hardware.target.get("mcpu")
    return _AVX2 in names and hardware.vector_bits == _ISAS[_AVX2].vector_bits


def class_name(offered: str, isa: str | None) -> str:
    return offered if isa is None else f"{offered}{MARK}{isa}"


def offered_class(name: str) -> str:
    """The class whose devices measure for this one."""
    return name.partition(MARK)[0]


def isa_of(name: str) -> str | None:
    """Of a class."""
    return name.partition(MARK)[2] or None


def require_runnable(name: str, offered: str, hardware: Hardware | None) -> None:
    if hardware is None or not hardware.isas:
        raise BadInput(
            f"isa: no worker has yet said which instruction sets class {offered} runs; "
            "start one of this release, and send the job again"
        )
    if name not in hardware.isas:
        raise BadInput(
            f"isa: class {offered} cannot run {name}, so it could not verify or time such kernels; "
            f"choose from {', '.join(hardware.isas)}, or give a device that has it"
        )


def options_for(name: str) -> dict[str, Any]:
    """Of an LLVM target."""
    isa = _ISAS[name]
    return {"mcpu": isa.mcpu} | ({"mattr": list(isa.mattr)} if isa.mattr else {})


def restrict(hardware: Hardware, name: str) -> Hardware:
    """The same cores and caches, with nothing of their own instructions or tuning."""
    isa = _ISAS[name]
    target = {key: hardware.target[key] for key in ("kind", "mtriple", "num-cores")}
    target |= options_for(name)
    vectors = {"vector_bits": isa.vector_bits, "vector_registers": isa.vector_registers}
    return hardware.model_copy(update={"target": target, "features": (), "isas": (), **vectors})
