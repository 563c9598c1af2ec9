"""Each model against the faster of onnxruntime and OpenVINO, at the same precision."""

import shutil
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import onnxruntime

from benchmarks.interleave import speed
from benchmarks.models import zoo
from benchmarks.models.compare import largest_error, norm_of_error, time_in_turns, tune

_HEADER = (
    "| model | ms | onnxruntime, ms | OpenVINO, ms | ours over the faster | our error "
    "| onnxruntime's | OpenVINO's |"
)


def report(names: Sequence[str], folder: Path, seconds: float, in_bfloat16: bool) -> Iterator[str]:
    """Errors are against the float model in onnxruntime, which has no bfloat16 on a CPU."""
    yield from (_HEADER, "| --- " * (_HEADER.count("|") - 1) + "|")
    ratios = []
    for name in names:
        shutil.rmtree(own := folder / name, ignore_errors=True)
        own.mkdir(parents=True)
        model = (case := zoo.case_for(name)).fetch(own)
        tune([*case.flags, *["--precision=bf16"] * in_bfloat16], model, own, "out", seconds)
        paths = {"ours": own / "out", "onnxruntime": model, "OpenVINO": model}
        hints, feeds = (
            {"OpenVINO": "bf16" if in_bfloat16 else "f32"},
            case.feeds(np.random.default_rng(1)),
        )
        times, results = time_in_turns(paths, feeds, own, hints)
        ratios.append(max(speed(times[peer], times["ours"]) for peer in paths.keys() - {"ours"}))
        cells = [f"{statistics.median(times[side]) * 1e3:.1f}" for side in paths]
        if case.floats:
            floats = onnxruntime.InferenceSession(case.floats(own))
            exact = [floats.run(None, feed)[0] for feed in feeds]
            errors = [f"{norm_of_error(results[side], exact):.3f}" for side in paths]
        else:
            errors = [
                f"{largest_error(results[side], results['onnxruntime']):.0e}" for side in paths
            ]
        yield f"| {name} | {' | '.join([*cells, f'{ratios[-1]:.2f}', *errors])} |"
    yield f"| Geometric mean | | | | {statistics.geometric_mean(ratios):.2f} | | | |"
