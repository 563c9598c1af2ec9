"""Runs each tuner as a user would, and records what it had found when."""

import json
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel
from sqlalchemy import select

from benchmarks.cases import Case
from benchmarks.interleave import environment
from tunefleet_db.engine import Database
from tunefleet_db.tables import Finalist, Link, Trial

STOCK_TRIALS = 256
_STOCK_POLL_S = 0.5
_START_AND_EXPORT_S = 3.0
_RACE_SHARE, _SHORTEST_RACE_S, _LONGEST_RACE_S = 0.12, 2.0, 6.0


class Run(BaseModel):
    folder: Path
    """Holds the run's `JSONDatabase`."""
    wall_s: float
    stored_at_s: list[float]
    """For each trial."""


class OurRun(Run):
    share_of_limit: float | None
    reported_over_anchor: float | None
    anchor: Path


def run_stock(
    case: Case, target: dict[str, object], folder: Path, variant: str, trials: int = STOCK_TRIALS
) -> Run:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    # Stock's own way of being told which parameters it may lay out anew.
    marked = case.function.with_attr("layout_free_buffers", list(case.constants))
    (script := folder / "workload.py").write_text(marked.script())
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
    return Run(folder=folder, wall_s=time.monotonic() - started, stored_at_s=stored_at)


def search_seconds(wall_s: float) -> float:
    """`--seconds` bounds neither start-up, the final race nor the export."""
    available_s = wall_s - _START_AND_EXPORT_S
    race_s = min(max(_RACE_SHARE * available_s, _SHORTEST_RACE_S), _LONGEST_RACE_S)
    return max(available_s - race_s, 1)


def run_ours(case: Case, folder: Path, *budget: object) -> OurRun:
    """From an empty database."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    home, job_file = folder / "home", folder / "job.json"
    constants = [case.function.params[n].name for n in case.constants]
    workload = {"tvmscript": case.function.script(), "constants": constants}
    job_file.write_text(json.dumps({"workloads": [workload]}))
    command = [
        sys.executable,
        "-m",
        "tunefleet",
        "tune",
        job_file,
        *budget,
        "--out",
        folder / "out",
    ]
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
        saved = {"module": link.task.workload.module_json, "target": target, "trace": anchor.trace}
        (path := folder / "anchor.json").write_text(json.dumps(saved))
        (task,), anchor_s = job["tasks"], raced.latency_s if raced else None
        return OurRun(
            folder=folder / "out",
            wall_s=wall_s,
            stored_at_s=[t.finished_at.timestamp() - started for t in trials if t.finished_at],
            share_of_limit=task["share_of_limit"],
            reported_over_anchor=anchor_s and task["best_latency_s"] / anchor_s,
            anchor=path,
        )
