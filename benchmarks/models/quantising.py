"""Makes quantised files with onnxruntime's own tools, as its manual advises."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from types import SimpleNamespace

import onnx
from onnxruntime import quantization

from tunefleet.core.tensors import Array

_FIRST_OPSET_WITH_AXES = 13


def static(floats: Path, samples: Iterable[Mapping[str, Array]]) -> Path:
    """For convolutional networks: the QDQ form, with the unsigned bytes that suit x86 best."""
    model, feeds = onnx.load(floats), iter(samples)
    if model.opset_import[0].version < _FIRST_OPSET_WITH_AXES:
        model = onnx.version_converter.convert_version(model, _FIRST_OPSET_WITH_AXES)
    prepared, path = floats.with_name("prepared.onnx"), floats.with_name("int8.onnx")
    onnx.save(model, path)
    quantization.quant_pre_process(path, prepared, skip_symbolic_shape=True)
    quantization.quantize_static(
        prepared,
        path,
        SimpleNamespace(get_next=lambda: next(feeds, None)),
        per_channel=True,
        activation_type=quantization.QuantType.QUInt8,
    )
    return path


def dynamic(floats: Path) -> Path:
    """For transformers: each matmul's input is scaled to fit as the model runs."""
    model = onnx.load(floats)
    # The quantiser transposes some weights, and then trips over their declared shapes.
    del model.graph.value_info[:]
    path = floats.with_name("int8.onnx")
    quantization.quantize_dynamic(model, path, op_types_to_quantize=["MatMul"], per_channel=True)
    return path
