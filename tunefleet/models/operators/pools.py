"""Pools, and the operators that undo a pool or gather its windows."""

from typing import Any

from tvm import tirx

from tunefleet.compiler.extremes import is_number, like
from tunefleet.models import sizes
from tunefleet.models.formulas import Formula, Index, as_number, ravel, term, working_type
from tunefleet.models.graph import Tensor
from tunefleet.models.operators.layers import WINDOW, window_of
from tunefleet.models.operators.registry import converts
from tunefleet.models.operators.source import Source
from tunefleet.models.primitives import actions, routines, windows
from tunefleet.models.primitives import elementwise as op
from tunefleet.models.primitives import movement as move
from tunefleet.models.primitives.reductions import reduce, summed
from tunefleet.models.primitives.windows import Window


@converts("AveragePool", f"{WINDOW} ceil_mode count_include_pad")
def average_pool(source: Source) -> Tensor:
    window = window_of(source, source.get("kernel_shape"))
    return windows.sum_pool(source.x, window, True, bool(source.get("count_include_pad")))


@converts("MaxPool", f"{WINDOW} ceil_mode storage_order")
def _max_pool(source: Source) -> tuple[Tensor, ...]:
    window = window_of(source, source.get("kernel_shape"))
    peaks = windows.max_pool(source.x, window)
    return (peaks, _positions_of(peaks, source, window)) if source.wants(1) else (peaks,)


def _positions_of(peaks: Tensor, source: Source, window: Window) -> Tensor:
    """Of each window's first NaN, or else of its first maximum, in the flattened input."""
    x, image = source.x, source.x.shape[2:]

    def candidate(index: Index, taps: Index, pixels: Formula, greatest: Formula) -> Any:
        place = window.source(index[2:], taps)
        within = [*map(move.inside, place, image)]
        value = pixels(*index[:2], *within)
        is_peak = tirx.EQ(value, greatest.at(index))
        is_peak = tirx.any(is_peak, tirx.Not(is_number(value))) if x.is_float else is_peak
        is_chosen = tirx.all(is_peak, *map(tirx.EQ, place, within))
        position = move.as_index(ravel(within, image))
        return tirx.Select(is_chosen, position, as_number(sizes.count(image) - 1, "int32"))

    def in_the_input(index: Index, found: Formula) -> Any:
        position = found.at(index)
        if source.get("storage_order"):
            place = [
                position // term(sizes.count(image[n + 1 :])) % term(size)
                for n, size in enumerate(image)
            ]
            position = move.as_index(ravel(place[::-1], image[::-1]))
        plane = move.as_index(ravel(index[:2], x.shape[:2]))
        return (plane * term(sizes.count(image)) + position).astype("int64")

    found = summed("peak", peaks.shape, "int32", window.size, candidate, x, peaks, operator="min")
    return move.indexed("position", peaks.shape, "int64", in_the_input, found)


@converts("GlobalAveragePool GlobalMaxPool")
def _global_pool(source: Source) -> Tensor:
    operator = "max" if source.node.op_type == "GlobalMaxPool" else "mean"
    return reduce(operator, source.x, range(2, source.x.rank))


@converts("LpPool", f"{WINDOW} ceil_mode p")
@converts("GlobalLpPool", "p")
def _lp_pool(source: Source) -> Tensor:
    x, p = op.cast(source.x, working_type(source.x.dtype)), source.get("p", 2)
    powers = _raised(op.function("abs", x), p)
    if source.node.op_type == "LpPool":
        total = windows.sum_pool(powers, window_of(source, source.get("kernel_shape")), False)
    else:
        total = reduce("sum", powers, range(2, x.rank))
    return op.cast(_raised(total, 1 / p), source.x.dtype)


def _raised(x: Tensor, exponent: float) -> Tensor:
    def formula(value: Any) -> Any:
        if exponent in (0.5, 2):
            return value * value if exponent == 2 else tirx.sqrt(value)
        if exponent == 0.75:
            return tirx.sqrt(value) * tirx.sqrt(tirx.sqrt(value))
        return tirx.power(value, like(value, exponent))

    return x if exponent == 1 else op.each("power", formula, x, copies=2)


@converts("LRN", "alpha beta bias size")
def _local_response_normalization(source: Source) -> Tensor:
    x, size = op.cast(source.x, working_type(source.x.dtype)), source.get("size")

    def square(index: Index, taps: Index, values: Formula) -> Any:
        channel = move.as_index(index[1] + taps[0] - (size - 1) // 2)
        within = move.inside(channel, x.shape[1])
        value = values.at(move.replaced(index, 1, within))
        return tirx.Select(tirx.EQ(channel, within), value * value, like(value, 0))

    squares = summed("lrn", x.shape, x.dtype, [size], square, x)
    base = op.add(op.multiply(squares, source.get("alpha", 1e-4) / size), source.get("bias", 1))
    return op.cast(op.divide(x, _raised(base, source.get("beta", 0.75))), source.x.dtype)


@converts("MaxUnpool", "kernel_shape pads strides")
def _max_unpool(source: Source) -> Tensor:
    x, taps = source.x, source.get("kernel_shape")
    strides, pads = source.get("strides", [1] * len(taps)), source.get("pads", [0, 0] * len(taps))
    image = (
        (size - 1) * strides[n] + taps[n] - pads[n] - pads[n + len(taps)]
        for n, size in enumerate(x.shape[2:])
    )
    shape = [*map(actions.as_length, source.sizes(2) or [*x.shape[:2], *image])]
    room, count = sizes.count(shape), sizes.count(x.shape)
    actions.check_indices(source[1], [room], f"'{source.node.input[1]}' indexes the output")
    indices = move.reshape(source[1], [count])
    positions = op.each("positions", lambda i: move.wrapped(i, room), indices, dtype="int32")
    zeros, values = move.filled([room, 1], 0, x.dtype), move.reshape(x, [count, 1])
    return move.reshape(routines.scatter(zeros, positions, values, lambda _, new: new), shape)


@converts("Col2Im", "dilations pads strides")
def _columns_to_image(source: Source) -> Tensor:
    """Each pixel adds up the columns' elements that came from it."""
    image = [*map(actions.as_length, actions.elements_of(source[1]))]
    x, taps, ones = source.x, source.integers(2) or [], [1] * len(image)
    settings = source.get("strides", ones), source.get("dilations", ones)
    window = Window.over(image, taps, *settings, source.get("pads", [0, 0] * len(image)))
    channels = x.shape[1] // sizes.count(taps)
    blocks = move.reshape(x, [x.shape[0], channels, *taps, *window.counts])

    def share(index: Index, tap: Index, given: Formula) -> Any:
        place = [
            move.inside((i + term(before) - k * gap) // stride, count)
            for i, k, before, gap, stride, count in zip(
                index[2:],
                tap,
                window.before,
                window.dilation,
                window.strides,
                window.counts,
                strict=True,
            )
        ]
        hits = map(tirx.EQ, window.source(place, tap), map(move.as_index, index[2:]))
        value = given(*index[:2], *tap, *place)
        return tirx.Select(tirx.all(*hits), value, like(value, 0))

    return summed("col2im", [x.shape[0], channels, *image], x.dtype, taps, share, blocks)
