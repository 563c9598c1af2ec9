"""A float16 matrix product on tensor cores, through the WMMA intrinsics that stock TVM has.

Each warp keeps a few 16×16 fragments of sums. They leave through shared memory, so that any
epilogue, padding or output layout can follow.
"""

from dataclasses import dataclass
from typing import Any

from tvm import s_tir

from tunefleet.compiler.patches import cuda_intrinsics
from tunefleet.search import loops as rewrite
from tunefleet.search.choices import Chooser, ceil_div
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

_FRAGMENT = 16
_SCOPE = "shared.dyn"
_ROW_PADDING = 8
"""Keeps rows in different banks, and each on the 16 bytes that WMMA needs."""
_CYCLES_PER_FRAGMENT = 4
_FRAGMENT_BYTES = 2 * _FRAGMENT**2
_OTHER_REGISTERS = 40
_STORE_LANES = 4


def can_take(work: Product) -> bool:
    """Below half a fragment, nearly all of the work would be padding."""
    return (
        all(str(operand.read.buffer.dtype) == "float16" for operand in work.operands)
        and str(work.block.writes[0].buffer.dtype) in ("float16", "float32")
        # The intrinsic matches the factors only in this order.
        and work.operands[0].read is work.block.reads[0]
        and min(work.sizes[ROWS:]) >= _FRAGMENT // 2
    )


@dataclass(frozen=True)
class _Side:
    warps: int
    fragments: int

    @property
    def tile(self) -> int:
        return self.warps * self.fragments * _FRAGMENT


