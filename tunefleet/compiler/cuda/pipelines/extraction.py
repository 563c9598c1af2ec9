"""Reads from an ordinary schedule's loop nest where its operands come from and its sums go."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from tunefleet.compiler.cuda.pipelines.instructions import type_for
from tunefleet.compiler.cuda.pipelines.recipe import MARK, Recipe, Side
from tunefleet.compiler.ir import find_all, substituted
from tunefleet.core.ranges import SizeRange


class Sizes:
    """A product's, as expressions. They may be made of variables that have these ranges."""

    def __init__(self, sizes: Sequence[Any], ranges: Mapping[Any, SizeRange]) -> None:
        self.batches, *self.own, self.depth = (
            tirx.const(size) if isinstance(size, int) else size.astype("int32") for size in sizes
        )
        self._ranges = ranges

    def analyzer(self) -> Any:
        analyzer = tvm.sym.Analyzer()
        for variable, span in self._ranges.items():
            ends = (tirx.const(n, str(variable.ty.dtype)) for n in (span.min, span.max + 1))
            analyzer.bind(variable, tvm.ir.Range(*ends))
        return analyzer

    def is_multiple(self, size: Any, factor: int) -> bool:
        return bool(self.analyzer().can_prove(tirx.EQ(size % factor, 0)))


@dataclass(frozen=True)
class Gather:
    """An operand's elements, by batch, own index and depth. `lane` moves along a load."""

    coordinates: tuple[Any, Any, Any]
    """The one along which it lies in memory counts whole loads."""
    lane: Any
    value: Any
    plain: tuple[Any, Any] | None
    """If a load is a run of memory or else all zeros: its first element, and whether it is read."""

    def at(self, expression: Any, coordinates: Sequence[Any], lane: Any = 0) -> Any:
        return _with_values(expression, [*self.coordinates, self.lane], [*coordinates, lane])


@dataclass(frozen=True)
class Scatter:
    statement: Any
    total: Any
    """The load that stands for a sum."""

    def at(self, coordinates: Sequence[Any], value: Any) -> Any:
        own = (
            tvm.ir.TensorLoad,
            lambda load: value if load.source.same_as(self.total.source) else load,
        )
        stored = tvm_ffi.structural_map(self.statement, own)
        return _with_values(stored, self.total.indices, coordinates)


@dataclass(frozen=True)
class Product:
    recipe: Recipe
    sizes: Sizes
    gathers: list[Gather]
    scatter: Scatter
    name: str
    """Of its type in `products.cuh`."""
    definition: str
    """The source of the instruction that the type needs."""


def read_product(
    nest: Any, extents: Sequence[Any] | None, ranges: Mapping[Any, SizeRange]
) -> Product:
    recipe = Recipe.model_validate_json(str(nest.annotations[MARK]))
    fixed = recipe.batches, *(side.size for side in recipe.sides), recipe.depth
    recipe = _with_whole_loads(recipe, sizes := Sizes(extents or fixed, ranges))
    blocks = [b for b in find_all(nest, s_tir.SBlock) if not find_all(b.body, s_tir.SBlock)]
    copies = [
        block.body
        for block in blocks
        if isinstance(block.body, tirx.BufferStore) and block.body.buffer.scope() != "local"
    ]
    loads = find_all(blocks[-1].body, tvm.ir.TensorLoad)
    total = next(load for load in loads if load.source.scope() != "global")
    gathers = [_gather(copies[n], side, sizes, n) for n, side in enumerate(recipe.sides)]
    return Product(recipe, sizes, gathers, Scatter(blocks[-1].body, total), *type_for(recipe))


def _with_whole_loads(recipe: Recipe, sizes: Sizes) -> Recipe:
    """A size that varies may be a multiple of the lanes only by chance."""
    sides = tuple(
        side
        if sizes.is_multiple(sizes.depth if side.lies_along_depth else own, side.lanes)
        else side.model_copy(update={"lanes": 1})
        for side, own in zip(recipe.sides, sizes.own, strict=True)
    )
    return recipe.model_copy(update={"sides": sides})


def _gather(copy: Any, side: Side, sizes: Sizes, position: int) -> Gather:
    *batches, slow, fast = copy.indices
    batch, own, depth, lane = (tirx.Var(name, fast.ty) for name in ("b", "own", "k", "lane"))
    along, analyzer = depth if side.lies_along_depth else own, sizes.analyzer()
    for axis, size in {batch: sizes.batches, own: sizes.own[position], depth: sizes.depth}.items():
        extent = size // side.lanes if axis is along else size
        analyzer.bind(axis, _up_to(extent, axis))
    analyzer.bind(lane, _up_to(tirx.const(side.lanes), lane))
    spelt = [axis * side.lanes + lane if axis is along else axis for axis in (own, depth)]
    order = spelt if side.was_staged_along_depth else spelt[::-1]
    value = _with_values(copy.value, [*batches, slow, fast], [*[batch] * len(batches), *order])
    value = analyzer.simplify(value, 3)
    return Gather((batch, own, depth), lane, value, _plain(value, lane, side.lanes, analyzer))


def _plain(value: Any, lane: Any, lanes: int, analyzer: Any) -> tuple[Any, Any] | None:
    conditions = [tirx.const(True)]
    while getattr(getattr(value, "op", None), "name", "").endswith(".if_then_else"):
        condition, value, otherwise = value.args
        if str(getattr(otherwise, "value", None)) not in ("0", "0.0"):
            return None
        conditions.append(condition)
    condition = reduce(tirx.And, conditions)
    if not isinstance(value, tvm.ir.TensorLoad) or value.source.strides:
        return None
    if any(map(lane.same_as, find_all(condition, tirx.Var))) or _reads_memory(value, condition):
        return None
    offset = reduce(
        lambda outer, each: outer * each[0] + each[1],
        zip(value.source.shape, value.indices, strict=True),
        0,
    )
    first = _with_values(offset, [lane], [0])
    if not analyzer.can_prove(tirx.all(tirx.EQ(offset, first + lane), first % lanes == 0)):
        return None
    return _with_values(value, [lane], [0]), condition


def _reads_memory(load: Any, condition: Any) -> bool:
    """Its address and its condition are computed even beyond the operand's end."""
    return any(find_all(part, tvm.ir.TensorLoad) for part in (*load.indices, condition))


def _up_to(extent: Any, variable: Any) -> Any:
    dtype = str(variable.ty.dtype)
    return tvm.ir.Range(tirx.const(0, dtype), extent.astype(dtype))


def _with_values(root: Any, variables: Sequence[Any], values: Sequence[Any]) -> Any:
    typed = {
        variable: tirx.const(value, dtype) if isinstance(value, int) else value.astype(dtype)
        for variable, value in zip(variables, values, strict=True)
        for dtype in [str(variable.ty.dtype)]
    }
    return substituted(root, typed)
