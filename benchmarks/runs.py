"""Runs each tuner as a user would, and records what it had found when."""

import json
import shutil
import statistics
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel
from sqlalchemy import select

from benchmarks.interleave import environment
from tunefleet.core.ranking import anchors_time
from tunefleet_db.engine import Database
from tunefleet_db.tables import Finalist, Link, Trial

STOCK_TRIALS = 256
_STOCK_POLL_S = 0.5
_START_AND_EXPORT_S = 5.5
_RACE_SHARE, _LONGEST_RACE_S = 0.12, 6.0


class Run(BaseModel):
    folder: Path
    """Holds the run's `JSONDatabase`."""
    wall_s: float
    progress: list[tuple[float, float | None]]
    """For each trial, when it was stored and the tuner's own figure for it."""


class OurRun(Run):
    stop_reason: str
    target: dict[str, object]
    reported_over_anchor: float | None
    anchor: Path
    record_holders: dict[int, Path]
    """The traces that led at some time, by the number of trials spent then."""


def run_stock(
    script: Path, target: dict[str, object], folder: Path, variant: str, trials: int = STOCK_TRIALS
) -> Run:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    command = [
        sys.executable,
        "-m",
        "benchmarks.stock",
        script,
        json.dumps(target),
        folder,
        variant,
        trials,
    ]
    records, started = folder / "database_tuning_record.json", time.monotonic()
    stored_at: list[float] = []
    with (
        (folder / "output.log").open("w") as log,
        subprocess.Popen(
            list(map(str, command)), env=environment(), stdout=log, stderr=log
        ) as stock,
    ):
        while stock.returncode is None:
            with suppress(subprocess.TimeoutExpired):
                stock.wait(_STOCK_POLL_S)
            count = records.read_bytes().count(b"\n") if records.exists() else 0
            stored_at += [time.monotonic() - started] * (count - len(stored_at))
    if stock.returncode:
        raise RuntimeError(f"stock tuning failed; see {folder / 'output.log'}")
    wall_s = time.monotonic() - started
    times = [statistics.mean(json.loads(line)[1][1]) for line in records.read_text().splitlines()]
    return Run(folder=folder, wall_s=wall_s, progress=list(zip(stored_at, times, strict=True)))


def search_seconds(wall_s: float) -> float:
    """`--seconds` bounds neither start-up, the final race nor the export."""
    available_s = max(wall_s - _START_AND_EXPORT_S, 1)
    return available_s - min(_RACE_SHARE * available_s, _LONGEST_RACE_S)


def run_ours(script: Path, folder: Path, *budget: object, beside: OurRun | None = None) -> OurRun:
    """From an empty database, or from a copy of the one that `beside` left."""
    shutil.rmtree(folder, ignore_errors=True)
    home = folder / "home"
    if beside is not None:
        shutil.copytree(beside.folder.with_name("home"), home)
    command = [sys.executable, "-m", "tunefleet", "tune", script, *budget, "--out", folder / "out"]
    started = time.time()
    done = subprocess.run(
        [*map(str, command), "--json"],
        env=environment() | {"TUNEFLEET_HOME": str(home)},
        capture_output=True,
        text=True,
    )
    wall_s = time.time() - started
    if done.returncode:
        raise RuntimeError(f"tunefleet failed: {done.stderr}")
    job = json.loads(done.stdout)

    with Database(f"sqlite:///{home / 'tunefleet.db'}", pooled=False).read() as session:
        link = session.scalars(select(Link).filter_by(job_id=job["id"])).one()
        trials = session.scalars(select(Trial).filter_by(link_id=link.id).order_by(Trial.id)).all()
        anchor = next(trial for trial in trials if trial.is_anchor)
        raced = session.get(Finalist, (link.id, anchor.id))
        target = link.task.device_class.hardware.target

        def save(trial: Trial) -> Path:
            path, module = folder / f"trial-{trial.id}.json", link.task.workload.module_json
            path.write_text(json.dumps({"module": module, "target": target, "trace": trial.trace}))
            return path

        scale_s = anchors_time((trial.latency_s, trial.anchor_ratio) for trial in trials)
        progress, holders, best = [], {}, float("inf")
        for number, trial in enumerate(trials, start=1):
            ratio = trial.anchor_ratio if trial.outcome == "ok" else None
            stored_at = trial.finished_at.timestamp() - started if trial.finished_at else wall_s
            progress.append((stored_at, ratio and ratio * scale_s))
            if ratio is not None and ratio < best:
                best, holders[number] = ratio, save(trial)
        anchor_s = raced.latency_s if raced else None
        return OurRun(
            folder=folder / "out",
            wall_s=wall_s,
            progress=progress,
            stop_reason=job["stop_reason"],
            target=target,
            reported_over_anchor=anchor_s and job["tasks"][0]["best_latency_s"] / anchor_s,
            anchor=save(anchor),
            record_holders=holders,
        )


def time_to_import_tvm() -> float:
    times = []
    for _ in range(3):
        started = time.monotonic()
        subprocess.run([sys.executable, "-c", "import tvm"], env=environment(), check=True)
        times.append(time.monotonic() - started)
    return statistics.median(times)
