"""Times each call inside whole runs of a model, and sets it against the device's limits."""

import time
from functools import cache
from pathlib import Path

import numpy as np
import tvm

from tunefleet.compiler.signatures import bind_variables
from tunefleet.core import model_files, profiles
from tunefleet.core.hardware import Hardware
from tunefleet.core.model_program import Function
from tunefleet.core.profiles import Listing, Profile, Spent
from tunefleet.core.rooflines import Limit, Work
from tunefleet.search.analysis.work import work_of
from tunefleet_workers.measure.model_check.venues import Feed, OpenModel
from tunefleet_workers.measure.runner.roofline import measure_roofline

_MOST_RUNS = 101


def take_profile(
    session: OpenModel, folder: Path, feed: Feed, hardware: Hardware, budget_s: float
) -> Profile:
    """The mean of the faster half of the runs, so that the parts add up to the whole."""
    listing = Listing.model_validate_json((folder / model_files.LISTING).read_bytes())
    steps, deadline = [call.step for call in listing.calls], time.monotonic() + budget_s
    runs = [session.run_timed(feed, steps)]
    while len(runs) < _MOST_RUNS and time.monotonic() < deadline:
        runs.append(session.run_timed(feed, steps))
    runs = sorted(runs, key=lambda run: run.seconds)[: (len(runs) + 1) // 2]
    total_s = float(np.mean([run.seconds for run in runs]))
    times_s = np.mean([run.step_seconds for run in runs], 0)
    roofline = measure_roofline(hardware)
    weight_bytes = (folder / model_files.SESSION_WEIGHTS).stat().st_size

    @cache
    def least(name: str, sizes: tuple[int, ...]) -> Limit | None:
        work = _work_at(listing.functions[name], sizes) if name in listing.functions else None
        return roofline.limit(work, hardware.features, weight_bytes) if work else None

    calls = []
    for call, seconds, count in zip(listing.calls, times_s, runs[0].step_counts, strict=True):
        if count and seconds:
            found = least(call.kernel, tuple(runs[0].integers[[*call.sizes]].tolist()))
            spent = Spent(
                kernel=call.kernel,
                nodes=call.nodes,
                runs=count,
                latency_s=seconds,
                share=seconds / total_s,
                share_of_limit=found.share_in(seconds / count) if found else None,
                bound=found.bound if found else None,
            )
            calls.append(spent)
    return Profile(
        latency_s=total_s,
        unaccounted_s=total_s - sum(call.latency_s for call in calls),
        input_shapes={name: array.shape for name, array in feed.items()},
        peak_flops=roofline.peak_flops,
        weight_bytes_per_s=roofline.bytes_per_s(weight_bytes),
        calls=calls,
        kernels=profiles.by_kernel(calls),
    )


def _work_at(function: Function, sizes: tuple[int, ...]) -> Work | None:
    """None for a kernel with nothing to do, or one that is not made of plain loops."""
    if 0 in sizes:
        return None
    main = tvm.ir.load_json(function.module_json)["main"]
    if sizes:
        main = bind_variables(main, dict(zip(main.params[-len(sizes) :], sizes, strict=True)))
    return work_of(tvm.IRModule({"main": main}), function.constants)
