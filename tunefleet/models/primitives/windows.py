"""Convolutions and pooling, over any number of axes after the batch and the channels."""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tvm import te, tirx

from tunefleet.compiler.extremes import MAX, Lookup, Term
from tunefleet.models import sizes
from tunefleet.models.formulas import (
    Formula,
    Index,
    Stages,
    Storage,
    cast,
    converted,
    or_zero,
    over,
    term,
    unravel,
    working_type,
)
from tunefleet.models.graph import Tensor, Unsupported, compute
from tunefleet.models.primitives.actions import require_at_most, require_equal
from tunefleet.models.primitives.movement import as_index, is_fixed, reshape, transpose
from tunefleet.models.sizes import Dim, Shape

_LARGEST_UNROLLED_POOL = 16


@dataclass(frozen=True)
class Window:
    """Each field has a number for each of those axes."""

    size: tuple[int, ...]
    strides: tuple[int, ...]
    dilation: tuple[int, ...]
    before: Shape
    after: Shape
    counts: Shape
    """The sizes of the result."""

    @classmethod
    def over(
        cls,
        image: Sequence[Dim],
        size: Sequence[int],
        strides: Sequence[int],
        dilation: Sequence[int],
        padding: Sequence[Dim],
        rounds_up: bool = False,
    ) -> "Window":
        """`padding` has that before each axis, and then that after each."""
        before, after, counts = padding[: len(size)], padding[len(size) :], []
        for n, stride in enumerate(strides):
            room = image[n] + before[n] + after[n] - (size[n] - 1) * dilation[n] - 1
            last = sizes.ceil_div(room, stride) if rounds_up else room // stride
            if sizes.high(last) < 0:
                raise Unsupported(
                    "its window is larger than its input; give the input a larger shape"
                )
            require_at_most(0, last)
            # No window may start in the padding at the end.
            last = sizes.minimum(last, (image[n] + before[n] - 1) // stride) if rounds_up else last
            counts.append(sizes.maximum(last, 0) + 1)
        return cls(*map(tuple, (size, strides, dilation, before, after, counts)))  # type: ignore[arg-type]

    def source(self, pixel: Index, tap: Index, is_padded: bool = False) -> list[Any]:
        """Where in the image, which may be outside it, or else in the image with its padding."""
        return [
            as_index(pixel[n] * stride + tap[n] * self.dilation[n])
            - (0 if is_padded else term(self.before[n]))
            for n, stride in enumerate(self.strides)
        ]

    @property
    def reach(self) -> list[tuple[Dim, Dim]]:
        return [
            (-before, (count - 1) * stride + (size - 1) * dilation - before)
            for size, stride, dilation, before, count in zip(
                self.size, self.strides, self.dilation, self.before, self.counts, strict=True
            )
        ]

    def bounds_in(self, image: Formula) -> list[tuple[Dim, Dim]]:
        """As `reach`. Where sizes vary, only the padding shows that it stays inside."""
        return [
            (least, size - 1 if self._fits(n, size) else greatest)
            for n, (size, (least, greatest)) in enumerate(
                zip(image.shape[2:], self.reach, strict=True)
            )
        ]

    def _fits(self, n: int, size: Dim) -> bool:
        room = size + self.before[n] - (self.size[n] - 1) * self.dilation[n] - 1
        return (
            self.counts[n] == sizes.maximum(room // self.strides[n], 0) + 1 and self.after[n] == 0
        )

    def overhangs(self, image: Formula) -> bool:
        return any(
            sizes.low(least) < 0 or not sizes.is_at_most(greatest + 1, size)
            for (least, greatest), size in zip(self.bounds_in(image), image.shape[2:], strict=True)
        )

    def axes(self) -> list[Any]:
        names = ("rz", "ry", "rx")[-len(self.size) :]
        return [over(size, name) for size, name in zip(self.size, itertools.cycle(names))]


@dataclass(frozen=True)
class Convolution:
    """Its weights have the window's axes, then a group's input channels, then all the outputs."""

    window: Window
    groups: int
    depth: int
    shape: Shape
    dtype: str
    operand_type: str
    zero: int = 0
    """What the padding holds."""

    def direct(self, image: Formula, weights: Formula, stages: Stages) -> Formula:
        dtype, group_out = working_type(self.dtype), sizes.low(self.shape[1]) // self.groups
        padded, taps = self._padded(image, stages), self.window.axes()
        within = over(self.depth, "rc") if self.depth > 1 else 0

        def total(index: Index) -> Any:
            batch, channel, *pixel = index
            first = 0 if self.groups == 1 else channel // group_out * self.depth
            value = padded(batch, first + within, *self.window.source(pixel, taps, True))
            product = cast(value, dtype) * cast(weights(*taps, within, channel), dtype)
            return te.sum(product, [*taps, within] if self.depth > 1 else taps)

        return stages.store("conv", Formula(self.shape, dtype, total))

    def im2col(self, image: Formula, weights: Formula, stages: Stages) -> Formula:
        """A matmul with a row for each pixel. A 1×1 convolution's input is that matrix already."""
        window, dtype = self.window, working_type(self.dtype)
        storage = Storage.of(self.shape, "channels_last", flat=True)
        k, taps = over(self.depth, "rc"), window.axes() if max(window.size) > 1 else []
        image = converted(stages.store("rounded", image) if taps else image, self.operand_type)
        corner = [0] * len(window.size)

        def patch(position: Any, *rest: Any) -> Any:
            *tap, channel = rest
            batch, *pixel = unravel(position, [image.shape[0], *window.counts])
            index = [batch, channel, *(window.source(pixel, tap or corner) if moves else pixel)]
            return or_zero(image, index, window.bounds_in(image), self.zero)

        moves = bool(taps) or max(window.strides) > 1 or window.overhangs(image)
        extents = [storage.extents[0], *(window.size if taps else ()), self.depth]
        rows = stages.compute("patches", extents, patch) if moves or not image.is_stored else patch

        def total(position: Any, channel: Any) -> Any:
            weight = cast(weights(*(taps or corner), k, channel), dtype)
            return te.sum(cast(rows(position, *taps, k), dtype) * weight, [*taps, k])

        return storage.read(stages.compute("conv", storage.extents, total))

    def _padded(self, image: Formula, stages: Stages) -> Formula:
        window, narrow = self.window, converted(image, self.operand_type)
        if not window.overhangs(image):
            return stages.store("rounded", image)
        shape = (*image.shape[:2], *(greatest - least + 1 for least, greatest in window.reach))

        def at(index: Index) -> Any:
            pixel = [i - term(before) for i, before in zip(index[2:], window.before, strict=True)]
            return or_zero(narrow, [*index[:2], *pixel], window.bounds_in(image), self.zero)

        return stages.store("pad", Formula(shape, narrow.dtype, at))


def convolve(
    image: Tensor, weights: Tensor, window: Window, groups: int, dtype: str | None = None
) -> Tensor:
    """The weights are in ONNX's order. With a `dtype`, both are converted as they are read."""
    if not is_fixed(weights.shape):
        raise Unsupported("the shape of its weights varies")
    channels, depth = map(sizes.low, weights.shape[:2])
    require_equal(image.shape[1], depth * groups)
    image = reshape(image, [image.shape[0], depth * groups, *image.shape[2:]])
    shape, dtype = (image.shape[0], channels, *window.counts), dtype or image.dtype
    detail = Convolution(window, groups, depth, shape, dtype, image.dtype)

    def write(inputs: list[Formula], stages: Stages) -> Formula:
        return detail.direct(inputs[0], inputs[1], stages)

    operands = [image, transpose(weights, [*range(2, weights.rank), 1, 0])]
    return compute("conv", "window", shape, dtype, operands, write, detail=detail)


def max_pool(x: Tensor, window: Window) -> Tensor:
    def write(inputs: list[Formula], stages: Stages) -> Formula:
        (image,) = inputs

        def value(index: Index, tap: Index) -> Any:
            source = window.source(index[2:], tap)
            if not window.overhangs(image):
                return image(*index[:2], *source)
            limits = [term(size - 1) for size in image.shape[2:]]
            # The nearest pixel inside is in the window too, unless the window has gaps.
            inside = [tirx.max(tirx.min(i, n), 0) for i, n in zip(source, limits, strict=True)]
            if max(window.dilation) == 1:
                return image(*index[:2], *inside)
            is_inside = tirx.all(*map(tirx.EQ, source, inside))
            least = tirx.const(-math.inf, image.dtype) if x.is_float else tirx.min_value(x.dtype)
            return tirx.Select(is_inside, image(*index[:2], *inside), least)

        return _pooled(value, shape, image.dtype, window, stages, "max" + "_float" * x.is_float)

    shape = (*x.shape[:2], *window.counts)
    return compute("max_pool", "window", shape, x.dtype, [x], write)


def sum_pool(x: Tensor, window: Window, averages: bool, counts_padding: bool = False) -> Tensor:
    def write(inputs: list[Formula], stages: Stages) -> Formula:
        (image,) = inputs

        def value(index: Index, tap: Index) -> Any:
            source = window.source(index[2:], tap)
            return or_zero(image, [*index[:2], *source], window.bounds_in(image))

        def average(index: Index) -> Any:
            count = _counted(window, image, index[2:], counts_padding)
            return totals.at(index) * (tirx.const(1, image.dtype) / tirx.Cast(image.dtype, count))

        totals = _pooled(value, shape, image.dtype, window, stages, "sum")
        return Formula(shape, image.dtype, average, totals.loads) if averages else totals

    shape = (*x.shape[:2], *window.counts)
    return compute("avg_pool" if averages else "sum_pool", "window", shape, x.dtype, [x], write)


def _pooled(
    value: Any, shape: Shape, dtype: str, window: Window, stages: Stages, kind: str
) -> Formula:
    def unrolled(index: Index) -> Any:
        values = [value(index, tap) for tap in itertools.product(*map(range, window.size))]
        return functools.reduce(operator.add, values) if kind == "sum" else MAX.of(values)

    def looped(name: str, of: Term) -> Lookup:
        taps, reducer = window.axes(), te.sum if kind == "sum" else te.max
        return stages.store(
            name, Formula(shape, dtype, lambda i: reducer(of(value(i, taps)), taps))
        ).at

    if (count := math.prod(window.size)) <= _LARGEST_UNROLLED_POOL:
        return Formula(shape, dtype, unrolled, loads=count)
    at = MAX.reduced(looped) if kind == "max_float" else looped("pool", lambda x: x)
    return Formula(shape, dtype, at, is_stored=True)


def _counted(window: Window, image: Formula, pixel: Index, counts_padding: bool) -> Any:
    """How many of the window's pixels its average counts."""
    if not window.overhangs(image):
        return math.prod(window.size)
    count = 1
    for n, start in enumerate(window.source(pixel, [0] * len(pixel))):
        first, end = (-window.before[n], window.after[n]) if counts_padding else (0, 0)
        gap, last = window.dilation[n], term(image.shape[2 + n] + end - 1)
        skipped = tirx.max((term(first) - start + gap - 1) // gap, 0)
        count *= tirx.min((last - start) // gap + 1, window.size[n]) - skipped
    return count
