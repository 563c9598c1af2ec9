"""Runs a model as its user would: in stock TVM, or in onnxruntime with every optimisation."""

import os
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx

from benchmarks.contender import serve
from tunefleet.core.tensors import Array


def _in_tvm(library: str, inputs: dict[str, Array]) -> tuple[Callable[[], Any], Array]:
    import tvm

    main = tvm.relax.VirtualMachine(tvm.runtime.load_module(library), tvm.cpu())["main"]
    tensors = [tvm.runtime.tensor(array) for array in inputs.values()]
    return lambda: main(*tensors), main(*tensors).numpy()


def _in_onnxruntime(path: str, inputs: dict[str, Array]) -> tuple[Callable[[], Any], Array]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = len(os.sched_getaffinity(0)), 3
    for value in onnx.load(path).graph.input:
        for axis, dim in enumerate(value.type.tensor_type.shape.dim):
            if dim.dim_param:
                size = inputs[value.name].shape[axis]
                options.add_free_dimension_override_by_name(dim.dim_param, size)
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return lambda: session.run(None, inputs), session.run(None, inputs)[0]


def main(samples: str, path: str, output: str) -> None:
    with np.load(samples) as archive:
        inputs = dict(archive)
    run, result = (_in_tvm if path.endswith(".so") else _in_onnxruntime)(path, inputs)
    np.save(output, result)
    serve(run, [])


if __name__ == "__main__":
    main(*sys.argv[1:])
