"""Where a thread's sums lie in its block's tile, and how they are stored."""

from collections.abc import Sequence
from typing import Any

from tvm import tirx

from tunefleet.compiler.cuda.pipelines.extraction import Product
from tunefleet.compiler.cuda.pipelines.recipe import (
    FRAGMENT,
    LANES_ACROSS,
    LANES_DOWN,
    WARP,
    Recipe,
    Unit,
)
from tunefleet.compiler.cuda.pipelines.statements import (
    MOST_LANES,
    Body,
    Grid,
    in_vectors,
    unrolled,
    when,
)

_WARPS_A_GROUP = 4


def width_of(recipe: Recipe) -> int:
    """A thread's sums come in groups of so many neighbours."""
    return recipe.strip(1) if recipe.unit == Unit.FMA else MOST_LANES


def place_of(recipe: Recipe, thread: Any, group: Any) -> tuple[Any, Any]:
    """The row and the first column."""
    (rows, columns), lane, width = recipe.sides, thread % WARP, width_of(recipe)
    down, left = thread // WARP % rows.warps, thread // WARP // rows.warps * columns.warp_tile
    if recipe.unit == Unit.FMA:
        strips, height = columns.warp_tile // (LANES_ACROSS * width), recipe.strip(0)
        own, strip = group // strips, group % strips
        row = (own // height * LANES_DOWN + lane // LANES_ACROSS) * height + own % height
        return down * rows.warp_tile + row, left + (
            strip * LANES_ACROSS + lane % LANES_ACROSS
        ) * width
    together = _WARPS_A_GROUP if recipe.unit == Unit.WGMMA else 1
    fragments = columns.warp_tile // FRAGMENT
    top = down // together * together * rows.warp_tile + down % together * FRAGMENT
    row = group // 2 // fragments * together * FRAGMENT + group % 2 * 8 + lane // 4
    return top + row, left + group // 2 % fragments * FRAGMENT + lane % 2 * 8 + lane // 2 % 2 * 4


def inside_the_result(product: Product, row: Any, column: Any, element: Body) -> Any:
    """Does the work for each of a group's lanes, unless that lies beyond an edge."""
    (rows, columns), width = product.sizes.own, width_of(product.recipe)
    if product.sizes.is_multiple(columns, width):
        lanes = in_vectors(width, element, product.scatter.statement)
    else:
        # Rows of such a length start anywhere, and a vector must be aligned.
        lanes = unrolled(width, lambda lane: when(column + lane < columns, element(lane)))
    return when(tirx.all(row < rows, column < columns), lanes)


def stored(
    grid: Grid, product: Product, sums: Any, leading: Sequence[Any], corner: tuple[Any, Any]
) -> Any:
    recipe, width = product.recipe, width_of(product.recipe)

    def group(number: Any) -> Any:
        row, column = map(sum, zip(corner, place_of(recipe, grid.thread, number), strict=True))

        def element(lane: Any) -> Any:
            return product.scatter.at([*leading, row, column + lane], sums[number * width + lane])

        return inside_the_result(product, row, column, element)

    return unrolled(recipe.sums // width, group)
