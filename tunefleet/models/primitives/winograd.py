"""Winograd's 3×3 convolution: 36 multiplications for a 4×4 tile of pixels, in place of 144.

Tiles and weights are evaluated as polynomials at a few points, multiplied there, and interpolated.

It is exact for bytes. Their transforms fit in int16 if no weight is divided, so each result comes
out 24² times too large, modulo 2³². The odd part of that has an inverse, and the rest costs 6 bits.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.polynomial import polynomial
from tvm import te, tirx

from tunefleet.core.tensors import Array
from tunefleet.models import sizes
from tunefleet.models.formulas import (
    Formula,
    Index,
    Stages,
    cast,
    or_zero,
    over,
    ravel,
    select,
    unravel,
)
from tunefleet.models.primitives.windows import Convolution
from tunefleet.models.sizes import Dim
from tunefleet.models.steps_of_bytes import HIGHEST_BYTE

_TAPS = 3
_POINTS = {2: (0, 1, -1), 4: (0, 1, -1, 2, -2)}
"""By the tile's size. Infinity is one more."""
_FEWEST_CHANNELS = 16
_FEWEST_TILES = 9
"""With fewer, reading the enlarged weights takes longer than the multiplications saved."""
_FEWEST_WRITTEN_TILES = 32
_MOST_WRITTEN_WEIGHTS = 256 * 256
_COMMON_DENOMINATOR = 24
_LOST_BITS = 6
_INVERSE = pow(_COMMON_DENOMINATOR**2 >> _LOST_BITS, -1, 2**32)


def tile_for(layer: Convolution) -> int:
    """The largest plausible tile, or 0, whatever the types."""
    window = layer.window
    if (
        (window.size, window.strides, window.dilation) != ((_TAPS, _TAPS), (1, 1), (1, 1))
        or not all(isinstance(width, int) for width in window.before)
        or layer.groups != 1
        or min(layer.depth, sizes.low(layer.shape[1])) < _FEWEST_CHANNELS
    ):
        return 0
    tiles = {tile: sizes.usual(sizes.count(_grid(layer, tile))) for tile in _POINTS}
    return max((tile for tile, count in tiles.items() if count >= _FEWEST_TILES), default=0)


def is_better_written(layer: Convolution) -> bool:
    """Whether the transformed image outweighs the weights, and so should stay in the caches."""
    has_many_tiles = sizes.usual(sizes.count(_grid(layer, max(_POINTS)))) >= _FEWEST_WRITTEN_TILES
    return has_many_tiles and layer.depth * sizes.low(layer.shape[1]) <= _MOST_WRITTEN_WEIGHTS


def tile_for_bytes(layer: Convolution, weights: Array) -> int:
    """0 unless the largest tile is plausible, and no image can make a sum need the lost bits."""
    tile, (depth, channels) = max(_POINTS), weights.shape[-2:]
    if tile_for(layer) != tile or depth * channels > _MOST_WRITTEN_WEIGHTS:
        return 0
    flat = weights.reshape(-1, channels).astype("int64")
    largest = max(np.maximum(side, 0).sum(0).max() for side in (flat, -flat)) * HIGHEST_BYTE
    return tile if largest < 2 ** (31 - _LOST_BITS) else 0


def weights_shape(shape: Sequence[Any], tile: int) -> tuple[Any, ...]:
    return tile + _TAPS - 1, tile + _TAPS - 1, *shape[2:]


def transform_weights(weights: Array, tile: int) -> Array:
    _, of_weights, _ = _matrices(tile, weights.dtype.kind == "i")
    product = np.tensordot(np.kron(of_weights, of_weights), weights.reshape(_TAPS**2, -1), 1)
    return product.reshape(weights_shape(weights.shape, tile)).astype(weights.dtype)


def convolve(
    layer: Convolution, image: Formula, weights: Formula, stages: Stages, tile: int
) -> Formula:
    is_integer = weights.dtype == "int16"
    of_tiles, _, of_products = _matrices(tile, is_integer)
    dtype = "int32" if is_integer else image.dtype
    span, _, depth, channels = map(sizes.low, weights.shape)
    top, left = map(sizes.low, layer.window.before)
    grid = _grid(layer, tile)
    batches, _, height, _ = layer.shape
    reach = [(-top, grid[1] * tile + 1 - top), (-left, grid[2] * tile + 1 - left)]
    extents = sizes.count(grid), span, span, depth

    def pixel(number: Any, i: Any, j: Any, c: Any) -> Any:
        batch, row, column = unravel(number, grid)
        return or_zero(image, [batch, c, row * tile + i - top, column * tile + j - left], reach)

    tiles = stages.compute("tiles", extents, pixel)
    half = stages.compute(
        "half", extents, lambda t, i, j, c: _row_times(of_tiles, i, lambda k: tiles(t, k, j, c))
    )
    points = stages.compute(
        "points", extents, lambda t, i, j, c: _row_times(of_tiles, j, lambda k: half(t, i, k, c))
    )
    r = over(depth, "rc")
    products = stages.compute(
        "conv",
        (*extents[:3], channels),
        lambda t, i, j, c: te.sum(
            cast(points(t, i, j, r), dtype) * cast(weights(i, j, r, c), dtype), r
        ),
    )

    def back(batch: Any, y: Any, column: Any, j: Any, c: Any) -> Any:
        number = ravel([batch, y // tile, column], grid)
        return _row_times(of_products, y % tile, lambda k: products(number, k, j, c))

    rows = stages.compute("rows", (batches, height, grid[2], span, channels), back)

    def at(index: Index) -> Any:
        batch, c, y, x = index
        total = _row_times(of_products, x % tile, lambda k: rows(batch, y, x // tile, k, c))
        return total * _INVERSE >> _LOST_BITS if is_integer else total

    return Formula(layer.shape, dtype, at, loads=span)


def _grid(layer: Convolution, tile: int) -> list[Dim]:
    batch, _, height, width = layer.shape
    return [batch, sizes.ceil_div(height, tile), sizes.ceil_div(width, tile)]


@functools.cache
def _matrices(tile: int, is_integer: bool) -> tuple[Array, Array, Array]:
    """The transforms of a tile, of the weights, and of their products."""
    points = np.array(_POINTS[tile], float)
    bases = [polynomial.polyfromroots(np.delete(points, n)) for n in range(len(points))]
    of_tiles = np.array([*(np.append(b, 0) for b in bases), polynomial.polyfromroots(points)])
    # Dividing here, and not above, leaves whole numbers for the transforms that run every time.
    scales = np.array([*map(polynomial.polyval, points, bases), 1])

    def evaluation(terms: int) -> Array:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    if is_integer:
        return of_tiles, evaluation(_TAPS), evaluation(tile).T * (_COMMON_DENOMINATOR / scales)
    return of_tiles, evaluation(_TAPS) / scales[:, None], evaluation(tile).T


def _row_times(matrix: Array, row: Any, element: Callable[[int], Any]) -> Any:
    """Each row is code of its own, without its zeros."""

    def term(column: int, factor: float) -> Any:
        value = element(column)
        dtype = str(value.ty.dtype)
        return value * tirx.const(np.array(factor, dtype).item(), dtype)

    cases = [
        functools.reduce(operator.add, (term(*pair) for pair in enumerate(factors) if pair[1]))
        for factors in matrix
    ]
    return select(row, cases)
