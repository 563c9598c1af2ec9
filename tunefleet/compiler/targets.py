"""Describes the CPU that a measure worker runs on, so that users never type a target."""

import platform
import re
from pathlib import Path

from tvm.target import Target, codegen

from tunefleet.core import isas
from tunefleet.core.hardware import BFLOAT16_DOT, BYTE_DOT, Hardware

# LLVM infers these from the model's name, but a hypervisor may have switched them off.
_X86_FLAGS = {n.replace("_", ""): n for n in ("avx", "avx2", "fma", "avx512f", "avx512_vnni")}
_UNITS = {"K": 1 << 10, "M": 1 << 20}


def describe_cpu(cores: tuple[int, ...]) -> Hardware:
    architecture, cpu = platform.machine(), str(codegen.llvm_get_system_cpu())
    target: dict[str, object] = {
        "kind": "llvm",
        "mtriple": f"{architecture}-linux-gnu",
        "mcpu": cpu,
        "num-cores": len(cores),
    }
    vector_bits, registers, flags = 128, 32, set(_cpuinfo("(?:flags|Features)").split())
    if architecture == "x86_64":
        assumed = codegen.llvm_get_cpu_features(Target(target))
        missing = [
            name for name, flag in _X86_FLAGS.items() if name in assumed and flag not in flags
        ]
        present = [
            name for name, flag in _X86_FLAGS.items() if name not in assumed and flag in flags
        ]
        if missing or present:
            target["mattr"] = [*(f"+{n}" for n in present), *(f"-{n}" for n in missing)]
        if "avx512bf16" not in assumed or "avx512f" in missing:
            flags.discard(BFLOAT16_DOT)
        vector_bits = 512 if "avx512f" in flags else 256 if "avx" in flags else 128
        registers = 32 if "avx512f" in flags else 16
    return Hardware(
        model=_model_name(_cpuinfo("model name"), cpu),
        architecture=architecture,
        target=target,
        cores=len(cores),
        vector_bits=vector_bits,
        vector_registers=registers,
        l1_bytes=_cache_bytes(cores[0], level=1) or 32 << 10,
        l2_bytes=_cache_bytes(cores[0], level=2) or 512 << 10,
        features=tuple(sorted(flags & {BYTE_DOT, BFLOAT16_DOT})),
        isas=isas.runnable_with(architecture, flags),
    )


def _model_name(marketed: str, microarchitecture: str) -> str:
    """Both names, because clouds give one marketed name to several generations."""
    marketed = re.sub(r"\((r|tm)\)|@.*|\b(cpu|processor|\d+-core)\b", " ", marketed.lower())
    return "-".join(re.findall(r"[a-z0-9]+", f"{marketed} {microarchitecture}"))


def _cpuinfo(field: str) -> str:
    match = re.search(rf"^{field}\s*:(.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return match[1] if match else ""


def _cache_bytes(core: int, level: int) -> int | None:
    for cache in Path(f"/sys/devices/system/cpu/cpu{core}/cache").glob("index*"):
        try:
            found, kind, size = ((cache / n).read_text().strip() for n in ("level", "type", "size"))
        except OSError:
            continue
        if int(found) == level and kind != "Instruction":
            return int(size.rstrip("KM")) * _UNITS.get(size[-1], 1)
    return None
