"""Runs a model with pauses or with a clock. It is for tunefleet's check, and may change."""

import ctypes
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tunefleet_runtime import native
from tunefleet_runtime.errors import RunFailed
from tunefleet_runtime.session import Session

AtLandmark = Callable[[int, native.Array], None]
"""It gets the landmark's number, and a view of its tensor, which it may change."""


def run_observed(session: Session, feed: Mapping[str, Any], at_landmark: AtLandmark) -> list[Any]:
    raised: list[BaseException] = []

    def observe(number: int, tensors: Any) -> int:
        try:
            at_landmark(number, tensors.contents.items[0].view())
        except BaseException as error:
            raised.append(error)
        return len(raised)

    run = partial(session._on_cpu.run, observer=native.Observer(observe))
    try:
        return session._run(None, feed, run, session._output_names)
    except RunFailed as error:
        raise (raised[0] if raised else error) from None


class Timed(NamedTuple):
    seconds: float
    step_seconds: native.Array
    step_counts: native.Array
    integers: native.Array
    """What each of the session's values held at the end."""


def run_timed(session: Session, feed: Mapping[str, Any], steps: Sequence[int]) -> Timed:
    loaded = session._on_cpu
    clock = native.Clock.in_dll(loaded.library, "tunefleet_clock")
    nanoseconds, counts = (np.full(clock.step_count[0], start, "int64") for start in (0, -1))
    counts[[*steps]], integers = 0, np.zeros(clock.value_count[0], "int64")
    arrays = (ctypes.c_void_p * 3)(*(each.ctypes.data for each in (nanoseconds, counts, integers)))
    run, started = partial(clock.run, loaded.opened, arrays), time.perf_counter()
    session._run(None, feed, partial(loaded.call, run), session._output_names)
    seconds = time.perf_counter() - started
    return Timed(seconds, nanoseconds[[*steps]] / 1e9, counts[[*steps]], integers)
