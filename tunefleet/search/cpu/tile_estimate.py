"""A rough count of the cycles that a tiling takes.

The prior and the cost model learn, from the features listed here, how far off it is.
"""

import math

from tunefleet.search.analysis.blocks import Access
from tunefleet.search.choices import ceil_div, imbalance
from tunefleet.search.cpu.dot_products import DOT_LANES
from tunefleet.search.cpu.tile_features import demands_of
from tunefleet.search.cpu.tiles import Contraction, Placement, Tiling, reads_whole_strips
from tunefleet.search.loops import LAUNCH_CYCLES

_MULTIPLIES_PER_CYCLE = 2
_LOADS_PER_CYCLE = 2
_INTEGER_OPERATIONS_PER_CYCLE = 3
_MULTIPLY_LATENCY = 4
_L2_BYTES_PER_CYCLE = 32
_FAR_BYTES_PER_CYCLE = 16
_COLD_BYTES_PER_CYCLE = 10
_UNHIDDEN_SHARE = 0.1
"""Of the lesser of the arithmetic and the reading."""
_L1_WAYS = 8
_CYCLES_TO_START_A_LOOP = 6
_CYCLES_PER_PRODUCED_VECTOR = {
    Placement.UP_FRONT: 4,
    Placement.IN_PANEL: 3,
    Placement.IN_TILE: 0.7,
    Placement.INLINED: 0.5,
}
_CYCLES_TO_ROUND_A_VECTOR = 4
_CYCLES_TO_TEST_AN_ELEMENT = 0.7
_MULTIPLIES_IN_DECODED_CACHE = 256
_CACHE_LINE = 64
_PAGE = 4096
_PREFETCHED_RUN = 128


