"""Replaces each loop nest that carries a recipe with a pipelined one."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import tvm
from tvm import s_tir, tirx

from tunefleet.compiler.cuda.pipelines import sums
from tunefleet.compiler.cuda.pipelines.attention import write_attention
from tunefleet.compiler.cuda.pipelines.copies import Copier, Copy, around
from tunefleet.compiler.cuda.pipelines.extraction import Product, read_product
from tunefleet.compiler.cuda.pipelines.recipe import MARK
from tunefleet.compiler.cuda.pipelines.statements import Grid, call, filled, serial, start, unrolled
from tunefleet.compiler.ir import find_all, with_buffers
from tunefleet.core.ranges import SizeRange


def pipelined(
    module: tvm.IRModule,
    extents: Iterable[Sequence[Any]] = (),
    ranges: Mapping[Any, SizeRange] = {},
) -> tvm.IRModule:
    """If sizes vary, `extents` has each nest's batches, rows, columns and depth."""
    function, given, written = module["main"], iter(extents), []
    if not any(map(_is_marked, find_all(function.body, tirx.For))):
        return module
    root = function.body.block
    nests = iter(root.body.seq if isinstance(root.body, tirx.SeqStmt) else [root.body])
    for nest in nests:
        if not _is_marked(nest):
            written.append(nest)
        elif (product := read_product(nest, next(given, None), ranges)).recipe.attends:
            # The softmax between the two is left out.
            mixing = read_product(next(filter(_is_marked, nests)), next(given, None), ranges)
            written.append(write_attention(product, mixing))
        else:
            written.append(_write_product(product))
    body = tirx.stmt_seq(*written)
    used = {store.buffer for store in find_all(body, tirx.BufferStore)}
    used |= {write.source for block in find_all(body, s_tir.SBlock) for write in block.writes}
    root = with_buffers(root, [buffer for buffer in root.alloc_buffers if buffer in used], body)
    realized = s_tir.SBlockRealize([], function.body.predicate, root)
    return tvm.IRModule({"main": function.with_body(realized)}, module.attrs)


def _is_marked(nest: Any) -> bool:
    return isinstance(nest, tirx.For) and MARK in nest.annotations


def _write_product(product: Product) -> Any:
    recipe, sizes, grid = product.recipe, product.sizes, Grid(product.recipe.shared_bytes)
    totals = grid.buffer("sums", recipe.sums, str(product.scatter.total.source.dtype))
    down, across = map(tirx.ceildiv, sizes.own, (side.tile for side in recipe.sides))
    matrix, tile = grid.block // (down * across), grid.block % (down * across)
    chunk, batch = matrix // sizes.batches, matrix % sizes.batches
    row = tile // (recipe.band * across) * recipe.band + tile % recipe.band
    corner = row * recipe.sides[0].tile, tile // recipe.band % across * recipe.sides[1].tile
    steps = tirx.ceildiv(sizes.depth, recipe.tile_depth * recipe.chunks)
    copiers = [Copier(grid, product, n, name) for n, name in enumerate(["left", "right"])]
    left_bytes, right_bytes = map(recipe.staged_bytes, recipe.sides)

    def tiles_of(step: Any) -> list[Any]:
        first = step % recipe.stages * (left_bytes + right_bytes)
        return [grid.shared_at(first), grid.shared_at(first + left_bytes)]

    def copies_for(step: Any) -> list[Copy]:
        depth = (chunk * steps + step) * recipe.tile_depth
        each = zip(copiers, tiles_of(step), corner, strict=True)
        return [copier.copy(to, batch, (own, depth), step < steps) for copier, to, own in each]

    def one_step(step: Any) -> Any:
        begin, multiply = (
            call(f"{product.name}::{half}", start(totals), *tiles_of(step))
            for half in ("begin", "multiply")
        )
        return tirx.SeqStmt([begin, *around(copies_for(step + recipe.ahead), multiply)])

    leading = [chunk] * (recipe.chunks > 1) + [batch] * (recipe.batches > 1)
    body = [
        filled(totals, 0),
        unrolled(recipe.ahead, lambda step: tirx.SeqStmt(around(copies_for(step)))),
        serial(steps, one_step),
        call(f"{product.name}::finish", start(totals), source=product.definition),
        sums.stored(grid, product, totals, leading, corner),
    ]
    blocks = recipe.chunks * sizes.batches * down * across
    return grid.nest(blocks, recipe.threads, recipe.resident_blocks, body)
