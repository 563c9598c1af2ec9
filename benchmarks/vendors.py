"""The suite's operators in onnxruntime and OpenBLAS, each in its own best layout."""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tunefleet.core.catalog import OperatorCall


class Kernel(NamedTuple):
    run: Callable[[], object]
    result: Callable[[], Any]


def libraries_for(call: OperatorCall) -> list[str]:
    has_weights = call.name == "matmul" or "kh" in call.params
    return [
        "onnxruntime",
        *(["onnxruntime_constant"] if has_weights else []),
        *(["openblas"] if call.name.endswith("matmul") else []),
    ]


def openblas(call: OperatorCall, arrays: list[Any]) -> Kernel:
    a, b, out = arrays[0], arrays[1], np.empty_like(arrays[-1])
    if call.params.get("transpose_b"):
        b = b.swapaxes(1, 2)
    return Kernel(lambda: np.matmul(a, b, out=out), lambda: out)


def onnxruntime(call: OperatorCall, arrays: list[Any], constant_weights: bool = False) -> Kernel:
    import onnxruntime as runtime
    from onnx import TensorProto, helper, numpy_helper

    params, inputs, out = call.params, arrays[:-1], np.empty_like(arrays[-1])
    result = out
    if "kh" in params:
        inputs = [inputs[0].transpose(0, 3, 1, 2).copy(), inputs[1].transpose(3, 2, 0, 1).copy()]
        out = out.transpose(0, 3, 1, 2).copy()
        result = out.transpose(0, 2, 3, 1)
        window: dict[str, Any] = {
            "strides": [params["stride"]] * 2,
            "pads": [params["padding"]] * 4,
        }
        groups = params.get("groups") or params["c"]
        nodes = [helper.make_node("Conv", ["x0", "x1"], ["y"], group=groups, **window)]
    elif call.name == "softmax":
        nodes = [helper.make_node("Softmax", ["x0"], ["y"])]
    elif params.get("transpose_b"):
        transpose = helper.make_node("Transpose", ["x1"], ["t"], perm=[0, 2, 1])
        nodes = [transpose, helper.make_node("MatMul", ["x0", "t"], ["y"])]
    else:
        nodes = [helper.make_node("MatMul", ["x0", "x1"], ["y"])]

    feeds = {f"x{position}": array for position, array in enumerate(inputs)}
    weights = [numpy_helper.from_array(feeds.pop("x1"), "x1")] if constant_weights else []
    declared = [
        helper.make_tensor_value_info(name, TensorProto.FLOAT, array.shape)
        for name, array in (feeds | {"y": out}).items()
    ]
    graph = helper.make_graph(nodes, "kernel", declared[:-1], declared[-1:], weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    options = runtime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    session = runtime.InferenceSession(model.SerializeToString(), options)
    binding = session.io_binding()
    for name, array in feeds.items():
        binding.bind_cpu_input(name, array)
    binding.bind_ortvalue_output("y", runtime.OrtValue.ortvalue_from_numpy(out))
    return Kernel(lambda: (session.run_with_iobinding(binding), feeds), lambda: result)


LIBRARIES: dict[str, Callable[[OperatorCall, list[Any]], Kernel]] = {
    "openblas": openblas,
    "onnxruntime": onnxruntime,
    "onnxruntime_constant": lambda call, arrays: onnxruntime(call, arrays, constant_weights=True),
}