def describe_tiling(work: Contraction, tiling: Tiling) -> tuple[float, dict[str, float]]:
    block, vector_axis = work.block, tiling.vector_axis
    width = tiling.tile[vector_axis]
    vectors = ceil_div(width, work.lanes)
    rows, density = tiling.rows, 1 / math.prod(sieve.modulus for sieve in tiling.sieves)
    accumulators = rows * vectors
    outputs = math.prod(tiling.extents[axis] for axis in block.spatial)
    tiles = outputs // (rows * width)
    panels = outputs // math.prod(tiling.panel[axis] for axis in block.spatial)
    depth = math.prod(tiling.panel[axis] for axis in block.reduced)
    reduction = math.prod(tiling.extents[axis] for axis in block.reduced)
    passes, at_once = reduction // depth, tiling.dot.length if tiling.dot else 1

    features = demands_of(work, tiling)
    placed = zip(work.producers, tiling.producers, strict=True)
    in_registers = [producer for producer, where in placed if where >= Placement.IN_TILE]
    loads = copying = near_bytes = far_bytes = 0.0
    for read, pack in zip(block.reads, tiling.packs, strict=True):
        streamed = work.streams(read, vector_axis)
        if not any(read in block.reads_of(producer) for producer in in_registers):
            loads += _loads_per_step(work, tiling, read, pack, vectors)
        copying += _copy_cycles(work, tiling, read, pack, panels * passes)
        near, far = _traffic(work, tiling, read, pack, tiles * passes, panels * passes)
        near_bytes, far_bytes = near_bytes + near * density, far_bytes + far * density
        side = "vector" if streamed else "scalar"
        features[f"{side}_pack"] = pack
        features[f"{side}_is_constant"] = work.is_constant(read)
        features[f"{side}_panel_bytes"] = read.footprint(tiling.panel) * read.item_size
    for producer, placement in zip(work.producers, tiling.producers, strict=True):
        read = block.reads_of(producer)[0]
        if placement is Placement.UP_FRONT and work.is_constant(read):
            continue
        produced = {
            Placement.UP_FRONT: producer.size,
            Placement.IN_PANEL: read.footprint(tiling.panel) * panels * passes,
        }.get(placement, read.footprint(tiling.strip(block)) * tiles * passes)
        rounds = producer.costly and str(read.buffer.dtype) == "bfloat16"
        per_vector = _CYCLES_PER_PRODUCED_VECTOR[placement] + _CYCLES_TO_ROUND_A_VECTOR * rounds
        if len(producer.extents) - 1 in (producer.branch_axes or ()):
            # Its test differs from lane to lane.
            per_vector = max(per_vector, _CYCLES_TO_TEST_AN_ELEMENT * work.lanes)
        copying += produced / work.lanes * per_vector
        features["producer_placement"] = placement
        features["producer_repeats"] = produced / producer.size

    # A short sum's wait for its own results overlaps with the next tile's work.
    latency = min(_MULTIPLY_LATENCY, work.reduction / 8)
    step = max(accumulators / _MULTIPLIES_PER_CYCLE, loads / _LOADS_PER_CYCLE, latency)
    if tiling.dot and tiling.dot.kind is None and work.lanes < DOT_LANES:
        step = _step_in_avx2(rows, vectors, work.hardware.vector_registers)
    step += 0.1 * loads + 0.25 / tiling.unroll
    if tiling.unroll * accumulators > _MULTIPLIES_IN_DECODED_CACHE:
        step *= 1.1
    if width % work.lanes and width & (width - 1):
        step *= 1.3
    padded = {axis for axis, size in enumerate(tiling.extents) if size != block.extents[axis]}
    guarded = any(r.axes & padded and not p for r, p in zip(block.reads, tiling.packs, strict=True))
    # Each row takes an address, and rows far apart compete for one set of the cache.
    step += 0.5 * max(0, rows - _L1_WAYS) / vectors
    nested = [tiling.panel[axis] // tiling.steps_at_once(axis) for axis in tiling.reduced]
    if len(nested := [count for count in nested if count > 1]) > 1 and nested[-1] > tiling.unroll:
        step += _CYCLES_TO_START_A_LOOP / nested[-1]
    scatters = vector_axis != work.output.plain[-1]
    store = rows * width if scatters else accumulators * (3 if padded else 1)
    steps = reduction * density / at_once
    compute = tiles * (steps * step + store + 8 + (passes - 1) * 3 * accumulators)
    memory = near_bytes / _L2_BYTES_PER_CYCLE + far_bytes / _FAR_BYTES_PER_CYCLE
    uneven = imbalance(panels, tiling.cores)
    waiting = sum(_cold_cycles(work, tiling, n) for n in range(len(block.reads)))
    busy = max(compute, memory) + _UNHIDDEN_SHARE * min(compute, memory)
    cycles = (busy + copying + waiting) * uneven / tiling.cores
    if tiling.cores > 1:
        copies = [
            p for r, p in zip(block.reads, tiling.packs, strict=True) if not work.is_constant(r)
        ]
        cycles += LAUNCH_CYCLES * (1 + copies.count(Placement.UP_FRONT))

    features |= {
        "width": width,
        "vectors": vectors,
        "lane_use": width / (vectors * work.lanes),
        "rows": rows,
        "longest_row_tile": max(t for a, t in enumerate(tiling.tile) if a != vector_axis),
        "accumulators": accumulators,
        "loads_per_multiply": loads / accumulators,
        "padding": outputs * reduction / block.size,
        "scatters": scatters,
        "guarded": guarded,
        "prefetches": tiling.prefetched is not None,
        "panels": panels,
        "imbalance": uneven,
        "panel_width": tiling.panel[vector_axis],
        "panel_rows": outputs // panels // tiling.panel[vector_axis],
        "depth": depth,
        "dot": at_once,
        "passes": passes,
        "unroll": tiling.unroll,
        "unrolled_multiplies": tiling.unroll * accumulators,
        "vector_panels_first": tiling.vector_panels_first,
        "vector_tiles_first": tiling.vector_tiles_first,
        "copy_share": copying / compute,
        "near_share": near_bytes / compute,
        "far_share": far_bytes / compute,
        "cold_share": waiting / compute,
        "step_over_least": step * _MULTIPLIES_PER_CYCLE / accumulators,
        "steps_share": tiles * steps * step / compute,
        "cores": tiling.cores,
    }
    return cycles, features


def _cold_cycles(work: Contraction, tiling: Tiling, position: int) -> float:
    """The wait for weights that are too large to have stayed in the core's caches."""
    read = work.block.reads[position]
    if not work.is_cold(read):
        return 0.0
    share: float = 1 if reads_whole_strips(work, tiling, position) else 2
    if position == tiling.prefetched:
        one_column = tiling.panel[tiling.vector_axis] == tiling.tile[tiling.vector_axis]
        is_spread = tiling.vector_tiles_first or one_column
        passes = math.prod(
            tiling.panel[a] // tiling.tile[a] for a in work.long_axes if a not in read.axes
        )
        share = 0.7 / passes if is_spread else 0.7
    return share * math.prod(read.shape) * read.item_size / _COLD_BYTES_PER_CYCLE


def _step_in_avx2(rows: int, vectors: int, registers: int) -> float:
    """Each word of bytes is split in two registers, and each half is multiplied and then added."""
    operations = 4 * rows * vectors + 3 * vectors + 2 * rows
    spilled = max(0, rows * vectors + 2 * min(rows, vectors) + 4 - registers)
    return operations / _INTEGER_OPERATIONS_PER_CYCLE + spilled


def _loads_per_step(
    work: Contraction, tiling: Tiling, read: Access, pack: Placement, vectors: int
) -> float:
    vector_axis = tiling.vector_axis
    rows = math.prod(tiling.tile[a] // tiling.phases[a] for a in read.axes if a != vector_axis)
    if not work.streams(read, vector_axis):
        return rows
    if pack or read.stride(vector_axis) == 1:
        return rows * vectors
    return rows * tiling.tile[vector_axis]


def _copy_cycles(
    work: Contraction, tiling: Tiling, read: Access, pack: Placement, panel_passes: int
) -> float:
    if not pack or work.is_constant(read):
        return 0.0
    in_panel = pack is Placement.IN_PANEL
    copied = read.footprint(tiling.panel) * panel_passes if in_panel else math.prod(read.shape)
    vector_axis = tiling.vector_axis
    transposes = work.streams(read, vector_axis) and read.stride(vector_axis) != 1
    per_byte = (2 if in_panel else 4) / _L2_BYTES_PER_CYCLE
    return copied * (read.item_size * per_byte + (1 if transposes else 0))


def _traffic(
    work: Contraction,
    tiling: Tiling,
    read: Access,
    pack: Placement,
    tile_passes: int,
    panel_passes: int,
) -> tuple[float, float]:
    """Bytes of this operand that come from the L2 cache, and from beyond it."""
    hardware, vector_axis = work.hardware, tiling.vector_axis
    strip = tiling.strip(work.block)
    strip_bytes = read.footprint(strip) * read.item_size
    panel_bytes = read.footprint(tiling.panel) * read.item_size
    streamed = work.streams(read, vector_axis)
    # Rows far apart fall into few cache sets and defeat the prefetcher.
    scatter = 1.0
    if streamed and not pack and len(read.shape) > 1:
        row_bytes, tile_bytes = (n * read.item_size for n in (read.shape[-1], strip[vector_axis]))
        if row_bytes > tile_bytes and strip_bytes > _PAGE:
            scatter = 1.3 * max(1, _CACHE_LINE / tile_bytes)
            scatter *= max(1.0, math.sqrt(math.gcd(row_bytes, _PAGE) / tile_bytes))
    one_column = tiling.panel[vector_axis] == tiling.tile[vector_axis]
    rows_run_innermost = tiling.vector_tiles_first or one_column
    stays = streamed == rows_run_innermost
    fits_l1 = strip_bytes * scatter <= hardware.l1_bytes / 2
    near: float = panel_bytes * panel_passes if stays and fits_l1 else strip_bytes * tile_passes
    slides = fits_l1 and streamed and any(len(terms) > 1 for terms in read.terms)
    if slides:
        # Neighbouring windows overlap, so most of a strip is in L1 already.
        near = min(near, 1.5 * panel_bytes * panel_passes)
    whole_bytes = math.prod(read.shape) * read.item_size
    if whole_bytes * scatter <= hardware.l2_bytes / 2:
        far: float = whole_bytes * (
            tiling.cores if pack is Placement.UP_FRONT and not work.is_constant(read) else 0
        )
    elif slides and not pack:
        # Each line comes from afar once, and the prefetcher needs long runs of them.
        run = (tiling.tile if rows_run_innermost else tiling.panel)[vector_axis]
        far = whole_bytes * (1 + _PREFETCHED_RUN / (run * read.item_size))
    elif (strip_bytes if stays else panel_bytes) * scatter <= hardware.l2_bytes / 2:
        far = panel_bytes * panel_passes
    else:
        far = strip_bytes * tile_passes
    return near * scatter, far
