"""A processor as a probe on it finds it, before any target has been chosen."""

from dataclasses import dataclass

_HWCAP = {0: "fp", 1: "asimd", 7: "crc32", 8: "atomics", 9: "fphp", 10: "asimdhp"}
_HWCAP |= {12: "asimdrdm", 14: "fcma", 15: "lrcpc", 16: "dcpop", 20: "asimddp", 22: "sve"}
_HWCAP |= {17: "sha3", 23: "asimdfhm"}
_HWCAP2 = {1: "sve2", 13: "i8mm", 14: "bf16", 23: "sme"}
_ARM_LIMITED = 0x41
_ARM_PARTS = {
    0xD03: "cortex-a53",
    0xD04: "cortex-a35",
    0xD05: "cortex-a55",
    0xD07: "cortex-a57",
    0xD08: "cortex-a72",
    0xD09: "cortex-a73",
    0xD0A: "cortex-a75",
    0xD0B: "cortex-a76",
    0xD0C: "neoverse-n1",
    0xD0D: "cortex-a77",
    0xD40: "neoverse-v1",
    0xD41: "cortex-a78",
    0xD42: "cortex-a78ae",
    0xD44: "cortex-x1",
    0xD49: "neoverse-n2",
    0xD4F: "neoverse-v2",
}
ARM_NAMES = frozenset(_ARM_PARTS.values())
"""As LLVM knows them."""


@dataclass(frozen=True)
class Processor:
    architecture: str
    name: str
    flags: frozenset[str]
    """By their names in /proc/cpuinfo. Empty where they could not be found."""
    cores: int
    is_emulated: bool = False

    def __str__(self) -> str:
        kind = f"{'emulated ' * self.is_emulated}{self.architecture} {self.name}".strip()
        return f"{kind} with {self.cores} cores and {len(self.flags)} features"


def arm_flags(hwcap: int, hwcap2: int) -> frozenset[str]:
    """From what Linux tells every process, which is right under an emulator too."""
    words = (hwcap, _HWCAP), (hwcap2, _HWCAP2)
    return frozenset(
        name for word, names in words for bit, name in names.items() if word >> bit & 1
    )


def arm_name(main_id: int) -> str:
    """From the register MIDR_EL1, or 0."""
    maker, part = main_id >> 24 & 0xFF, main_id >> 4 & 0xFFF
    known = _ARM_PARTS.get(part) if maker == _ARM_LIMITED else None
    return known or (f"aarch64-{maker:x}-{part:x}" if main_id else "aarch64")
