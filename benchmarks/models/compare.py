"""Tunes one model from an empty database, twice, and checks the library for itself."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel

from benchmarks.interleave import interleave, speed
from benchmarks.models import zoo

_TOKEN_IDS = 30_000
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
    relative_error: float
    second_trials: int
    second_wall_s: float
    heaviest: dict[str, float]
    """The kernels with the largest shares of the summed time."""


def compare(name: str, folder: Path, seconds: float) -> Row:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    model = zoo.fetch(name, folder)
    job, wall_s = tune(name, model, folder, "first", seconds)
    second, second_wall_s = tune(name, model, folder, "second", seconds)

    samples, outputs = folder / "inputs.npz", [folder / f"{n}.npy" for n in ("ours", "theirs")]
    np.savez(samples, **{each["name"]: _fresh_input(each) for each in job["model"]["inputs"]})
    paths = {"ours": folder / "first", "theirs": model}
    contenders = {n: [str(paths[n]), str(out)] for n, out in zip(paths, outputs, strict=True)}
    times = interleave(str(samples), contenders, "benchmarks.models.contender")
    ours, theirs = map(np.load, outputs)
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
        relative_error=float(np.abs(ours - theirs).max() / np.abs(theirs).max()),
        second_trials=second["trials"],
        second_wall_s=second_wall_s,
        heaviest={kernel: spent[kernel] / (sum(spent.values()) or 1) for kernel in heaviest},
    )


def tune(
    name: str, model: Path, folder: Path, out: str, seconds: float, python: str = sys.executable
) -> tuple[Any, float]:
    """With the home that is in the folder. Returns the job's result, and the wall time."""
    shapes = [f"--shape={k}={'x'.join(map(str, v))}" for k, v in zoo.SHAPES.get(name, {}).items()]
    command = [python, "-P", "-m", "tunefleet", "tune", str(model), *shapes]
    command += [f"--seconds={seconds}", f"--out={folder / out}"]
    environment = {k: v for k, v in os.environ.items() if not k.startswith("TUNEFLEET")}
    environment["TUNEFLEET_HOME"] = str(folder / "home")
    started = time.monotonic()
    with (folder / f"{out}.log").open("w") as log:
        subprocess.run(command, env=environment, stdout=log, stderr=log, check=True)
    return json.loads((folder / out / "result.json").read_text()), time.monotonic() - started


def _fresh_input(argument: dict[str, Any]) -> Any:
    """Not those that the job was checked on."""
    rng, shape = np.random.default_rng(1), argument["shape"]
    if argument["dtype"].startswith("float"):
        return rng.normal(size=shape).astype(argument["dtype"])
    limit = _TOKEN_IDS if argument["name"] == "input_ids" else 2
    return rng.integers(0, limit, shape, argument["dtype"])
