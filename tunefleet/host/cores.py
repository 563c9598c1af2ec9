"""The cores that this process may use, within a container's limits."""

import math
import os
from collections.abc import Iterable
from pathlib import Path

from tunefleet.errors import BadInput
from tunefleet.host.cgroups import ROOT, control_groups, read_numbers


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


def usable_cores(root: Path = ROOT) -> tuple[int, ...]:
    """The affinity, cut to the CPU quota: more threads than that would only be throttled."""
    cores = sorted(os.sched_getaffinity(0))
    quotas = [len(cores)]
    for group in control_groups("cpu", root):
        numbers = read_numbers(group / "cpu.max") or [
            *read_numbers(group / "cpu.cfs_quota_us"),
            *read_numbers(group / "cpu.cfs_period_us"),
        ]
        if len(numbers) == 2 and numbers[0] > 0:
            quotas.append(math.floor(numbers[0] / numbers[1]))
    return tuple(cores[: max(1, min(quotas))])


def device_cores(wanted: str | None) -> tuple[int, ...]:
    return usable_cores() if wanted is None else parse_cores(wanted)


def shared_cores_warning(root: Path = ROOT) -> str | None:
    if (usable := len(usable_cores(root))) == (allowed := len(os.sched_getaffinity(0))):
        return None
    return (
        f"a CPU quota allows {usable} of {allowed} cores, so other containers may run on them and "
        "disturb timings; give this one cores of its own, with --cpuset-cpus in Docker or the "
        "static CPU manager in Kubernetes"
    )
