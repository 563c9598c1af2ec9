"""How long a model's job takes beyond its budget, in turns with the first release."""

import shutil
import statistics
import sys
from collections import defaultdict
from pathlib import Path

from benchmarks import releases
from benchmarks.models import zoo
from benchmarks.models.compare import tune

_MODEL, _SECONDS = "resnet50", 30
_MEASURES = f"Wall time beyond `--seconds {_SECONDS}`", "A second, reused job"


def report(folder: Path, rounds: int) -> str:
    folder.mkdir(parents=True, exist_ok=True)
    model = zoo.case_for(_MODEL).fetch(folder)
    sides = {"release": str(releases.install(releases.FIRST).python), "today": sys.executable}
    times: dict[tuple[str, str], list[float]] = defaultdict(list)
    phases: dict[str, list[float]] = defaultdict(list)
    for number in range(rounds):
        for side in sorted(sides, reverse=bool(number % 2)):
            shutil.rmtree(own := folder / side, ignore_errors=True)
            own.mkdir()
            for measure, out, budget_s in zip(
                _MEASURES, ("first", "second"), (_SECONDS, 0), strict=True
            ):
                job, wall_s = tune((), model, own, out, _SECONDS, sides[side])
                times[measure, side].append(wall_s - budget_s)
                for phase, seconds in job["model"].get("phases_s", {}).items():
                    phases[f"{out} job, {phase}"].append(seconds)
    lines = ["| ResNet-50 | release | today | today over the release |", "| --- " * 4 + "|"]
    for measure in _MEASURES:
        then, now = (times[measure, side] for side in sides)
        ratio = statistics.median(b / a for a, b in zip(then, now, strict=True))
        medians = " | ".join(f"{statistics.median(each):.0f} s" for each in (then, now))
        lines.append(f"| {measure} | {medians} | {ratio:.2f} |")
    lines += ["", "; ".join(f"{name} {statistics.median(s):.1f} s" for name, s in phases.items())]
    return "\n".join(lines)
