"""A matrix product whose tiles are copied several steps ahead, on any of a GPU's three units.

`compiler.cuda.pipelines` writes its loops from a recipe. The trace also holds an ordinary
schedule of about the same shape, for stock TVM.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from tvm import s_tir

from tunefleet.compiler.cuda.pipelines import recipe as shapes
from tunefleet.compiler.cuda.pipelines.instructions import PTX_TYPES
from tunefleet.compiler.cuda.pipelines.recipe import FRAGMENT, MARK, Recipe, Side, Unit
from tunefleet.compiler.packing import SMALLEST_PACKED_BYTES
from tunefleet.core.hardware import AMPERE
from tunefleet.search.analysis.blocks import Access
from tunefleet.search.choices import Chooser, ceil_div, divisors
from tunefleet.search.gpu import machine, products, tensor_cores, threads
from tunefleet.search.gpu.pipeline_estimate import describe_pipeline, kernel_of, registers_of
from tunefleet.search.gpu.products import BATCH, COLUMNS, DEPTH, ROWS, Operand, Product
from tunefleet.search.gpu.tiles import TilePlan, TileStage

_ONLY_WITH_WGMMA = 90
_WARP_TILES = {
    Unit.FMA: ((4, 8, 16, 32, 48, 64), (8, 16, 32, 64, 96, 128)),
    Unit.MMA: ((16, 32, 48, 64), (16, 32, 48, 64)),
    Unit.WGMMA: ((16, 32), (16, 32, 64, 96, 128, 192, 256)),
}
_WARPS = {
    Unit.FMA: ((1, 2, 4, 8), (1, 2, 4)),
    Unit.MMA: ((1, 2, 4), (1, 2, 4)),
    Unit.WGMMA: ((4, 8, 12), (1, 2)),
}
_DEPTH_BYTES = {Unit.FMA: (32, 64, 128), Unit.MMA: (32, 64, 128, 256), Unit.WGMMA: (64, 128, 256)}
_MOST_SUMS, _MOST_WARPS, _MOST_STAGES, _MOST_RESIDENT = 128, 16, 5, 8
_BAND, _PACKING_THREADS = 8, 256
AS_IT_LIES, TURNED_IN_REGISTERS, _TURNED_BY_WORDS, _PACKED = range(4)
_TURNED_LANES = {TURNED_IN_REGISTERS: 4, _TURNED_BY_WORDS: 1}


def units_for(work: Product) -> list[Unit]:
    capability = machine.gpu_of(work.hardware).capability
    left, right = (str(operand.read.buffer.dtype) for operand in work.operands)
    total = str(work.block.writes[0].buffer.dtype)
    if capability < AMPERE:
        return []
    if left == right == total == "float32":
        return [Unit.FMA]
    are_floats = left == right and left in PTX_TYPES and "float" in left and total == "float32"
    are_bytes = left.endswith("int8") and right.endswith("int8") and total == "int32"
    if not (are_floats or are_bytes) or work.sizes[DEPTH] < FRAGMENT // 2:
        return []
    return [Unit.MMA, Unit.WGMMA] if capability == _ONLY_WITH_WGMMA else [Unit.MMA]


class PipelineStage:
    def __init__(self, work: Product, unit: Unit, constants: Collection[str]) -> None:
        self._work, self._unit, self._constants = work, unit, constants

    def decide(self, chooser: Chooser) -> "PipelinePlan":
        work, unit, item_size = self._work, self._unit, self._work.operands[0].read.item_size
        depths = [size // item_size for size in _DEPTH_BYTES[unit]]
        depth = chooser.choose("depth", until_covered(depths, work.sizes[DEPTH]))
        rows = self._side(chooser, 0, depth, machine.WARP * _MOST_SUMS, _MOST_WARPS)
        widest = machine.WARP * _MOST_SUMS // rows.warp_tile
        columns = self._side(chooser, 1, depth, widest, _MOST_WARPS // rows.warps)
        tile = 1, rows.tile, columns.tile, depth
        chunks = products.decide_chunks(work, chooser, tile)
        steps = ceil_div(work.sizes[DEPTH], depth * chunks)
        stages = chooser.choose("stages", range(2, min(_MOST_STAGES, steps + 1) + 1))
        down, across = ceil_div(rows.size, rows.tile), ceil_div(columns.size, columns.tile)
        is_large = across > _BAND and down * across > work.hardware.cores
        options = {"chunks": chunks, "stages": stages}
        options["overlaps"] = chooser.flag("overlaps", unit == Unit.WGMMA and stages > 2)
        options["band"] = divisors(down, _BAND)[-1] if chooser.flag("banded", is_large) else 1
        recipe = recipe_for(work, unit, (rows, columns), depth).model_copy(update=options)
        most = min(
            _MOST_RESIDENT,
            machine.resident_blocks(
                work.hardware, recipe.threads, registers_of(recipe), recipe.shared_bytes
            ),
            ceil_div(recipe.batches * down * across * chunks, work.hardware.cores),
        )
        resident = chooser.choose("resident", range(max(1, most - 1), max(1, most) + 1))
        return PipelinePlan(work, recipe.model_copy(update={"resident_blocks": resident}))

    def _side(
        self, chooser: Chooser, position: int, depth: int, widest: int, most_warps: int
    ) -> Side:
        operand = self._work.operands[position]
        size = self._work.sizes[operand.own]
        counts = [n for n in _WARPS[self._unit][position] if n <= most_warps]
        tiles = [n for n in _WARP_TILES[self._unit][position] if n <= widest]
        warp_tile = chooser.choose(
            f"warp_tile{position}", until_covered(tiles, ceil_div(size, counts[0]))
        )
        warps = chooser.choose(f"warps{position}", until_covered(counts, ceil_div(size, warp_tile)))
        return side_for(
            self._work, position, warp_tile, warps, depth, self._staging(chooser, operand)
        )

    def _staging(self, chooser: Chooser, operand: Operand) -> int:
        """The ordinary cores like tiles across the depth. Tensor cores need bytes along it."""
        read = operand.read
        can_pack = read.name in self._constants and read.is_plain and _is_large(read)
        if self._unit == Unit.FMA and operand.along == DEPTH:
            ways = [AS_IT_LIES, *[TURNED_IN_REGISTERS] * (operand.run % 2 == 0), _TURNED_BY_WORDS]
            return _PACKED if can_pack else chooser.choose(f"staging{operand.own}", ways)
        if read.item_size == 1 and operand.along != DEPTH:
            return _PACKED if can_pack else TURNED_IN_REGISTERS
        return AS_IT_LIES


def side_for(
    work: Product, position: int, warp_tile: int, warps: int, depth: int, staging: int
) -> Side:
    operand = work.operands[position]
    lies_along_depth, item_size = (
        (operand.along == DEPTH) != (staging == _PACKED),
        operand.read.item_size,
    )
    whole = work.sizes[DEPTH if lies_along_depth else operand.own]
    lanes = math.gcd(
        whole if staging == _PACKED else operand.run,
        depth if lies_along_depth else warp_tile * warps,
        _TURNED_LANES.get(staging, machine.WIDEST_LOAD_BYTES // item_size),
    )
    return Side(
        size=work.sizes[operand.own],
        tile=warp_tile * warps,
        warps=warps,
        dtype=str(operand.read.buffer.dtype),
        item_size=item_size,
        lanes=lanes,
        lies_along_depth=lies_along_depth,
        is_staged_along_depth=lies_along_depth != (staging in _TURNED_LANES),
    )


def recipe_for(work: Product, unit: Unit, sides: tuple[Side, Side], tile_depth: int) -> Recipe:
    batches, depth = work.sizes[BATCH], work.sizes[DEPTH]
    return Recipe(unit=unit, sides=sides, batches=batches, depth=depth, tile_depth=tile_depth)


def _is_large(read: Access) -> bool:
    return math.prod(read.shape) * read.item_size >= SMALLEST_PACKED_BYTES


def until_covered(options: list[int], size: int) -> list[int]:
    return options[: 1 + sum(option < size for option in options)]


@dataclass
class PipelinePlan:
    work: Product
    recipe: Recipe

    @property
    def works(self) -> list[Product]:
        return [self.work]

    def describe(self) -> tuple[float, dict[str, float]]:
        return describe_pipeline(self.work, self.recipe)

    def apply(self, schedule: s_tir.Schedule) -> None:
        kernel_of(self.work, self.recipe).require_fit()
        self.mark(schedule)

    def mark(self, schedule: s_tir.Schedule) -> None:
        grid = (ordinary := self._ordinary()).apply(schedule)
        sides = tuple(
            side.model_copy(update={"was_staged_along_depth": layout == DEPTH})
            for side, layout in zip(self.recipe.sides, ordinary.layouts, strict=True)
        )
        recipe = self.recipe.model_copy(update={"sides": sides})
        schedule.annotate(grid, MARK, recipe.model_dump_json())
        for operand, side in zip(self.work.operands, sides, strict=True):
            if side.lies_along_depth != (operand.along == DEPTH):
                self._pack(schedule, grid, operand, side.lies_along_depth)

    def _pack(
        self, schedule: s_tir.Schedule, grid: Any, operand: Operand, along_depth: bool
    ) -> None:
        """In a kernel of its own, which a build moves out of the call."""
        copy = next(
            block
            for block in schedule.get_child_blocks(grid)
            if any(read.source.same_as(operand.read.buffer) for read in schedule.get(block).reads)
        )
        packing = schedule.cache_read(copy, 0, "global")
        last, plain = self.work.groups[DEPTH if along_depth else operand.own], operand.read.plain
        ranks: dict[int | None, int] = {axis: rank for rank, axis in enumerate(last)}
        order = sorted(range(len(plain)), key=lambda n: ranks.get(plain[n], -1))
        schedule.transform_layout(packing, ("write", 0), lambda *index: [index[n] for n in order])
        elements = threads.fuse_or_add(schedule, list(schedule.get_loops(packing)), packing)
        blocks, workers = schedule.split(elements, [None, _PACKING_THREADS])
        threads.bind_grid(schedule, blocks)
        schedule.bind(workers, "threadIdx.x")

    def _ordinary(self) -> TilePlan | tensor_cores.TensorCorePlan:
        has_wmma, kept = tensor_cores.can_take(self.work), {"chunks": 1, "pipelined": 1}
        for group, side in zip((ROWS, COLUMNS), self.recipe.sides, strict=True):
            kept |= {f"warps{group}": 2, f"fragments{group}": side.tile // (2 * shapes.FRAGMENT)}
            kept |= {f"width{group}": 4, f"threads{group}": min(16, side.tile // 4)}
            kept |= {f"strips{group}": min(2, side.tile // 64), f"lanes{group - ROWS}": 4}
        stage = (tensor_cores.TensorCoreStage if has_wmma else TileStage)(self.work)
        plan = stage.decide(Chooser.repeating(kept | {"depth": 32 if has_wmma else 8}))
        plan.tiling = replace(plan.tiling, chunks=self.recipe.chunks)
        if plan.tiling.steps(self.work) == 1:
            plan.tiling = replace(plan.tiling, pipelined=False)
        return plan
