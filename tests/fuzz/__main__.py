"""Tries many generated models, and fails if one comes out wrong. `make fuzz` runs it."""

import argparse
import collections
import multiprocessing
import os
import sys
import traceback

os.environ.update(TVM_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", ORT_DISABLE_TELEMETRY="1")

import onnx
import onnxruntime

from tests.fuzz.cases import Outcome, draw, judge
from tests.fuzz.recipes import RECIPES

_LIMIT_S = 300


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("operators", nargs="*", default=sorted(RECIPES), help="by default, all")
    parser.add_argument("--cases", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0, help="each operator's first seed")
    parser.add_argument("--show", action="store_true", help="print each model that is not right")
    options = parser.parse_args()
    onnxruntime.set_default_logger_severity(3)
    counts = collections.Counter()
    for number in range(options.cases):
        turn, position = divmod(number, len(options.operators))
        operator, seed = options.operators[position], options.seed + turn
        outcome = _in_a_child(operator, seed, options.show)
        counts[outcome.verdict] += 1
        if outcome.detail:
            print(f"{outcome.verdict}: {operator} --seed {seed}: {outcome.detail}", flush=True)
    print(", ".join(f"{counts[verdict]} {verdict}" for verdict in ("right", "refused", "wrong")))
    return 1 if counts["wrong"] else 0


def _in_a_child(*case):
    """A crash or a hang costs one case."""
    reader, writer = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=_try, args=(writer, *case))
    child.start()
    writer.close()
    try:
        return reader.recv() if reader.poll(_LIMIT_S) else Outcome("wrong", "it hung")
    except EOFError:
        return Outcome("wrong", "it crashed")
    finally:
        child.kill()
        child.join()


def _try(writer, operator, seed, show):
    graph = None
    try:
        graph = draw(operator, seed)
        outcome = judge(graph)
    except Exception:
        outcome = Outcome("wrong", traceback.format_exc(limit=-1).strip()[-500:])
    if show and graph and outcome.detail:
        print(onnx.printer.to_text(graph.model()), flush=True)
    writer.send(outcome)


if __name__ == "__main__":
    sys.exit(main())
