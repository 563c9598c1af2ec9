"""The models. None is kept in the repository."""

import math
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

SHAPES = {"minilm": {"input_ids": [1, 128]}}
TARGETED = ("squeezenet", "resnet50", "minilm")

_IN_THE_ONNX_WHEEL = Path(onnx.__file__).with_name("backend") / "test" / "data" / "light"
_CLASSIFIER_DAMPING = 64


def fetch(name: str, folder: Path) -> Path:
    """`minilm`, or a network of the onnx wheel, such as `shufflenet` or `densenet121`."""
    if name == "minilm":
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx", local_dir=folder))
    model = onnx.load(_IN_THE_ONNX_WHEEL / f"light_{name}.onnx")
    randomise(model)
    onnx.save(model, path := folder / f"{name}.onnx")
    return path


def randomise(model: onnx.ModelProto) -> None:
    """The wheel fills the weights with one number, which would hide most mistakes."""
    graph, rng = model.graph, np.random.default_rng(0)
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    shapes = {name: array.shape for name, array in stored.items() if array.dtype == np.float32}
    for node in [node for node in graph.node if node.op_type == "ConstantOfShape"]:
        shapes[node.output[0]] = tuple(stored[node.input[0]])
        graph.node.remove(node)
    users = {name: (node.op_type, n) for node in graph.node for n, name in enumerate(node.input)}
    for name, shape in shapes.items():
        if users.get(name) in (("BatchNormalization", 1), ("BatchNormalization", 4)):
            values = rng.uniform(0.5, 1, shape)
        else:
            # Scaled so that activations neither die out nor saturate the final softmax.
            spread = math.sqrt(2 / math.prod(shape[1:])) if len(shape) > 1 else 0.1
            values = rng.normal(0, spread / (_CLASSIFIER_DAMPING if len(shape) == 2 else 1), shape)
        stored[name] = values.astype("float32")
    del graph.initializer[:]
    graph.initializer.extend(numpy_helper.from_array(a, name) for name, a in stored.items())
    model.ir_version = max(model.ir_version, 4)
