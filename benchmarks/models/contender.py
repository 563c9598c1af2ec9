"""Runs a model as its user would: in a session, or in onnxruntime with every optimisation."""

import os
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnx

from benchmarks.contender import serve
from benchmarks.models import decoding
from benchmarks.models.zoo import Feed
from tunefleet_runtime import Session


def _in_onnxruntime(path: str, feeds: list[Feed]) -> Any:
    """It is told each size that all the feeds have."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = len(os.sched_getaffinity(0)), 3
    for value in onnx.load(path, load_external_data=False).graph.input:
        for axis, dim in enumerate(value.type.tensor_type.shape.dim):
            sizes = {feed[value.name].shape[axis] for feed in feeds if value.name in feed}
            if dim.dim_param and len(sizes) == 1:
                options.add_free_dimension_override_by_name(dim.dim_param, *sizes)
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])


def _runner(path: str, feeds: list[Feed]) -> Callable[[], list[Any]]:
    is_theirs = path.endswith(".onnx")
    session = _in_onnxruntime(path, feeds) if is_theirs else Session(path)
    if (prompt := feeds[0].get("prompt")) is None:
        return lambda: [session.run(None, feed)[0] for feed in feeds]
    decode = (decoding.in_onnxruntime if is_theirs else decoding.in_session)(session, prompt)
    return lambda: [decode()]


def main(samples: str, path: str, output: str) -> None:
    run = _runner(path, pickle.loads(Path(samples).read_bytes()))
    Path(output).write_bytes(pickle.dumps(run()))
    # Ours runs as it comes, and theirs at its best.
    serve(run, [], pinned=path.endswith(".onnx"))


if __name__ == "__main__":
    main(*sys.argv[1:])
