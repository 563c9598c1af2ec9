"""Convolutions and pooling. Weights are stored as [row, column, input channel, output channel]."""

import functools
import itertools
import math
import operator
from dataclasses import dataclass
from typing import Any

from tvm import te, tirx

from tunefleet.compiler.extremes import MAX, Lookup, Term
from tunefleet.core import dtypes
from tunefleet.models.formulas import Formula, Index, Stages, Storage, converted, or_zero, unravel
from tunefleet.models.graph import Node

_LARGEST_UNROLLED_POOL = 16


@dataclass(frozen=True)
class Window:
    """Each field is for the rows and then the columns."""

    size: tuple[int, ...]
    strides: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: tuple[int, ...]
    """Before the rows and the columns, then after them."""
    counts: tuple[int, ...]

    @classmethod
    def of(cls, node: Node) -> "Window":
        given = node.attributes
        size = node.inputs[1].shape[2:] if node.operator == "nn.conv2d" else given.pool_size
        fields = size, given.strides, given.dilation, given.padding, node.output.shape[2:]
        return cls(*(tuple(map(int, values)) for values in fields))

    def source(self, pixel: Index, tap: Index) -> list[Any]:
        """Where in the image, which may be outside it."""
        return [
            pixel[n] * self.strides[n] + tap[n] * self.dilation[n] - self.padding[n] for n in (0, 1)
        ]

    @property
    def reach(self) -> list[tuple[int, int]]:
        last = self.source([count - 1 for count in self.counts], [size - 1 for size in self.size])
        return [(-self.padding[n], last[n]) for n in (0, 1)]

    def overhangs(self, image: Formula) -> bool:
        limits = zip(self.reach, image.shape[2:], strict=True)
        return any(least < 0 or greatest >= size for (least, greatest), size in limits)

    def axes(self) -> list[Any]:
        return [te.reduce_axis((0, self.size[n]), name) for n, name in enumerate(("ry", "rx"))]


def is_convolution(node: Node) -> bool:
    return (
        node.operator == "nn.conv2d"
        and node.output.dtype in dtypes.FLOATS
        and (str(node.attributes.data_layout), str(node.attributes.kernel_layout))
        == ("NCHW", "OIHW")
        and node.inputs[0].constant is None
        and node.inputs[1].constant is not None
    )


def is_pool(node: Node) -> bool:
    if node.operator not in ("nn.max_pool2d", "nn.avg_pool2d"):
        return False
    is_plain = str(node.attributes.layout) == "NCHW" and Window.of(node).dilation == (1, 1)
    return is_plain and node.output.dtype in dtypes.FLOATS


def direct(node: Node, image: Formula, weights: te.Tensor, stages: Stages) -> Formula:
    window, dtype = Window.of(node), dtypes.wide(image.dtype)
    top, left = window.padding[:2]
    padded = _padded(image, window, stages)
    *_, group_in, channels = map(int, weights.shape)
    group_out = channels // int(node.attributes.groups)
    taps = window.axes()
    within = te.reduce_axis((0, group_in), "rc") if group_in > 1 else 0

    def total(index: Index) -> Any:
        batch, channel, *pixel = index
        first = 0 if group_out == channels else channel // group_out * group_in
        y, x = window.source(pixel, taps)
        value = padded.at([batch, first + within, y + top, x + left]).astype(dtype)
        product = value * weights(*taps, within, channel).astype(dtype)
        return te.sum(product, [*taps, within] if group_in > 1 else taps)

    return converted(stages.store("conv", Formula(node.output.shape, dtype, total)), image.dtype)


def im2col(node: Node, image: Formula, weights: te.Tensor, stages: Stages) -> Formula:
    """A matmul with a row for each pixel. A 1×1 convolution's input is that matrix already."""
    window, dtype = Window.of(node), dtypes.wide(image.dtype)
    *_, depth, channels = map(int, weights.shape)
    storage = Storage.of(node.output.shape, "channels_last", flat=True)
    pixels, k = storage.extents[0], te.reduce_axis((0, depth), "rc")
    taps = window.axes() if window.size != (1, 1) else []

    def patch(position: Any, *rest: Any) -> Any:
        *tap, channel = rest
        batch, *pixel = unravel(position, [image.shape[0], *window.counts])
        return or_zero(image, [batch, channel, *window.source(pixel, tap or (0, 0))], window.reach)

    rows = patch
    if taps or window.strides != (1, 1) or any(window.padding):
        rows = stages.compute("patches", [pixels, *(window.size if taps else ()), depth], patch)

    def total(position: Any, channel: Any) -> Any:
        weight = weights(*(taps or (0, 0)), k, channel)
        return te.sum(rows(position, *taps, k).astype(dtype) * weight.astype(dtype), [*taps, k])

    return converted(storage.read(stages.compute("conv", (pixels, channels), total)), image.dtype)


def pool(node: Node, inputs: list[Formula], stages: Stages) -> Formula:
    image, window = converted(inputs[0], dtypes.wide(inputs[0].dtype)), Window.of(node)
    is_max = node.operator == "nn.max_pool2d"

    def value(index: Index, tap: Index) -> Any:
        source = window.source(index[2:], tap)
        if not is_max:
            return or_zero(image, [*index[:2], *source], window.reach)
        if window.overhangs(image):
            # The nearest pixel inside is in the window too, so it changes no maximum.
            sizes = image.shape[2:]
            source = [tirx.max(tirx.min(i, n - 1), 0) for i, n in zip(source, sizes, strict=True)]
        return image.at([*index[:2], *source])

    def unrolled(index: Index) -> Any:
        values = [value(index, tap) for tap in itertools.product(*map(range, window.size))]
        return MAX.of(values) if is_max else functools.reduce(operator.add, values)

    def looped(name: str, term: Term) -> Lookup:
        taps, reducer = window.axes(), te.max if is_max else te.sum
        results = Formula(shape, image.dtype, lambda i: reducer(term(value(i, taps)), taps))
        return stages.store(name, results).at

    shape, count = node.output.shape, math.prod(window.size)
    totals = Formula(shape, image.dtype, unrolled, loads=count)
    if count > _LARGEST_UNROLLED_POOL:
        at = MAX.reduced(looped) if is_max else looped("pool", lambda x: x)
        totals = Formula(shape, image.dtype, at, is_stored=True)

    def average(index: Index) -> Any:
        return totals.at(index) * _share(node, window, image, index[2:])

    result = totals if is_max else Formula(shape, image.dtype, average, totals.loads)
    return converted(result, node.output.dtype)


def _share(node: Node, window: Window, image: Formula, pixel: Index) -> Any:
    """One over the number of pixels that the window's average counts."""
    count = math.prod(window.size)
    if window.overhangs(image):
        margins = window.padding if node.attributes.count_include_pad else (0, 0, 0, 0)
        count = math.prod(
            tirx.min(start + window.size[n], image.shape[2 + n] + margins[2 + n])
            - tirx.max(start, -margins[n])
            for n, start in enumerate(window.source(pixel, (0, 0)))
        )
    return tirx.const(1, image.dtype) / tirx.Cast(image.dtype, count)


def _padded(image: Formula, window: Window, stages: Stages) -> Formula:
    if not window.overhangs(image):
        return image
    top, left = window.padding[:2]
    shape = (*image.shape[:2], *(greatest - least + 1 for least, greatest in window.reach))

    def at(index: Index) -> Any:
        return or_zero(image, [*index[:2], index[2] - top, index[3] - left], window.reach)

    return stages.store("pad", Formula(shape, image.dtype, at))
