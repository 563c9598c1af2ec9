"""The optional instructions that a model's code uses, which a session looks for before it runs."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import iced_x86
from elftools.elf.constants import SH_FLAGS
from elftools.elf.elffile import ELFFile
from tvm.target import Target, codegen


@dataclass(frozen=True, order=True)
class Feature:
    """As in `c/program.h`."""

    name: str
    leaf: int
    subleaf: int
    register: int
    bit: int
    saved_state: int = 0


_EAX, _EBX, _ECX, _EDX = range(4)
_EXTENDED = 0x80000001
_YMM, _ZMM, _TILES = 0x6, 0xE6, 0x60000
_CPUID_BITS = {
    (1, 0, _ECX, 0): {"SSE3": 0, "SSSE3": 9, "SSE4_1": 19, "SSE4_2": 20, "MOVBE": 22, "POPCNT": 23},
    (1, 0, _ECX, _YMM): {"FMA": 12, "AVX": 28, "F16C": 29},
    (7, 0, _EBX, 0): {"BMI1": 3, "BMI2": 8, "ADX": 19},
    (7, 0, _EBX, _YMM): {"AVX2": 5},
    (7, 0, _EBX, _ZMM): {
        "AVX512F": 16,
        "AVX512DQ": 17,
        "AVX512_IFMA": 21,
        "AVX512CD": 28,
        "AVX512BW": 30,
        "AVX512VL": 31,
    },
    (7, 0, _ECX, 0): {"GFNI": 8},
    (7, 0, _ECX, _ZMM): {
        "AVX512_VBMI": 1,
        "AVX512_VBMI2": 6,
        "AVX512_VNNI": 11,
        "AVX512_BITALG": 12,
        "AVX512_VPOPCNTDQ": 14,
    },
    (7, 0, _EDX, _ZMM): {"AVX512_FP16": 23},
    (7, 0, _EDX, _TILES): {"AMX_BF16": 22, "AMX_TILE": 24, "AMX_INT8": 25},
    (7, 1, _EAX, _YMM): {"AVX_VNNI": 4, "AVX_IFMA": 23},
    (7, 1, _EAX, _ZMM): {"AVX512_BF16": 5},
    (7, 1, _EDX, _YMM): {"AVX_VNNI_INT8": 4, "AVX_NE_CONVERT": 5, "AVX_VNNI_INT16": 10},
    (_EXTENDED, 0, _ECX, 0): {"LZCNT": 5, "SSE4A": 6, "TBM": 21},
    (_EXTENDED, 0, _ECX, _YMM): {"XOP": 11, "FMA4": 16},
}
_X86 = {
    getattr(iced_x86.CpuidFeature, name): Feature(name.lower(), leaf, subleaf, register, bit, state)
    for (leaf, subleaf, register, state), bits in _CPUID_BITS.items()
    for name, bit in bits.items()
}
_HWCAP, _HWCAP2 = 16, 26
_ARM = [
    Feature(name, entry, 0, 0, bit)
    for entry, bits in {
        _HWCAP: {"fullfp16": 10, "rdm": 12, "dotprod": 20, "sve": 22, "fp16fml": 23},
        _HWCAP2: {"sve2": 1, "i8mm": 13, "bf16": 14},
    }.items()
    for name, bit in bits.items()
]


def needed_features(objects: Iterable[Path], target: dict[str, Any]) -> list[Feature]:
    """On x86 they are read from the code, so that it runs on every CPU that it can run on."""
    if str(target.get("mtriple")).startswith("aarch64"):
        allowed = codegen.llvm_get_cpu_features(Target(target))
        return [feature for feature in _ARM if feature.name in allowed]
    kinds = {each.code: each for path in objects for each in _instructions_in(path)}
    used = {number for each in kinds.values() for number in each.cpuid_features()}
    return sorted(_X86[number] for number in used & _X86.keys())


def _instructions_in(path: Path) -> Iterable[iced_x86.Instruction]:
    with path.open("rb") as file:
        for section in ELFFile(file).iter_sections():
            if section["sh_flags"] & SH_FLAGS.SHF_EXECINSTR:
                yield from iced_x86.Decoder(64, section.data())
