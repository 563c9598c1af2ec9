"""Conversions of products, windows and normalisations, where TVM's are wrong or hinder fusion."""

from typing import Any

import numpy as np
from tvm import relax
from tvm.relax import op

from tunefleet.core import dtypes
from tunefleet.models.operators.source import Source, Unsupported, fixed_shape


def gemm(source: Source) -> Any:
    """With a beta of 0 the third operand is not read, so its NaNs do not count."""
    return source.by_tvm(*source.inputs[: 3 if source.attributes.get("beta", 1) else 2])


def dropout(source: Source) -> Any:
    ratio, training = source.stored(1), source.stored(2)
    if training is not None and training.any() and (ratio is None or ratio.any()):
        raise Unsupported("it is in training mode, and so random; export the model for inference")
    return relax.Tuple([source.x, op.ones_like(source.x, "bool")])


def pool(source: Source) -> Any:
    result = source.builder.normalize(_padded_pool(source))
    if min((fixed_shape(result) or (1, 1, 1))[2:]) < 1:
        raise Unsupported("its window is larger than its input; give the model a larger --shape")
    return result


def _padded_pool(source: Source) -> Any:
    """TVM's automatic padding is wrong for SAME_LOWER, and for windows with gaps."""
    mode = source.attributes.get("auto_pad", "NOTSET")
    if mode == "NOTSET":
        return source.by_tvm()
    sizes, strides = np.array(source.shape[2:]), np.array(source.attributes.get("strides", 1))
    span = _span(source, source.attributes["kernel_shape"])
    total = np.maximum((-(-sizes // strides) - 1) * strides + span - sizes, 0) * (mode != "VALID")
    return source.by_tvm(auto_pad="NOTSET", pads=_shared_out(total, mode))


def lp_pool(source: Source) -> Any:
    """TVM scales an average, which counts too few pixels where a window passes the padding."""
    if source.attributes.get("ceil_mode"):
        raise Unsupported("its ceil_mode is 1; pad its input instead")
    return pool(source)


def conv_transpose(source: Source) -> Any:
    """TVM ignores `output_shape`, which decides the padding."""
    if (wanted := source.attributes.get("output_shape")) is None:
        return source.by_tvm()
    sizes, kernel = np.array(source.shape[2:]), (fixed_shape(source.inputs[1]) or ())[2:]
    extra = np.zeros_like(sizes) + source.attributes.get("output_padding", 0)
    full = (sizes - 1) * source.attributes.get("strides", 1) + _span(source, kernel) + extra
    total = full - wanted[-len(sizes) :]
    pads = _shared_out(np.maximum(total, 0), source.attributes.get("auto_pad", "NOTSET"))
    extra = (extra + np.maximum(-total, 0)).tolist()
    return source.by_tvm(auto_pad="NOTSET", pads=pads, output_padding=extra)


def _span(source: Source, kernel: Any) -> Any:
    return (np.array(kernel) - 1) * source.attributes.get("dilations", 1) + 1


def _shared_out(total: Any, mode: str) -> list[int]:
    """The padding before each axis, and then after each."""
    before = total // 2 if mode == "SAME_UPPER" else total - total // 2
    return [*before.tolist(), *(total - before).tolist()]


def batch_norm(source: Source) -> Any:
    if source.outputs > 1 and not source.attributes.get("training_mode"):
        raise Unsupported("it gives training statistics; export the model for inference")
    stored = [x.astype("float64") for n in range(1, 5) if (x := source.stored(n)) is not None]
    if source.attributes.get("training_mode") or len(stored) < 4:
        # TVM's momentum is the share of the new statistics, and ONNX's that of the old.
        return source.by_tvm(momentum=1 - source.attributes.get("momentum", 0.9))
    gamma, beta, mean, variance = stored
    scale = gamma / np.sqrt(variance + source.attributes.get("epsilon", 1e-5))
    shape = (-1, *[1] * (source.x.ty.ndim - 2))
    factor, offset = (source.number(x.reshape(shape)) for x in (scale, beta - mean * scale))
    return op.add(op.multiply(source.x, factor), offset)


def layer_norm(source: Source) -> Any:
    """TVM takes the axes from the scale's shape, and gives zeros for the statistics."""
    axis, shape = source.axis(-1), fixed_shape(source.x)
    affine = [x for x in source.inputs[1:] if x is not None]
    if source.outputs == len(source.node.output) == 1 and (
        shape is not None and all(fixed_shape(x) == shape[axis:] for x in affine)
    ):
        return source.by_tvm()
    axes, emit = list(range(axis, source.x.ty.ndim)), source.builder.normalize
    dtype = dtypes.wide(source.dtype)
    x = emit(op.astype(source.x, dtype))
    mean = emit(op.mean(x, axes, True))
    centred = emit(op.subtract(x, mean))
    variance = op.mean(op.multiply(centred, centred), axes, True)
    epsilon = relax.const(source.attributes.get("epsilon", 1e-5), dtype)
    inverse = emit(op.divide(relax.const(1, dtype), op.sqrt(op.add(variance, epsilon))))
    result = op.astype(op.multiply(centred, inverse), source.dtype)
    for apply, operand in zip((op.multiply, op.add), affine, strict=False):
        result = apply(result, operand)
    return relax.Tuple([result, op.astype(mean, "float32"), op.astype(inverse, "float32")])


def rms_norm(source: Source) -> Any:
    """TVM cannot compile one that leaves no axis."""
    if source.axis(-1):
        return source.by_tvm()
    return op.squeeze(source.by_tvm(op.expand_dims(source.x, 0), source.inputs[1], axis=1), [0])


def roi_align(source: Source) -> Any:
    """TVM takes the half pixel off before it scales the regions, and not after."""
    image, regions, batches = source.inputs
    scaled = op.multiply(regions, source.setting("spatial_scale", 1))
    return source.by_tvm(image, scaled, batches, spatial_scale=1.0)