class TensorCoreStage:
    def __init__(self, work: Product) -> None:
        self.work = work

    def decide(self, chooser: Chooser) -> "TensorCorePlan":
        rows, columns = self._side(chooser, ROWS), self._side(chooser, COLUMNS)
        deepest = min(4 * _FRAGMENT, machine.covering(self.work.sizes[DEPTH]))
        depth = chooser.choose("depth", machine.powers_of_two(_FRAGMENT, deepest))
        count = rows.warps * columns.warps * machine.WARP
        tiling = decide_tiling(self.work, chooser, rows.tile, columns.tile, depth, count)
        return TensorCorePlan(self.work, tiling, rows, columns)

    def _side(self, chooser: Chooser, group: int) -> _Side:
        room = machine.covering(ceil_div(self.work.sizes[group], _FRAGMENT))
        fragments = chooser.choose(f"fragments{group}", range(1, min(4, room) + 1))
        warps = chooser.choose(f"warps{group}", machine.powers_of_two(1, min(4, room // fragments)))
        return _Side(warps, fragments)


@dataclass
class TensorCorePlan:
    work: Product
    tiling: Tiling
    rows: _Side
    columns: _Side

    @property
    def layouts(self) -> tuple[int, int]:
        """TVM has intrinsics for either layout of the right operand only."""
        return DEPTH, self.work.operands[1].along

    @property
    def _staged_bytes(self) -> list[int]:
        tile, copies = self.tiling.tile, 1 + self.tiling.pipelined
        return [
            2 * copies * tile[own] * tile[DEPTH] // tile[along] * (tile[along] + _ROW_PADDING)
            for own, along in zip((ROWS, COLUMNS), self.layouts, strict=True)
        ]

    @property
    def _stride(self) -> int:
        """Of the sums in shared memory, which must not fit into one operand's buffer.

        TVM would reuse that buffer, and then refuse it for its type.
        """
        row_bytes = self.rows.tile * self.work.block.writes[0].item_size
        least = max(self.columns.tile, max(self._staged_bytes) // row_bytes)
        return ceil_div(least, _FRAGMENT) * _FRAGMENT + _ROW_PADDING

    def describe(self) -> tuple[float, dict[str, float]]:
        cycles, features = self.tiling.describe(self.work, self._kernel())
        features |= {"unit": 1, "row_fragments": self.rows.fragments}
        return cycles, features | {"column_fragments": self.columns.fragments}

    def _kernel(self) -> machine.Kernel:
        work, tiling, rows, columns = self.work, self.tiling, self.rows, self.columns
        steps, depth, warps = tiling.steps(work), tiling.tile[DEPTH], rows.warps * columns.warps
        sums, loads = rows.fragments * columns.fragments, rows.fragments + columns.fragments
        tile_bytes, slices = tiling.tile_bytes(work), warps * depth // _FRAGMENT
        busy = max(
            slices * sums * _CYCLES_PER_FRAGMENT,
            (slices * loads * _FRAGMENT_BYTES + tile_bytes) / machine.SHARED_BYTES_PER_CYCLE,
        )
        busy += warps * tiling.copy_instructions(work, self.layouts) / machine.SCHEDULERS
        in_flight = tile_bytes // (4 * tiling.threads) if tiling.pipelined else 0
        wait = machine.MEMORY_LATENCY - (min(busy, machine.MEMORY_LATENCY) * tiling.pipelined)
        item_size = work.block.writes[0].item_size
        stored = rows.tile * columns.tile * item_size
        return machine.Kernel(
            work.hardware,
            blocks=tiling.blocks(work),
            threads=tiling.threads,
            registers=8 * sums + 4 * loads + in_flight + _OTHER_REGISTERS,
            busy_cycles=steps * busy + 2 * stored / machine.SHARED_BYTES_PER_CYCLE,
            stalled_cycles=steps * (wait + 80) + 2 * machine.MEMORY_LATENCY,
            loaded_bytes=steps * tile_bytes,
            distinct_bytes=threads.distinct_bytes([*work.block.reads, *work.block.writes]),
            # TVM lets the sums take the operands' place.
            dynamic_shared_bytes=max(sum(self._staged_bytes), rows.tile * self._stride * item_size),
        )

    def apply(self, schedule: s_tir.Schedule) -> Any:
        """Returns the loop over its blocks."""
        self._kernel().require_fit()
        work, tiling = self.work, self.tiling
        names = cuda_intrinsics.load_wmma(
            load_scope=_SCOPE,
            store_scope=_SCOPE,
            in_dtype="float16",
            out_dtype=str(work.block.writes[0].buffer.dtype),
            trans_b=self.layouts[1] == DEPTH,
        )
        product = Matrices(schedule, work, tiling, self.layouts)
        rows, columns = (
            schedule.split(loop, [None, side.warps, side.fragments, _FRAGMENT])
            for loop, side in ((product.rows, self.rows), (product.columns, self.columns))
        )
        tiles, warps, fragments, elements = zip(rows, columns, strict=True)
        slices = tiling.tile[DEPTH] // _FRAGMENT
        step, part, depth = schedule.split(product.depth, [None, slices, _FRAGMENT])
        schedule.reorder(*tiles, *warps, step, part, *fragments, *elements, depth)
        threads.bind_grid(schedule, grid := schedule.fuse(*product.batches, *tiles))
        warp = schedule.fuse(*warps)
        schedule.bind(warp, "threadIdx.y")
        threads.unroll(schedule, part, *fragments)

        bound = {"threadIdx.y": tiling.threads // machine.WARP, "threadIdx.x": machine.WARP}
        for position, letter in enumerate("ab"):
            copy = product.stage(position, _SCOPE, step, bound)
            schedule.storage_align(copy, 0, -2, _FRAGMENT, _ROW_PADDING)
            staged = schedule.get(copy).writes[0].source
            index = rewrite.read_position(schedule, product.handle, staged)
            load = schedule.cache_read(product.handle, index, f"wmma.matrix_{letter}")
            schedule.compute_at(load, part, preserve_unit_loops=True)
            _tensorize(schedule, load, names[f"load_{letter}"])
        store = schedule.cache_write(product.handle, 0, _SCOPE)
        unload = schedule.cache_write(product.handle, 0, "wmma.accumulator")
        for block in (unload, store):
            schedule.reverse_compute_at(block, warp, preserve_unit_loops=True)
        self._spread_store(schedule, store)
        clear = schedule.decompose_reduction(product.handle, step)
        product.finish(step)
        unload = _tensorize(schedule, unload, names["store"])
        schedule.storage_align(unload, 0, -2, self._stride + 1, self._stride)
        schedule.tensorize(schedule.get_loops(clear)[-2], names["init"])
        schedule.tensorize(elements[0], names["compute"])
        return grid

    def _spread_store(self, schedule: s_tir.Schedule, store: Any) -> None:
        is_whole = self.tiling.chunks > 1 or self.work.output_run % _STORE_LANES == 0
        elements = schedule.fuse(*schedule.get_loops(store)[-2:])
        factors = [None, machine.WARP, _STORE_LANES if is_whole else 1]
        _, workers, lanes = schedule.split(elements, factors)
        schedule.bind(workers, "threadIdx.x")
        threads.vectorize(schedule, lanes)


def _tensorize(schedule: s_tir.Schedule, block: Any, name: str) -> Any:
    rows, columns = (
        schedule.split(loop, [None, _FRAGMENT]) for loop in schedule.get_loops(block)[-2:]
    )
    schedule.reorder(rows[0], columns[0], rows[1], columns[1])
    threads.unroll(schedule, rows[0], columns[0])
    fragment = schedule.blockize(rows[1])
    schedule.tensorize(fragment, name)
    return fragment
