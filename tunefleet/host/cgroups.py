"""Reads the limits that a container sets."""

from collections.abc import Iterator
from pathlib import Path

ROOT = Path("/")


def control_groups(controller: str, root: Path) -> Iterator[Path]:
    """This process's cgroup and those above it, in version 1 or 2. Any of them may set a limit."""
    mount = root / "sys/fs/cgroup"
    for line in read_text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        group = Path(path.lstrip("/"))
        for level in (group, *group.parents):
            yield (mount / controller if controllers else mount) / level


def read_numbers(path: Path) -> list[int]:
    """Empty if the file is missing, or says `max`."""
    try:
        return [int(word) for word in read_text(path).split()]
    except ValueError:
        return []


def read_text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
