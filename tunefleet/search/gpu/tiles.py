"""A matrix product on the ordinary cores: tiles in shared memory, and sums in registers.

A thread's sums lie in strips a few elements wide and a whole block's width apart, so that
neighbouring threads read neighbouring vectors of shared memory.
"""

from dataclasses import dataclass
from typing import Any

from tvm import s_tir

from tunefleet.search import loops as rewrite
from tunefleet.search.choices import Chooser, divisors
from tunefleet.search.gpu import machine, threads
from tunefleet.search.gpu.products import (
    COLUMNS,
    DEPTH,
    ROWS,
    Matrices,
    Product,
    Tiling,
    decide_tiling,
)

_WARP_SHAPE = (4, 8)
"""Threads by rows and columns. Either operand then takes one pass through shared memory."""
_FEWEST_THREADS, _MOST_THREADS = 32, 512
_LONGEST_DEPTH = 36
_ROW_PADDING = 4
_OTHER_REGISTERS = 28


@dataclass(frozen=True)
class _Side:
    strips: int
    threads: int
    width: int

    @property
    def own(self) -> int:
        return self.strips * self.width

    @property
    def tile(self) -> int:
        return self.own * self.threads


class TileStage:
    def __init__(self, work: Product) -> None:
        self.work = work

    def decide(self, chooser: Chooser) -> "TilePlan":
        rows = self._side(chooser, ROWS, 1, machine.WARP)
        fewest, most = (max(1, n // rows.threads) for n in (_FEWEST_THREADS, _MOST_THREADS))
        columns = self._side(chooser, COLUMNS, fewest, min(most, machine.WARP))
        size = self.work.sizes[DEPTH]
        depths = set(machine.powers_of_two(4, min(32, machine.covering(size))))
        if size % 8:
            depths |= set(divisors(size, _LONGEST_DEPTH)[-2:])
        depth = chooser.choose("depth", sorted(depths))
        count = rows.threads * columns.threads
        tiling = decide_tiling(self.work, chooser, rows.tile, columns.tile, depth, count)
        return TilePlan(self.work, tiling, rows, columns)

    def _side(self, chooser: Chooser, group: int, fewest: int, most: int) -> _Side:
        room = machine.covering(self.work.sizes[group])
        widest = machine.WIDEST_LOAD_BYTES // max(4, self.work.block.writes[0].item_size)
        width = chooser.choose(f"width{group}", machine.powers_of_two(1, min(widest, room)))
        counts = machine.powers_of_two(fewest, min(most, room // width))
        count = chooser.choose(f"threads{group}", counts)
        strips = range(1, max(1, min(4, room // width // count)) + 1)
        return _Side(chooser.choose(f"strips{group}", strips), count, width)


@dataclass
class TilePlan:
    work: Product
    tiling: Tiling
    rows: _Side
    columns: _Side

    layouts = (ROWS, COLUMNS)

    def describe(self) -> tuple[float, dict[str, float]]:
        cycles, features = self.tiling.describe(self.work, self._kernel())
        for name, side in (("rows", self.rows), ("columns", self.columns)):
            features |= {f"own_{name}": side.own, f"{name}_width": side.width}
        return cycles, features | {"unit": 0, "sums": self.rows.own * self.columns.own}

    def _kernel(self) -> machine.Kernel:
        work, tiling, rows, columns = self.work, self.tiling, self.rows, self.columns
        steps, depth, warps = tiling.steps(work), tiling.tile[DEPTH], tiling.threads / machine.WARP
        sums, loads = rows.own * columns.own, rows.strips + columns.strips
        copying = tiling.copy_instructions(work, self.layouts)
        rate = machine.float_units(work.hardware) / (machine.SCHEDULERS * machine.WARP)
        issued = max(depth * (sums + loads) + copying + 12, depth * sums / rate)
        passes = sum(side.strips * max(1, side.width / 2) for side in (rows, columns))
        tile_bytes, words = tiling.tile_bytes(work), max(1, work.block.writes[0].item_size // 4)
        in_flight = tile_bytes // (4 * tiling.threads) if tiling.pipelined else 0
        wait = machine.MEMORY_LATENCY - (min(issued, machine.MEMORY_LATENCY) * tiling.pipelined)
        padding = 2 * depth * (_ROW_PADDING + machine.WARP) * work.operands[0].read.item_size
        return machine.Kernel(
            work.hardware,
            blocks=tiling.blocks(work),
            threads=tiling.threads,
            registers=words * (sums + 2 * (rows.own + columns.own)) + in_flight + _OTHER_REGISTERS,
            busy_cycles=steps * warps * max(issued / machine.SCHEDULERS, depth * passes + copying),
            stalled_cycles=steps * (wait + 80) + 2 * machine.MEMORY_LATENCY,
            loaded_bytes=steps * tile_bytes,
            distinct_bytes=threads.distinct_bytes([*work.block.reads, *work.block.writes]),
            static_shared_bytes=(tile_bytes + padding) * (1 + tiling.pipelined),
        )

    def apply(self, schedule: s_tir.Schedule) -> Any:
        """Returns the loop over its blocks."""
        self._kernel().require_fit()
        work, tiling = self.work, self.tiling
        product = Matrices(schedule, work, tiling, self.layouts)
        rows = self._split(schedule, product.rows, self.rows, _WARP_SHAPE[0])
        columns = self._split(schedule, product.columns, self.columns, _WARP_SHAPE[1])
        tiles, strips, warps, lanes, own = zip(rows, columns, strict=True)
        step, depth = schedule.split(product.depth, [None, tiling.tile[DEPTH]])
        schedule.reorder(*tiles, *strips, *warps, *lanes, step, depth, *own)
        threads.bind_grid(schedule, grid := schedule.fuse(*product.batches, *tiles))
        for loop, tag in zip(strips, ("vthread.y", "vthread.x"), strict=True):
            schedule.bind(loop, tag)
        workers = schedule.fuse(*warps, *lanes)
        schedule.bind(workers, "threadIdx.x")
        threads.unroll(schedule, depth, *own)

        store = schedule.cache_write(product.handle, 0, "local")
        schedule.reverse_compute_at(store, workers, preserve_unit_loops=True)
        stored_rows, stored_columns = schedule.get_loops(store)[-2:]
        threads.unroll(schedule, stored_rows)
        if tiling.chunks > 1 or work.output_run % self.columns.width == 0:
            threads.vectorize(schedule, stored_columns)
        for position, operand in enumerate(work.operands):
            copy = product.stage(position, "shared", step, {"threadIdx.x": tiling.threads})
            if operand.along == DEPTH:
                # Its columns are written, and would all fall in one bank.
                schedule.storage_align(copy, 0, -2, machine.WARP, _ROW_PADDING)
            self._load_strips(schedule, product.handle, copy, depth)
        schedule.decompose_reduction(product.handle, step)
        product.finish(step)
        return grid

    def _split(self, schedule: s_tir.Schedule, loop: Any, side: _Side, in_warp: int) -> list[Any]:
        lanes = min(side.threads, in_warp)
        factors = [None, side.strips, side.threads // lanes, lanes, side.width]
        return list(schedule.split(loop, factors))

    def _load_strips(self, schedule: s_tir.Schedule, handle: Any, copy: Any, depth: Any) -> None:
        index = rewrite.read_position(schedule, handle, schedule.get(copy).writes[0].source)
        strip = schedule.cache_read(handle, index, "local")
        schedule.compute_at(strip, depth, preserve_unit_loops=True)
        threads.vectorize(schedule, schedule.get_loops(strip)[-1])
