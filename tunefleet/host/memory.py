"""The memory that this process may use, and what that allows its children."""

from pathlib import Path

import psutil

from tunefleet.host.cgroups import ROOT, control_groups, read_numbers, read_text
from tunefleet.host.cores import usable_cores

BYTES_PER_BUILD_CHILD = 1 << 30
"""Room for one compiler at work. Its hard limit is higher, since few builds come near it."""
_BYTES_FOR_THE_SERVICE = 512 << 20


def available_memory(root: Path = ROOT) -> int:
    room = [int(psutil.virtual_memory().available)]
    for group in control_groups("memory", root):
        used = read_numbers(group / "memory.current") or read_numbers(
            group / "memory.usage_in_bytes"
        )
        if limit := _limit_of(group):
            room.append(limit[0] - sum(used) + _reclaimable(group))
    return max(0, min(room))


def room_for_children(root: Path = ROOT) -> int | None:
    """In a container with a limit. Were they to reach that, Kubernetes would kill all of it."""
    limits = [limit for group in control_groups("memory", root) for limit in _limit_of(group)]
    if not limits or min(limits) >= psutil.virtual_memory().total:
        return None
    return max(min(limits) - _BYTES_FOR_THE_SERVICE, min(limits) // 4)


def build_child_count(root: Path = ROOT) -> int:
    return max(1, min(len(usable_cores(root)), available_memory(root) // BYTES_PER_BUILD_CHILD))


def _limit_of(group: Path) -> list[int]:
    return read_numbers(group / "memory.max") or read_numbers(group / "memory.limit_in_bytes")


def _reclaimable(group: Path) -> int:
    """Usage counts cached files, which the kernel gives back on demand."""
    fields = dict(line.split()[:2] for line in read_text(group / "memory.stat").splitlines())
    return int(fields.get("total_inactive_file", fields.get("inactive_file", 0)))
