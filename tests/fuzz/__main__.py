"""Tries many generated models, and fails if one comes out wrong. `make fuzz` runs it."""

import argparse
import collections
import os
import sys

os.environ.update(TVM_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", ORT_DISABLE_TELEMETRY="1")

import onnx
import onnxruntime

from tests.fuzz import on_gpu
from tests.fuzz.cases import draw, judge
from tests.fuzz.isolation import in_children
from tests.fuzz.recipes import RECIPES


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("operators", nargs="*", default=sorted(RECIPES), help="by default, all")
    parser.add_argument("--cases", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0, help="each operator's first seed")
    parser.add_argument("--show", action="store_true", help="print each model")
    parser.add_argument("--gpu", action="store_true", help="emulated, if there is none")
    options = parser.parse_args()
    onnxruntime.set_default_logger_severity(3)
    counts = collections.Counter()
    turns = (divmod(number, len(options.operators)) for number in range(options.cases))
    cases = [(options.operators[n], options.seed + turn, options) for turn, n in turns]
    for (operator, seed, _), outcome in zip(cases, in_children(_try, cases), strict=True):
        counts[outcome.verdict] += 1
        if outcome.detail:
            print(f"{outcome.verdict}: {operator} --seed {seed}: {outcome.detail}", flush=True)
    print(", ".join(f"{counts[verdict]} {verdict}" for verdict in ("right", "refused", "wrong")))
    return 1 if counts["wrong"] else 0


def _try(operator, seed, options):
    graph = draw(operator, seed)
    if options.show:
        print(onnx.printer.to_text(graph.model()), flush=True)
    return (on_gpu.judge if options.gpu else judge)(graph)


if __name__ == "__main__":
    sys.exit(main())
