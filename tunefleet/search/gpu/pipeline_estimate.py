"""How long a pipelined product takes, roughly."""

import math

from tunefleet.compiler.cuda.pipelines import recipe as shapes
from tunefleet.compiler.cuda.pipelines.recipe import Recipe, Side, Unit
from tunefleet.search.choices import ceil_div
from tunefleet.search.gpu import machine, products, threads
from tunefleet.search.gpu.products import Product

_OTHER_REGISTERS = 24
_PRODUCT_BYTES_PER_CYCLE = {Unit.MMA: 2600, Unit.WGMMA: 4096}
"""A multiprocessor's multiply-adds, times the size of an element."""
_BARRIER_CYCLES = 60
_COPY_INSTRUCTIONS, _GATHER_INSTRUCTIONS = 4, 6


def registers_of(recipe: Recipe) -> int:
    """Of one thread, at least."""
    rows, columns = recipe.sides
    operands = {
        Unit.FMA: sum(
            side.warp_tile // lanes * (3 if side.is_staged_along_depth else 2)
            for side, lanes in ((rows, shapes.LANES_DOWN), (columns, shapes.LANES_ACROSS))
        ),
        Unit.MMA: (rows.warp_tile + columns.warp_tile) // 4,
        Unit.WGMMA: 8,
    }
    # A load narrower than a register takes a whole one, and another for its address.
    held = sum(
        _loads(recipe, side) * (side.lanes * side.item_size // 4 or 2)
        for side in recipe.sides
        if not side.can_bypass_registers
    )
    return recipe.sums + operands[recipe.unit] + held + _OTHER_REGISTERS


def step_cycles(work: Product, recipe: Recipe) -> float:
    """For which one block keeps the busiest unit at work."""
    (rows, columns), warps = recipe.sides, recipe.threads // machine.WARP
    tile_bytes = sum(_tile_bytes(recipe, side) for side in recipe.sides)
    count, copying = rows.tile * columns.tile * recipe.tile_depth, _copying(work, recipe)
    if recipe.unit == Unit.FMA:
        loads = recipe.tile_depth * (
            rows.warp_tile / shapes.LANES_DOWN / _loaded_at_once(recipe, 0)
            + columns.warp_tile / shapes.LANES_ACROSS / _loaded_at_once(recipe, 1)
        )
        issued = (count / machine.WARP + warps * (loads + copying + 10)) / machine.SCHEDULERS
        arithmetic = count / machine.float_units(work.hardware)
        read = warps * loads * 2 * machine.SHARED_BYTES_PER_CYCLE
    else:
        issued = warps * (copying + 20) / machine.SCHEDULERS
        arithmetic = count * rows.item_size / _PRODUCT_BYTES_PER_CYCLE[recipe.unit]
        readers = rows.warps if recipe.unit == Unit.MMA else rows.tile // 64
        read = _tile_bytes(recipe, rows) * columns.warps + _tile_bytes(recipe, columns) * readers
    return max(issued, arithmetic, (read + tile_bytes) / machine.SHARED_BYTES_PER_CYCLE)


def kernel_of(work: Product, recipe: Recipe) -> machine.Kernel:
    step, warps = step_cycles(work, recipe), recipe.threads // machine.WARP
    tile_bytes = sum(_tile_bytes(recipe, side) for side in recipe.sides)
    covered = recipe.ahead if all(side.can_bypass_registers for side in recipe.sides) else 1
    wait = max(0, machine.MEMORY_LATENCY / covered - step) + _BARRIER_CYCLES / (1 + recipe.overlaps)
    storing = warps * recipe.sums * (3 if recipe.unit == Unit.FMA else 6) / machine.SCHEDULERS
    allowed = machine.registers_for(work.hardware, recipe.threads * recipe.resident_blocks)
    least = registers_of(recipe)
    return machine.Kernel(
        work.hardware,
        blocks=_blocks(recipe),
        threads=recipe.threads,
        # Given room, the compiler keeps addresses and later operands in registers too.
        registers=max(least, min(allowed, least + 40)),
        busy_cycles=recipe.steps * step + storing,
        stalled_cycles=recipe.steps * wait + 2 * machine.MEMORY_LATENCY,
        loaded_bytes=recipe.steps * tile_bytes,
        distinct_bytes=threads.distinct_bytes([*work.block.reads, *work.block.writes]),
        dynamic_shared_bytes=recipe.shared_bytes,
    )


def describe_pipeline(work: Product, recipe: Recipe) -> tuple[float, dict[str, float]]:
    (rows, columns), kernel = recipe.sides, kernel_of(work, recipe)
    tile = 1, rows.tile, columns.tile, recipe.tile_depth
    lanes = tuple(side.lanes for side in recipe.sides)
    tiling = products.Tiling(tile, recipe.threads, recipe.chunks, lanes, pipelined=True)
    cycles, features = tiling.describe(work, kernel)
    allowed = machine.registers_for(work.hardware, recipe.threads * recipe.resident_blocks)
    features |= {"unit": 2 + recipe.unit, "stages": recipe.stages, "overlaps": recipe.overlaps}
    features |= {"band": recipe.band, "spare_registers": allowed - registers_of(recipe)}
    features |= {"sums": recipe.sums, "copy_instructions": _copying(work, recipe)}
    for n, side in enumerate(recipe.sides):
        features |= {f"warp_tile{n}": side.warp_tile, f"turned{n}": side.is_turned}
        features |= {f"staged_along_depth{n}": side.is_staged_along_depth}
    return cycles, features


def _blocks(recipe: Recipe) -> int:
    tiles = math.prod(ceil_div(side.size, side.tile) for side in recipe.sides)
    return recipe.chunks * recipe.batches * tiles


def _tile_bytes(recipe: Recipe, side: Side) -> int:
    return side.tile * recipe.tile_depth * side.item_size


def _loads(recipe: Recipe, side: Side) -> int:
    """Of one thread in one step."""
    return ceil_div(side.tile * recipe.tile_depth, recipe.threads * side.lanes)


def _loaded_at_once(recipe: Recipe, position: int) -> int:
    return 4 if recipe.sides[position].is_staged_along_depth else recipe.strip(position)


def _copying(work: Product, recipe: Recipe) -> float:
    """One thread's instructions in one step."""
    total = 0.0
    for operand, side in zip(work.operands, recipe.sides, strict=True):
        each = _COPY_INSTRUCTIONS + _GATHER_INSTRUCTIONS * (not operand.read.is_plain)
        if not side.can_bypass_registers:
            each += side.lanes if side.is_turned else 1
        total += each * _loads(recipe, side)
    return total
