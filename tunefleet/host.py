"""What this process has to work with: TVM, and cores and memory within a container's limits."""

import math
import os
from collections.abc import Iterable, Iterator
from importlib import metadata
from pathlib import Path

import psutil

from tunefleet.errors import BadInput

BYTES_PER_BUILD_CHILD = 1 << 30
"""Room for one compiler at work. Its hard limit is higher, since few builds come near it."""

_ROOT = Path("/")


def tvm_version() -> str:
    """Without importing TVM."""
    return version_of("apache-tvm")


def version_of(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "none"


def parse_cores(text: str) -> tuple[int, ...]:
    """Read a list such as `0-3,8`, and check that this process may run there."""
    allowed = os.sched_getaffinity(0)
    try:
        spans = [[int(end) for end in part.split("-", 1)] for part in text.split(",")]
    except ValueError:
        spans = []
    if not spans or any(span[0] > span[-1] for span in spans):
        raise BadInput(f"cores '{text}' cannot be read; write them like 0-7 or 0,2,4")
    cores = {core for span in spans for core in range(span[0], min(span[-1], max(allowed) + 1) + 1)}
    if not cores or not cores <= allowed or any(span[-1] not in allowed for span in spans):
        raise BadInput(
            f"cores '{text}' are not all available here; choose among {format_cores(allowed)}"
        )
    return tuple(sorted(cores))


def format_cores(cores: Iterable[int]) -> str:
    spans: list[list[int]] = []
    for core in sorted(cores):
        if spans and spans[-1][1] == core - 1:
            spans[-1][1] = core
        else:
            spans.append([core, core])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in spans)


def usable_cores(root: Path = _ROOT) -> tuple[int, ...]:
    """The affinity, cut to the CPU quota: more threads than that would only be throttled."""
    cores = sorted(os.sched_getaffinity(0))
    quotas = [len(cores)]
    for group in _control_groups("cpu", root):
        numbers = _numbers(group / "cpu.max") or [
            *_numbers(group / "cpu.cfs_quota_us"),
            *_numbers(group / "cpu.cfs_period_us"),
        ]
        if len(numbers) == 2 and numbers[0] > 0:
            quotas.append(math.floor(numbers[0] / numbers[1]))
    return tuple(cores[: max(1, min(quotas))])


def device_cores(wanted: str | None) -> tuple[int, ...]:
    return usable_cores() if wanted is None else parse_cores(wanted)


def shared_cores_warning(root: Path = _ROOT) -> str | None:
    if (usable := len(usable_cores(root))) == (allowed := len(os.sched_getaffinity(0))):
        return None
    return (
        f"a CPU quota allows {usable} of {allowed} cores, so other containers may run on them and "
        "disturb timings; give this one cores of its own, with --cpuset-cpus in Docker or the "
        "static CPU manager in Kubernetes"
    )


def available_memory(root: Path = _ROOT) -> int:
    room = [int(psutil.virtual_memory().available)]
    for group in _control_groups("memory", root):
        limit = _numbers(group / "memory.max") or _numbers(group / "memory.limit_in_bytes")
        used = _numbers(group / "memory.current") or _numbers(group / "memory.usage_in_bytes")
        if limit:
            room.append(limit[0] - sum(used) + _reclaimable(group))
    return max(0, min(room))


def build_child_count(root: Path = _ROOT) -> int:
    return max(1, min(len(usable_cores(root)), available_memory(root) // BYTES_PER_BUILD_CHILD))


def _control_groups(controller: str, root: Path) -> Iterator[Path]:
    """This process's cgroup and those above it, in version 1 or 2. Any of them may set a limit."""
    mount = root / "sys/fs/cgroup"
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        group = Path(path.lstrip("/"))
        for level in (group, *group.parents):
            yield (mount / controller if controllers else mount) / level


def _reclaimable(group: Path) -> int:
    """Usage counts cached files, which the kernel gives back on demand."""
    fields = dict(line.split()[:2] for line in _text(group / "memory.stat").splitlines())
    return int(fields.get("total_inactive_file", fields.get("inactive_file", 0)))


def _numbers(path: Path) -> list[int]:
    """Empty if the file is missing, or says `max`."""
    try:
        return [int(word) for word in _text(path).split()]
    except ValueError:
        return []


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
