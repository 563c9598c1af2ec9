"""What Linux says of this host's processor."""

import platform
import re
from pathlib import Path

from tunefleet.core import isas
from tunefleet.core.hardware import Hardware

_UNITS = {"K": 1 << 10, "M": 1 << 20}


def flags() -> set[str]:
    return set(_cpuinfo("(?:flags|Features)").split())


def model_name(microarchitecture: str) -> str:
    """With the marketed name, which clouds give to several generations."""
    noise = r"\((r|tm)\)|@.*|\b(cpu|processor|\d+-core)\b"
    marketed = re.sub(noise, " ", _cpuinfo("model name").lower())
    return "-".join(re.findall(r"[a-z0-9]+", f"{marketed} {microarchitecture}"))


def cache_sizes(core: int) -> dict[str, int]:
    """As `Hardware` names them."""
    return {
        "l1_bytes": _cache_bytes(core, level=1) or 32 << 10,
        "l2_bytes": _cache_bytes(core, level=2) or 512 << 10,
    }


def is_like(hardware: Hardware, core: int) -> bool:
    """As far as that can be told without LLVM, which knows the microarchitecture."""
    own = flags()
    return (
        hardware.architecture == platform.machine()
        and hardware.model.startswith(model_name(""))
        and own >= set(hardware.features)
        and hardware.isas in ((), isas.runnable_with(hardware.architecture, own))
        and all(getattr(hardware, name) == size for name, size in cache_sizes(core).items())
    )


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
