"""Records `trials.jsonl` on an idle machine: python -m tests.data.record_trials

Run it again when a schedule space's decisions change their meaning.
"""

import json
import random
import tempfile
from pathlib import Path

from tests.support import kernels
from tests.support.program import Site
from tunefleet.compiler import traces
from tunefleet.search.choices import Chooser
from tunefleet.search.cpu.space import DeviceSpace
from tunefleet.search.rules.stock import StockSpace

OPERATOR = {"op": "matmul", "params": {"m": 128, "n": 192, "k": 256}}
COUNT = 150


def main():
    module = kernels.module_of(kernels.parse(**OPERATOR)[0])
    rng, points = random.Random(0), {}
    for space in (DeviceSpace(module, kernels.HARDWARE), StockSpace(module, kernels.HARDWARE)):
        goal = len(points) + COUNT
        while len(points) < goal:
            candidate = space.candidate(Chooser(rng))
            trace = json.dumps(traces.encode(space.schedule(candidate).trace))
            points[trace] = space.name, candidate.decisions
    with tempfile.TemporaryDirectory() as folder, Site(Path(folder)).up() as cluster:
        workload = OPERATOR | {"traces": [json.loads(trace) for trace in points]}
        measured = cluster.trials(cluster.tune(workload, trials=len(points))["id"])
    lines = [
        json.dumps([*points[json.dumps(trial["trace"])], round(trial["anchor_ratio"], 4)])
        for trial in measured
        if trial["outcome"] == "ok"
    ]
    header = json.dumps({"workload": OPERATOR, "hardware": kernels.HARDWARE.model_dump()})
    Path(__file__).with_name("trials.jsonl").write_text("\n".join([header, *lines, ""]))


if __name__ == "__main__":
    main()
