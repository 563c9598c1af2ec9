"""Attention as one kernel, whose scores never leave a multiprocessor.

A block takes some queries through the keys, a tile at a time. Each row keeps its greatest score so
far, and its sums are scaled down whenever that grows.
"""

import math
from typing import Any

from tvm import tirx

from tunefleet.compiler.cuda.pipelines import sums
from tunefleet.compiler.cuda.pipelines.copies import Copier, around
from tunefleet.compiler.cuda.pipelines.extraction import Product
from tunefleet.compiler.cuda.pipelines.recipe import attention_layout
from tunefleet.compiler.cuda.pipelines.statements import Grid, call, filled, serial, start, unrolled
from tunefleet.compiler.ir import find_all


def write_attention(scoring: Product, mixing: Product) -> Any:
    first, second = scoring.recipe, mixing.recipe
    (rows, columns), layout = first.sides, attention_layout(first, second)
    grid, down = Grid(layout.size), tirx.ceildiv(scoring.sizes.own[0], rows.tile)
    batch, top = grid.block // down, grid.block % down * rows.tile
    leading, width = [batch] * (first.batches > 1), sums.width_of(first)
    scores, mixed = (
        grid.buffer("scores", first.sums, "float32"),
        grid.buffer("mixed", second.sums, "float32"),
    )
    peaks, totals = (grid.buffer(name, first.own_rows, "float32") for name in ("peaks", "totals"))
    rounded = grid.buffer("rounded", width, second.sides[0].dtype)
    queries, shares = grid.shared_at(layout.queries), grid.shared_at(layout.shares)
    keys, values = Copier(grid, scoring, 1, "keys"), Copier(grid, mixing, 1, "values")
    name = f"Attention<tunefleet::{scoring.name}, tunefleet::{mixing.name}>"

    def tiles_of(step: Any) -> list[Any]:
        return [grid.shared_at(at + step % 2 * layout.stage) for at in (layout.keys, layout.values)]

    def copies_for(step: Any) -> list[Any]:
        key, (for_keys, for_values) = step * columns.tile, tiles_of(step)
        return [
            keys.copy(for_keys, batch, (key, 0), True),
            values.copy(for_values, batch, (0, key), True),
        ]

    def adjust(step: Any, group: Any) -> Any:
        """Scales and masks the scores as the function does. Keys beyond the last get no share."""
        row, column = sums.place_of(first, grid.thread, group)
        row, column, at = top + row, step * columns.tile + column, group * width

        def element(lane: Any) -> Any:
            stored = scoring.scatter.at([*leading, row, column + lane], scores[at + lane])
            (store,) = find_all(stored, tirx.BufferStore)
            return tirx.BufferStore(scores, store.value.astype("float32"), [at + lane])

        def beyond(lane: Any) -> Any:
            is_key = column + lane < scoring.sizes.own[1]
            kept = tirx.Select(is_key, scores[at + lane], tirx.const(-math.inf, "float32"))
            return tirx.BufferStore(scores, kept, [at + lane])

        adjusted = sums.inside_the_result(scoring, row, column, element)
        return tirx.SeqStmt([adjusted, unrolled(width, beyond)])

    def share(group: Any) -> Any:
        def element(lane: Any) -> Any:
            value = scores[group * width + lane].astype(str(rounded.dtype))
            return tirx.BufferStore(rounded, value, [lane])

        place = sums.place_of(first, grid.thread, group)
        put = call(f"{mixing.name}::put<0, {width}, 1>", shares, *place, start(rounded))
        return tirx.SeqStmt([unrolled(width, element), put])

    def one_tile(step: Any) -> Any:
        own_keys, own_values = tiles_of(step)
        work = [
            filled(scores, 0),
            call(f"{name}::score", start(scores), queries, own_keys, source=scoring.definition),
            unrolled(first.sums // width, lambda group: adjust(step, group)),
            call(f"{name}::weigh", *map(start, (scores, mixed, peaks, totals))),
            unrolled(first.sums // width, share),
            call(f"{name}::mix", start(mixed), shares, own_values, source=mixing.definition),
        ]
        return tirx.SeqStmt([call("await_tiles"), *around(copies_for(step + 1), *work)])

    own_queries = Copier(grid, scoring, 0, "queries").copy(queries, batch, (top, 0), True)
    body = [
        *(filled(*each) for each in ((mixed, 0), (peaks, -math.inf), (totals, 0))),
        *around([own_queries, *copies_for(tirx.const(0))]),
        serial(tirx.ceildiv(scoring.sizes.own[1], columns.tile), one_tile),
        call(f"{name}::finish", start(mixed), start(totals)),
        sums.stored(grid, mixing, mixed, leading, (top, 0)),
    ]
    return grid.nest(scoring.sizes.batches * down, first.threads, first.resident_blocks, body)
