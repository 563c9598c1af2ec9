"""The target for a board, from what a probe found on it or from what its user gave."""

import re
from typing import Any

from tvm.target import Target, codegen

from tunefleet.core import isas
from tunefleet.core.hardware import BFLOAT16_DOT, BYTE_DOT, EMULATED, NEON_DOT, Hardware
from tunefleet.core.keys import content_key
from tunefleet.core.processors import ARM_NAMES, Processor
from tunefleet.errors import BadInput, suggest

_FLAGS = {
    "x86_64": {
        **{name: name for name in ("ssse3", "sse4a", "avx", "avx2", "fma", "fma4", "xop", "f16c")},
        **{name: name for name in ("bmi2", "gfni", "avx512f", "avx512bw", "avx512dq", "avx512vl")},
        **{"sse4.1": "sse4_1", "sse4.2": "sse4_2", "bmi": "bmi1", "avx512vbmi": "avx512vbmi"},
        **{f"avx512{name}": f"avx512_{name}" for name in ("vnni", "bf16", "fp16", "vbmi2")},
        **{"avxvnni": "avx_vnni", "amx-tile": "amx_tile"},
    },
    "aarch64": {
        **{name: name for name in ("i8mm", "bf16", "sve", "sve2", "sme", "sha3")},
        **{"neon": "asimd", "dotprod": NEON_DOT, "fullfp16": "asimdhp", "fp16fml": "asimdfhm"},
        **{"lse": "atomics", "rdm": "asimdrdm", "rcpc": "lrcpc", "complxnum": "fcma"},
    },
}
"""What LLVM may use in a kernel, by its name there, with the name that Linux has for it."""
_BEYOND_THE_LEVEL = {"x86_64": ("avx512vnni", "avx512bf16"), "aarch64": ("dotprod", "fullfp16")}


def describe_board(
    processor: Processor, given: dict[str, Any] | None, l1_bytes: int, l2_bytes: int
) -> Hardware:
    target = _found_target(processor) if given is None else _checked(given, processor)
    used = _flags_used_by(target, processor.architecture)
    # Timings under another target are not interchangeable with those of the usual one.
    name = processor.name if given is None else f"{processor.name}-{content_key(target)[:6]}"
    is_x86 = processor.architecture == "x86_64"
    return Hardware(
        model="-".join(
            re.findall(r"[a-z0-9]+", f"{EMULATED * processor.is_emulated} board {name}")
        ),
        architecture=processor.architecture,
        target=target,
        cores=target["num-cores"],
        vector_bits=512 if "avx512f" in used else 256 if "avx" in used else 128,
        vector_registers=16 if is_x86 and "avx512f" not in used else 32,
        features=tuple(sorted(used & {BYTE_DOT, BFLOAT16_DOT, NEON_DOT})),
        isas=isas.runnable_with(processor.architecture, processor.flags),
        l1_bytes=l1_bytes,
        l2_bytes=l2_bytes,
    )


def _usual(processor: Processor) -> dict[str, Any]:
    triple = f"{processor.architecture}-linux-gnu"
    return {"kind": "llvm", "mtriple": triple, "num-cores": processor.cores}


def _found_target(processor: Processor) -> dict[str, Any]:
    architecture = processor.architecture
    if not (levels := isas.runnable_with(architecture, processor.flags)):
        raise BadInput("the board does not say which instructions it has; give its --target")
    named = _usual(processor) | {"mcpu": processor.name}
    if processor.name in ARM_NAMES and _flags_used_by(named, architecture) <= processor.flags:
        return named
    target = _usual(processor) | isas.options_for(levels[-1])
    flags = _FLAGS[architecture]
    extras = [f"+{n}" for n in _BEYOND_THE_LEVEL[architecture] if flags[n] in processor.flags]
    return target | ({"mattr": [*target.get("mattr", ()), *extras]} if extras else {})


def _checked(given: dict[str, Any], processor: Processor) -> dict[str, Any]:
    target, architecture = _usual(processor) | given, processor.architecture
    triple, cores = str(target["mtriple"]), target["num-cores"]
    if target["kind"] != "llvm":
        raise BadInput(f"--target: its kind is {target['kind']!r}, and a board's must be 'llvm'")
    if triple.partition("-")[0] != architecture or "-linux" not in triple:
        raise BadInput(f"--target is for {triple}, but the board is {architecture}-linux-gnu")
    if type(cores) is not int or not 0 < cores <= processor.cores:
        raise BadInput(f"--target has num-cores {cores!r}, but the board offers {processor.cores}")
    known = list(map(str, codegen.llvm_get_cpu_archlist(Target(_usual(processor)))))
    if (cpu := str(target.get("mcpu", "generic"))) not in known:
        raise BadInput(
            f"--target: LLVM knows no {architecture} CPU '{cpu}' ({suggest(cpu, known)})"
        )
    try:
        used = _flags_used_by(target, architecture)
    except (ValueError, TypeError, RuntimeError) as error:
        raise BadInput(f"--target: {str(error).strip().splitlines()[-1]}") from None
    if processor.flags and (lacking := sorted(used - processor.flags)):
        raise BadInput(
            f"--target would use {', '.join(lacking)}, which the board lacks; "
            "correct it, or leave it out"
        )
    return target


def _flags_used_by(target: dict[str, Any], architecture: str) -> set[str]:
    parsed = Target(target)
    names = _FLAGS[architecture].items()
    return {flag for name, flag in names if codegen.target_has_features(name, parsed)}
