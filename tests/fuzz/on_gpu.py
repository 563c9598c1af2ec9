"""Takes a graph through the path for GPUs, with random schedules, on a GPU or its stand-in."""

import pickle
import tempfile
from contextlib import suppress
from pathlib import Path

from tests.fuzz.cases import Outcome, compare, feeds_of, parse
from tests.support import gpus, onnx_models
from tunefleet.host.gpus import NoGpu, find_gpus

_IN_A_SESSION = """
import pickle, sys
from pathlib import Path
from tunefleet_runtime import Session
session, exchange = Session(sys.argv[1]), Path(sys.argv[2])
feeds = pickle.loads(exchange.read_bytes())
exchange.write_bytes(pickle.dumps({kind: session.run(None, feed) for kind, feed in feeds.items()}))
"""


def judge(graph):
    if isinstance(parsed := parse(graph, for_cpu=False), Outcome):
        return parsed
    if parsed.model.obstacle:
        return Outcome("refused", f"it has {parsed.model.obstacle}")
    choices = [graph.rng.randrange(len(site.implementations)) for site in parsed.model.plan.sites]
    with tempfile.TemporaryDirectory() as name, gpus.GpuBench(Path(name), _real_gpu()) as bench:
        # Like a search, it passes over what TVM refuses.
        library = bench.build_model(parsed, choices, seed=graph.rng.random(), skipped=Exception)
        (exchange := Path(name, "arrays")).write_bytes(pickle.dumps(feeds_of(graph)))
        bench.python(_IN_A_SESSION, library, exchange)
        results = pickle.loads(exchange.read_bytes())
    return compare(graph, lambda kind: onnx_models.arrays_of(results[kind])) or Outcome("right")


def _real_gpu():
    with suppress(NoGpu):
        return find_gpus()[0]
