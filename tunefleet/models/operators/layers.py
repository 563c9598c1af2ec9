"""Windows, transposed convolutions and normalisations."""

import math
from collections.abc import Sequence

import onnx

from tunefleet.models import sizes
from tunefleet.models.formulas import Index, term, working_type
from tunefleet.models.graph import Tensor, Unsupported
from tunefleet.models.operators.registry import converts
from tunefleet.models.operators.source import Source
from tunefleet.models.primitives import elementwise as op
from tunefleet.models.primitives import movement as move
from tunefleet.models.primitives import windows
from tunefleet.models.primitives.reductions import normalize, reduce
from tunefleet.models.primitives.windows import Window
from tunefleet.models.sizes import Dim

WINDOW = "auto_pad dilations kernel_shape pads strides"
_STASH_TYPES = (onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE)


def scaled(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else op.multiply(x, factor)


def window_of(source: Source, size: Sequence[Dim]) -> Window:
    """From the node's attributes, over its first operand."""
    image, taps = source.x.shape[2:], [*map(sizes.low, size)]
    strides, dilation = (source.get(name, [1] * len(taps)) for name in ("strides", "dilations"))
    mode, padding = source.get("auto_pad", "NOTSET"), source.get("pads", [0, 0] * len(taps))
    if mode != "NOTSET":
        totals = [
            sizes.maximum((sizes.ceil_div(n, stride) - 1) * stride + (k - 1) * gap + 1 - n, 0)
            for n, k, stride, gap in zip(image, taps, strides, dilation, strict=True)
        ]
        padding = _shared_out([total * (mode != "VALID") for total in totals], mode)
    return Window.over(image, taps, strides, dilation, padding, bool(source.get("ceil_mode")))


def _shared_out(totals: Sequence[Dim], mode: str) -> list[Dim]:
    """The padding before each axis, and then after each."""
    before = [total // 2 if mode == "SAME_UPPER" else total - total // 2 for total in totals]
    return [*before, *(total - first for total, first in zip(totals, before, strict=True))]


def with_bias(x: Tensor, bias: Tensor | None) -> Tensor:
    return op.add(x, move.along(bias, 1, x.rank)) if bias else x


@converts("ConvTranspose", f"{WINDOW} group output_padding output_shape")
def _transposed_convolution(source: Source) -> Tensor:
    """An ordinary convolution with a channel for each phase of the strides, and then a shuffle."""
    x, groups, rank = source.x, source.get("group", 1), source.x.rank - 2
    strides = source.get("strides", [1] * rank)
    weights = _spread(source[1], source.get("dilations", [1] * rank))
    starts, shape = _kept_part(source, weights.shape[2:], strides)
    weights, channels = _by_phase(weights, strides, groups), sizes.low(weights.shape[1])
    taps = [*map(sizes.low, weights.shape[2:])]
    after = [
        sizes.maximum(sizes.ceil_div(start + size, stride) - own, 0)
        for start, size, stride, own in zip(starts, shape, strides, x.shape[2:], strict=True)
    ]
    window = Window.over(
        x.shape[2:], taps, [1] * rank, [1] * rank, [*(k - 1 for k in taps), *after]
    )
    phases = windows.convolve(x, weights, window, groups)

    def place(index: Index) -> Index:
        batch, channel, *pixel = index
        phase, within = (channel // channels, channel % channels) if groups > 1 else (0, channel)
        pixel = [i + term(start) for i, start in zip(pixel, starts, strict=True)]
        for i, stride in zip(pixel, strides, strict=True):
            phase = phase * stride + i % stride
        return (
            batch,
            phase * channels + within,
            *(i // n for i, n in zip(pixel, strides, strict=True)),
        )

    result = move.viewed("phases", phases, [x.shape[0], channels * groups, *shape], place)
    return with_bias(result, source.operand(2))


def _spread(weights: Tensor, dilation: Sequence[int]) -> Tensor:
    """With zeros in the gaps between its taps."""
    for axis, gap in enumerate(dilation, 2):
        if gap > 1:
            size, shape = weights.shape[axis], weights.shape
            widths = move.replaced([(0, 0)] * (weights.rank + 1), axis + 1, (0, gap - 1))
            padded = move.pad(move.unsqueeze(weights, [axis + 1]), widths)
            joined = move.reshape(padded, move.replaced(shape, axis, size * gap))
            weights = move.cut(joined, axis, 0, (size - 1) * gap + 1)
    return weights


def _kept_part(
    source: Source, spans: Sequence[Dim], strides: Sequence[int]
) -> tuple[list[Dim], list[Dim]]:
    """Where the output starts in the whole result, and its sizes."""
    image, rank, mode = source.x.shape[2:], len(spans), source.get("auto_pad", "NOTSET")
    extras = source.get("output_padding", [0] * rank)
    whole = [(image[n] - 1) * strides[n] + spans[n] + extras[n] for n in range(rank)]
    wanted = source.get("output_shape", [])[-rank:]
    if not wanted and mode.startswith("SAME"):
        wanted = [sizes.minimum(image[n] * strides[n], whole[n]) for n in range(rank)]
    if wanted:
        totals = [sizes.maximum(whole[n] - wanted[n], 0) for n in range(rank)]
        return _shared_out(totals, mode)[:rank], wanted
    pads = source.get("pads", [0, 0] * rank) if mode == "NOTSET" else [0, 0] * rank
    return pads[:rank], [sizes.maximum(whole[n] - pads[n] - pads[rank + n], 0) for n in range(rank)]


def _by_phase(weights: Tensor, strides: Sequence[int], groups: int) -> Tensor:
    """For the ordinary convolution, whose channels count groups, then phases, then outputs."""
    inputs, channels, *spans = weights.shape
    taps = [sizes.ceil_div(span, stride) for span, stride in zip(spans, strides, strict=True)]
    widths = [(0, k * stride - span) for k, stride, span in zip(taps, strides, spans, strict=True)]
    pairs = [size for pair in zip(taps, strides, strict=True) for size in pair]
    cut = move.reshape(
        move.pad(weights, [(0, 0), (0, 0), *widths]), [groups, inputs // groups, channels, *pairs]
    )
    for axis in range(3, cut.rank, 2):
        cut = move.flip(cut, axis)
    ordered = move.transpose(cut, [0, *range(4, cut.rank, 2), 2, 1, *range(3, cut.rank, 2)])
    return move.reshape(ordered, [groups * math.prod(strides) * channels, inputs // groups, *taps])


@converts("BatchNormalization", "epsilon momentum training_mode spatial")
def _batch_normalization(source: Source) -> tuple[Tensor, ...]:
    x, dtype, statistics = source.x, working_type(source.x.dtype), []
    gamma, beta, mean, variance = (
        move.reshape(op.cast(given, dtype), [*given.shape, *[1] * (x.rank - 1 - given.rank)])
        for given in source.inputs[1:]
    )
    if source.get("training_mode"):
        wide, axes = op.cast(x, dtype), [0, *range(2, x.rank)]
        centred = op.subtract(wide, own_mean := reduce("mean", wide, axes))
        own = own_mean, reduce("mean", op.multiply(centred, centred), axes)
        kept = source.get("momentum", 0.9)
        for old, new, given in zip((mean, variance), own, source.inputs[3:], strict=True):
            running = op.add(op.multiply(old, kept), op.multiply(new, 1 - kept))
            statistics.append(op.cast(move.reshape(running, given.shape), given.dtype))
        mean, variance = own
    scale = op.divide(gamma, op.function("sqrt", op.add(variance, source.get("epsilon", 1e-5))))
    offset = op.subtract(beta, op.multiply(mean, scale))
    return op.add(op.multiply(x, op.cast(scale, x.dtype)), op.cast(offset, x.dtype)), *statistics


@converts("LayerNormalization", "axis epsilon", stash_type=_STASH_TYPES)
def _layer_normalization(source: Source) -> tuple[Tensor, Tensor, Tensor]:
    x, epsilon = source.x, source.get("epsilon", 1e-5)
    axes = range(source.axis(-1), x.rank)
    result = normalize(x, axes, epsilon, source[1], source.operand(2))
    return result, *statistics_of(x, axes, epsilon)


def statistics_of(
    x: Tensor, axes: Sequence[int], epsilon: float, is_centred: bool = True
) -> tuple[Tensor, Tensor]:
    """The mean and one over the deviation, in float32. They are computed only if they are read."""
    x = op.cast(x, working_type(x.dtype))
    mean = reduce("mean", x, axes)
    centred = op.subtract(x, mean) if is_centred else x
    variance = reduce("mean", op.multiply(centred, centred), axes)
    inverse = op.divide(1, op.function("sqrt", op.add(variance, epsilon)))
    return op.cast(mean, "float32"), op.cast(inverse, "float32")


@converts("RMSNormalization SimplifiedLayerNormalization", "axis epsilon", stash_type=_STASH_TYPES)
def _rms_normalization(source: Source) -> tuple[Tensor, Tensor]:
    x, epsilon = source.x, source.get("epsilon", 1e-5)
    axes = range(source.axis(-1), x.rank)
    result = normalize(x, axes, epsilon, source[1], is_centred=False)
    return op.cast(result, source[1].dtype), statistics_of(x, axes, epsilon, False)[1]


@converts("InstanceNormalization", "epsilon")
def _instance_normalization(source: Source) -> Tensor:
    x = source.x
    gamma, beta = (move.along(given, 1, x.rank) for given in source.inputs[1:])
    return normalize(x, range(2, x.rank), source.get("epsilon", 1e-5), gamma, beta)


@converts("GroupNormalization", "epsilon num_groups", stash_type=_STASH_TYPES)
def _group_normalization(source: Source) -> Tensor:
    """Before opset 21, its scale and its bias have a value for each group."""
    x, groups = source.x, source.get("num_groups")
    if (
        x.dtype == "float64"
        and source.get("stash_type") != onnx.TensorProto.DOUBLE
        and source.opset >= 21
    ):
        raise Unsupported("it rounds float64 to float32; export it with a stash_type of double")
    grouped = move.reshape(x, [x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]])
    gamma, beta = (
        move.reshape(given, [groups, given.shape[0] // groups, *[1] * (x.rank - 2)])
        for given in source.inputs[1:]
    )
    result = normalize(grouped, range(2, grouped.rank), source.get("epsilon", 1e-5), gamma, beta)
    return move.reshape(result, x.shape)


@converts("MeanVarianceNormalization", "axes")
def _mean_variance_normalization(source: Source) -> Tensor:
    x, axes = source.x, source.get("axes", [0, 2, 3])
    wide = op.cast(x, working_type(x.dtype))
    centred = op.subtract(wide, reduce("mean", wide, axes))
    deviation = op.function("sqrt", reduce("mean", op.multiply(centred, centred), axes))
    return op.cast(op.divide(centred, op.add(deviation, 1e-9)), x.dtype)
