"""Runs a model as its user would: in a session, or in onnxruntime with every optimisation."""

import os
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx

from benchmarks.contender import serve
from tunefleet.core.tensors import Array
from tunefleet_runtime import Session


def _in_session(folder: str, inputs: dict[str, Array]) -> tuple[Callable[[], Any], Array]:
    session = Session(folder)
    return lambda: session.run(None, inputs), session.run(None, inputs)[0]


def _in_onnxruntime(path: str, inputs: dict[str, Array]) -> tuple[Callable[[], Any], Array]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = len(os.sched_getaffinity(0)), 3
    for value in onnx.load(path, load_external_data=False).graph.input:
        for axis, dim in enumerate(value.type.tensor_type.shape.dim):
            if dim.dim_param:
                size = inputs[value.name].shape[axis]
                options.add_free_dimension_override_by_name(dim.dim_param, size)
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return lambda: session.run(None, inputs), session.run(None, inputs)[0]


def main(samples: str, path: str, output: str) -> None:
    with np.load(samples) as archive:
        inputs = dict(archive)
    is_theirs = path.endswith(".onnx")
    run, result = (_in_onnxruntime if is_theirs else _in_session)(path, inputs)
    np.save(output, result)
    # Ours runs as it comes, and theirs at its best.
    serve(run, [], pinned=is_theirs)


if __name__ == "__main__":
    main(*sys.argv[1:])
