"""A contender's side of `interleave`. It needs only NumPy, as PyTorch has an environment apart."""

import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

_SAMPLE_S = 0.05


def read_arrays(path: str) -> list[Any]:
    with np.load(path) as archive:
        return [archive[name] for name in archive.files]


def serve(
    launch: Callable[[], object],
    wait: Callable[[], object],
    result: Callable[[], Any],
    weights: Any,
) -> None:
    """Launches are queued and then awaited, so that the GPU never waits for Python."""

    def mean_time(count: int) -> float:
        started = time.perf_counter()
        for _ in range(count):
            launch()
        wait()
        return (time.perf_counter() - started) / count

    mean_time(3)
    count, values = max(1, round(_SAMPLE_S / mean_time(10))), result().astype("float64")
    # A weighted sum, so that the right values in the wrong places do not pass.
    print("ready", np.sum(values * np.abs(weights * values)), np.sum(values**2), flush=True)
    for _ in sys.stdin:
        mean_time(max(1, count // 5))
        print(mean_time(count), flush=True)
