"""MiniLM tuned once for a range of lengths, against jobs that were each tuned for one length."""

import random
import shutil
import statistics
from pathlib import Path

import numpy as np

from benchmarks.interleave import speed
from benchmarks.models import zoo
from benchmarks.models.compare import time_in_turns, tune

_MODEL, _LENGTHS, _BUDGETS = "minilm_ranged", 5, 3


def report(folder: Path, seconds: float) -> str:
    """Each job has an empty database. The range gets three times one length's seconds."""
    shutil.rmtree(folder, ignore_errors=True)
    case = zoo.case_for(_MODEL)
    model = case.fetch(folder.with_name("minilm_source"))
    tune(case.flags, model, folder / "range", "out", _BUDGETS * seconds)
    lines, ratios = ["| tokens | one length, ms | the range, ms | ratio |", "| --- " * 4 + "|"], []
    for length in sorted(random.Random(0).sample(range(1, 513), _LENGTHS)):
        own = folder / str(length)
        tune([f"--shape=input_ids=1x{length}"], model, own, "out", seconds)
        feeds = [zoo.tokens(np.random.default_rng(0), length)]
        paths = {"range": folder / "range" / "out", "one": own / "out"}
        times, _ = time_in_turns(paths, feeds, own)
        ratios.append(speed(times["one"], times["range"]))
        medians = " | ".join(f"{statistics.median(times[n]) * 1e3:.1f}" for n in ("one", "range"))
        lines.append(f"| {length} | {medians} | {ratios[-1]:.2f} |")
    return "\n".join([*lines, f"| Geometric mean | | | {statistics.geometric_mean(ratios):.2f} |"])
