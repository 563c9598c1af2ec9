"""Runs a model as its user would: in a session, or in a peer with every optimisation."""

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


def _in_openvino(path: str, feeds: list[Feed], hint: str) -> Callable[[], list[Any]]:
    """Likewise, and the bounds of the others."""
    import openvino

    core, shapes = openvino.Core(), {}
    for name in feeds[0]:
        axes = zip(*(feed[name].shape for feed in feeds), strict=True)
        shapes[name] = openvino.PartialShape([openvino.Dimension(min(n), max(n)) for n in axes])
    (model := core.read_model(path)).reshape(shapes)
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": hint,
        "INFERENCE_NUM_THREADS": len(os.sched_getaffinity(0)),
        "ENABLE_HYPER_THREADING": True,
    }
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda: [request.infer(feed, share_inputs=True)[0] for feed in feeds]


def _runner(path: str, feeds: list[Feed], openvino_hint: str) -> Callable[[], list[Any]]:
    if openvino_hint:
        return _in_openvino(path, feeds, openvino_hint)
    is_theirs = path.endswith(".onnx")
    session = _in_onnxruntime(path, feeds) if is_theirs else Session(path)
    part, prompt = next(iter(feeds[0].items()))
    if part not in decoding.PARTS:
        return lambda: [session.run(None, feed)[0] for feed in feeds]
    longest = prompt.size + decoding.TOKENS
    step = decoding.in_onnxruntime(session, longest) if is_theirs else decoding.in_session(session)
    decode = decoding.PARTS[part](step, prompt)
    return lambda: [decode()]


def main(samples: str, path: str, output: str, openvino_hint: str) -> None:
    run = _runner(path, pickle.loads(Path(samples).read_bytes()), openvino_hint)
    Path(output).write_bytes(pickle.dumps(run()))
    # Ours runs as it comes, and theirs at its best.
    serve(run, [], pinned=path.endswith(".onnx"))


if __name__ == "__main__":
    main(*sys.argv[1:])
