"""The suite's operators in onnxruntime, OpenVINO and OpenBLAS, with their constants built in."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from benchmarks.cases import Case


class Kernel(NamedTuple):
    run: Callable[[], object]
    result: Callable[[], Any]


class _Model(NamedTuple):
    content: bytes
    feeds: dict[str, Any]
    out: Any
    result: Any
    """The same memory, in the case's order of axes."""


def libraries_for(case: Case) -> list[str]:
    """Each tries the layouts that could be its best."""
    others = {"openvino_channels_last": case.orders, "openblas": case.transposed}
    return ["onnxruntime", "openvino", *(name for name, applies in others.items() if applies)]


def openblas(case: Case, arrays: list[Any]) -> Kernel:
    assert case.transposed
    a, b = (x.mT if t else x for x, t in zip(arrays, case.transposed, strict=False))
    out = np.empty_like(arrays[-1])
    return Kernel(lambda: np.matmul(a, b, out=out), lambda: out)


def onnxruntime(case: Case, arrays: list[Any]) -> Kernel:
    import onnxruntime as runtime

    model, options = _model(case, arrays), runtime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    session = runtime.InferenceSession(model.content, options)
    binding = session.io_binding()
    for name, array in model.feeds.items():
        binding.bind_cpu_input(name, array)
    binding.bind_ortvalue_output("y", runtime.OrtValue.ortvalue_from_numpy(model.out))
    return Kernel(lambda: session.run_with_iobinding(binding), lambda: model.result)


def openvino(case: Case, arrays: list[Any], keeps_layout: bool = False) -> Kernel:
    import openvino as runtime

    model, core = _model(case, arrays, keeps_layout), runtime.Core()
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": len(os.sched_getaffinity(0)),
        "ENABLE_HYPER_THREADING": True,
    }
    compiled = core.compile_model(core.read_model(model.content), "CPU", settings)
    request = compiled.create_infer_request()
    for name, array in model.feeds.items():
        # Its own tensors, since its kernels may reach past the end of one that it is lent.
        request.get_tensor(name).data[...] = array

    def result() -> Any:
        model.out[...] = request.get_output_tensor().data
        return model.result

    return Kernel(lambda: request.infer(share_outputs=True), result)


def _model(case: Case, arrays: list[Any], keeps_layout: bool = False) -> _Model:
    """With `keeps_layout`, the graph transposes its inputs and its output itself."""
    orders = [case.orders.get(n, tuple(range(x.ndim))) for n, x in enumerate(arrays)]
    *inputs, out = (x.transpose(order).copy() for x, order in zip(arrays, orders, strict=True))
    weights = [numpy_helper.from_array(inputs[n], f"x{n}") for n in case.constants]
    feeds = {f"x{n}": x for n, x in enumerate(inputs) if n not in case.constants}
    back, nodes, output = np.argsort(orders[-1]).tolist(), [*case.nodes], "y"
    result = out.transpose(back)
    if keeps_layout:
        feeds, output, out = {"image": arrays[0]}, "result", np.empty_like(arrays[-1])
        nodes.insert(0, helper.make_node("Transpose", ["image"], ["x0"], perm=orders[0]))
        nodes.append(helper.make_node("Transpose", ["y"], [output], perm=back))
        result = out
    declared = [
        helper.make_tensor_value_info(name, TensorProto.FLOAT, array.shape)
        for name, array in (feeds | {output: out}).items()
    ]
    graph = helper.make_graph(nodes, "kernel", declared[:-1], declared[-1:], weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    return _Model(model.SerializeToString(), feeds, out, result)


LIBRARIES: dict[str, Callable[[Case, list[Any]], Kernel]] = {
    "openblas": openblas,
    "onnxruntime": onnxruntime,
    "openvino": openvino,
    "openvino_channels_last": partial(openvino, keeps_layout=True),
}
