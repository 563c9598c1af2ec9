"""`make demo`'s job, in turns with the first release."""

import json
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

from benchmarks import releases
from benchmarks.interleave import environment
from benchmarks.report import table

_OPERATOR, _SECONDS, _ROUNDS = "matmul:m=512,n=512,k=512", 20, 3
_MEASURES = "Trials a second", f"Seconds beyond `--seconds {_SECONDS}`"


def report(folder: Path) -> str:
    sides = [str(releases.install(releases.FIRST).python), sys.executable]
    rounds = []
    for number in range(_ROUNDS):
        found = {python: _run(python, folder) for python in sides[:: (-1) ** number]}
        rounds.append([found[python] for python in sides])
    lines = []
    for n, measure in enumerate(_MEASURES):
        medians = (statistics.median(each[side][n] for each in rounds) for side in range(2))
        ratio = statistics.median(now[n] / then[n] for then, now in rounds)
        lines.append([measure, *(f"{median:.1f}" for median in medians), f"{ratio:.2f}"])
    return table(["The demo", "First release", "Today", "Ratio"], lines)


def _run(python: str, folder: Path) -> tuple[float, float]:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    command = [python, "-m", "tunefleet", "tune", _OPERATOR, f"--seconds={_SECONDS}", "--json"]
    settings, started = environment() | {"TUNEFLEET_HOME": str(folder / "home")}, time.monotonic()
    done = subprocess.run(command, cwd=folder, env=settings, capture_output=True, check=True)
    return json.loads(done.stdout)["trials"] / _SECONDS, time.monotonic() - started - _SECONDS
