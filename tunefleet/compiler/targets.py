"""Describes the CPU that a measure worker runs on, so that users never type a target."""

import platform

from tvm.target import Target, codegen

from tunefleet.core import isas
from tunefleet.core.hardware import BFLOAT16_DOT, BYTE_DOT, NEON_DOT, Hardware
from tunefleet.host import cpus

# LLVM infers these from the model's name, but a hypervisor may have switched them off.
_X86_FLAGS = {n.replace("_", ""): n for n in ("avx", "avx2", "fma", "avx512f", "avx512_vnni")}


def describe_cpu(cores: tuple[int, ...]) -> Hardware:
    architecture, cpu = platform.machine(), str(codegen.llvm_get_system_cpu())
    target: dict[str, object] = {
        "kind": "llvm",
        "mtriple": f"{architecture}-linux-gnu",
        "mcpu": cpu,
        "num-cores": len(cores),
    }
    vector_bits, registers, flags = 128, 32, cpus.flags()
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
        model=cpus.model_name(cpu),
        architecture=architecture,
        target=target,
        cores=len(cores),
        vector_bits=vector_bits,
        vector_registers=registers,
        features=tuple(sorted(flags & {BYTE_DOT, BFLOAT16_DOT, NEON_DOT})),
        isas=isas.runnable_with(architecture, flags),
        **cpus.cache_sizes(cores[0]),
    )
