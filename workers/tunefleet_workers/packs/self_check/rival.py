"""A second worker's first step. A lock never refuses its own process, so this runs in a child."""

from pathlib import Path

from tunefleet.host import gpus


def take_lock(request: tuple[gpus.HostGpu, Path]) -> None:
    gpus.lock(*request)
