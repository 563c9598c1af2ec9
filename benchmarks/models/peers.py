"""Each model against the faster of onnxruntime and OpenVINO, at the same precision."""

import shutil
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from benchmarks.interleave import speed
from benchmarks.models import zoo
from benchmarks.models.compare import largest_error, time_in_turns, tune
from tunefleet.core.dtypes import Precision

_HEADER = (
    "| model | ms | onnxruntime, ms | OpenVINO, ms | ours over the faster | our error "
    "| OpenVINO's error |"
)
_OPENVINO_HINTS = {"model": "f32", "bf16": "bf16"}


def report(
    names: Sequence[str], folder: Path, seconds: float, precision: Precision
) -> Iterator[str]:
    """Errors are against onnxruntime, which has no bfloat16 on a CPU and so runs in float32."""
    yield from (_HEADER, "| --- " * (_HEADER.count("|") - 1) + "|")
    ratios = []
    for name in names:
        shutil.rmtree(own := folder / name, ignore_errors=True)
        own.mkdir(parents=True)
        model = (case := zoo.case_for(name)).fetch(own)
        tune([*case.flags, f"--precision={precision}"], model, own, "out", seconds)
        paths = {"ours": own / "out", "onnxruntime": model, "OpenVINO": model}
        hints = {"OpenVINO": _OPENVINO_HINTS[precision]}
        times, results = time_in_turns(paths, case.feeds(np.random.default_rng(1)), own, hints)
        ratios.append(max(speed(times[peer], times["ours"]) for peer in paths.keys() - {"ours"}))
        cells = [f"{statistics.median(times[side]) * 1e3:.1f}" for side in paths]
        errors = (largest_error(results[n], results["onnxruntime"]) for n in ("ours", "OpenVINO"))
        cells += [f"{ratios[-1]:.2f}", *(f"{error:.0e}" for error in errors)]
        yield f"| {name} | {' | '.join(cells)} |"
    yield f"| Geometric mean | | | | {statistics.geometric_mean(ratios):.2f} | | |"
