"""What Linux says of this host's processor."""

import platform
import re
from collections.abc import Callable
from pathlib import Path

from tunefleet.core import isas
from tunefleet.core.hardware import Hardware
from tunefleet.host.cgroups import read_text

_UNITS = {"K": 1 << 10, "M": 1 << 20}
_MOST_CACHES = 4


def flags(listing: str | None = None) -> set[str]:
    """`listing` is another host's /proc/cpuinfo."""
    return set(_cpuinfo("(?:flags|Features)", listing).split())


def model_name(microarchitecture: str, listing: str | None = None) -> str:
    """With the marketed name, which clouds give to several generations."""
    noise = r"\((r|tm)\)|@.*|\b(cpu|processor|\d+-core)\b"
    marketed = re.sub(noise, " ", _cpuinfo("model name", listing).lower())
    return "-".join(re.findall(r"[a-z0-9]+", f"{marketed} {microarchitecture}"))


def cache_sizes(core: int, read: Callable[[Path], str] = read_text) -> dict[str, int]:
    """As `Hardware` names them. `read` gives nothing for a file that is missing."""
    sizes: dict[str, int] = {}
    for number in range(_MOST_CACHES):
        cache = Path(f"/sys/devices/system/cpu/cpu{core}/cache/index{number}")
        level, kind, size = (read(cache / name).strip() for name in ("level", "type", "size"))
        if size and kind != "Instruction":
            sizes.setdefault(level, int(size.rstrip("KM")) * _UNITS.get(size[-1], 1))
    return {"l1_bytes": sizes.get("1") or 32 << 10, "l2_bytes": sizes.get("2") or 512 << 10}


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


def _cpuinfo(field: str, listing: str | None) -> str:
    text = Path("/proc/cpuinfo").read_text() if listing is None else listing
    match = re.search(rf"^{field}\s*:(.*)$", text, re.MULTILINE)
    return match[1] if match else ""
