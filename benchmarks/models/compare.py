"""Tunes one model from an empty database, twice, and checks the library for itself."""

import json
import os
import pickle
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel

from benchmarks.interleave import interleave, speed
from benchmarks.models import zoo

_HEAVIEST = 5


class Row(BaseModel):
    seconds: float
    wall_s: float
    tasks: int
    trials: int
    latency_s: float
    onnxruntime_s: float
    ratio: float
    reported_ratio: float
    agreement: str
    """The largest relative error, or how many of a decoder's tokens are the same."""
    second_trials: int
    second_wall_s: float
    heaviest: dict[str, float]
    """The kernels with the largest shares of the summed time."""


def compare(name: str, folder: Path, seconds: float) -> Row:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    case = zoo.case_for(name)
    model = case.fetch(folder)
    job, wall_s = tune(case.flags, model, folder, "first", seconds)
    second, second_wall_s = tune(case.flags, model, folder, "second", seconds)

    paths, feeds = {"ours": folder / "first", "theirs": model}, case.feeds(np.random.default_rng(1))
    times, results = time_in_turns(paths, feeds, folder)
    ours, theirs = results["ours"], results["theirs"]
    if case.decodes:
        agreement = f"{np.cumprod(np.equal(ours[0], theirs[0])).sum()} of {ours[0].size} tokens"
    else:
        agreement = f"{largest_error(ours, theirs):.0e}"
    spent = {t["name"]: t["calls"] * (t["best_latency_s"] or 0) for t in job["tasks"]}
    heaviest = sorted(spent, key=lambda kernel: -spent[kernel])[:_HEAVIEST]
    return Row(
        seconds=seconds,
        wall_s=wall_s,
        tasks=len(job["tasks"]),
        trials=job["trials"],
        latency_s=statistics.median(times["ours"]),
        onnxruntime_s=statistics.median(times["theirs"]),
        ratio=1 / speed(times["ours"], times["theirs"]),
        reported_ratio=job["model"]["latency_s"] / job["model"]["onnxruntime_latency_s"],
        agreement=agreement,
        second_trials=second["trials"],
        second_wall_s=second_wall_s,
        heaviest={kernel: spent[kernel] / (sum(spent.values()) or 1) for kernel in heaviest},
    )


def largest_error(outputs: Sequence[Any], exact: Sequence[Any]) -> float:
    """As a share of the largest value. An output of another shape is wholly wrong."""
    return max(
        float(np.abs(a - b).max() / np.abs(b).max()) if a.shape == b.shape else 1
        for a, b in zip(outputs, exact, strict=True)
    )


def norm_of_error(outputs: Sequence[Any], exact: Sequence[Any]) -> float:
    """Over the norm of the exact ones. It varies less from input to input than the largest does."""
    ours, theirs = (np.concatenate([x.ravel() for x in side]) for side in (outputs, exact))
    return float(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs))


def time_in_turns(
    paths: Mapping[str, Path],
    feeds: list[zoo.Feed],
    folder: Path,
    openvino_hints: Mapping[str, str] = {},
) -> tuple[dict[str, list[float]], dict[str, list[Any]]]:
    """Each side's time for all the feeds in each round, and its first output for each feed."""
    (samples := folder / "feeds.pickle").write_bytes(pickle.dumps(feeds))
    outputs = {name: folder / f"{name}.pickle" for name in paths}
    contenders = {
        name: [str(paths[name]), str(outputs[name]), openvino_hints.get(name, "")] for name in paths
    }
    times = interleave(str(samples), contenders, "benchmarks.models.contender")
    return times, {name: pickle.loads(path.read_bytes()) for name, path in outputs.items()}


def tune(
    flags: Sequence[str],
    model: Path,
    folder: Path,
    out: str,
    seconds: float,
    python: str = sys.executable,
) -> tuple[Any, float]:
    """With the home that is in the folder. Returns the job's result, and the wall time."""
    folder.mkdir(parents=True, exist_ok=True)
    command = [python, "-P", "-m", "tunefleet", "tune", str(model), *flags]
    command += [f"--seconds={seconds}", f"--out={folder / out}"]
    environment = {k: v for k, v in os.environ.items() if not k.startswith("TUNEFLEET")}
    environment["TUNEFLEET_HOME"] = str(folder / "home")
    started = time.monotonic()
    with (folder / f"{out}.log").open("w") as log:
        subprocess.run(command, env=environment, stdout=log, stderr=log, check=True)
    return json.loads((folder / out / "result.json").read_text()), time.monotonic() - started
