"""What a tiling asks of the caches and the registers, as shares of what the device has."""

import math

from tunefleet.search.analysis.blocks import Access
from tunefleet.search.choices import ceil_div
from tunefleet.search.cpu.tiles import Contraction, Placement, Tiling

_PAGE = 4096


def demands_of(work: Contraction, tiling: Tiling) -> dict[str, float]:
    block, hardware, axis = work.block, work.hardware, tiling.vector_axis
    vectors, item_size = ceil_div(tiling.tile[axis], work.lanes), work.output.item_size
    tiles = [tiling.panel[a] // tiling.tile[a] for a in block.spatial]
    panels = math.prod(tiling.extents[a] // tiling.panel[a] for a in block.spatial)
    turns = [n for a in tiling.reduced if (n := tiling.panel[a] // tiling.steps_at_once(a)) > 1]
    features = {
        "register_share": (tiling.rows + 1) * vectors / hardware.vector_registers,
        "tiled_axes": sum(size > 1 for size in tiling.tile),
        "tiles_across": (across := tiling.panel[axis] // tiling.tile[axis]),
        "tiles_down": math.prod(tiles) // across,
        "panels_a_core": panels / tiling.cores,
        "panel_is_whole_rows": tiling.panel[axis] == tiling.extents[axis],
        "reduction_loops": len(turns),
        "inner_turns": (turns or [1])[-1] / tiling.unroll,
        "output_run_bytes": tiling.panel[axis] * item_size,
        "output_panel_l1": work.output.footprint(tiling.panel) * item_size / hardware.l1_bytes,
        "output_l2": math.prod(work.output.shape) * item_size / hardware.l2_bytes,
        "has_epilogue": work.epilogue is not None,
    }
    for read, pack in zip(block.reads, tiling.packs, strict=True):
        # Where two operands stream, as in a depthwise window, the image has the say.
        side = "vector" if work.streams(read, axis) else "scalar"
        for name, value in _of_operand(work, tiling, read, pack).items():
            features[f"{side}_{name}"] = max(value, features.get(f"{side}_{name}", 0))
    return features


def _of_operand(
    work: Contraction, tiling: Tiling, read: Access, pack: Placement
) -> dict[str, float]:
    hardware, size = work.hardware, read.item_size
    rows = [a for a in work.long_axes if a != tiling.vector_axis and tiling.tile[a] > 1]
    inner = [a for a in tiling.reduced if tiling.panel[a] > 1][-1:]

    def gap(axes: list[int]) -> int:
        """In bytes. A copy has none."""
        return 0 if pack else max((abs(read.stride(a) or 0) * size for a in axes), default=0)

    def clashing(axes: list[int]) -> float:
        """1 if every step along them lands in the same set of the cache."""
        return math.gcd(gap(axes), _PAGE) / _PAGE if gap(axes) else 0

    return {
        "strip_l1": read.footprint(tiling.strip(work.block)) * size / hardware.l1_bytes,
        "panel_l2": read.footprint(tiling.panel) * size / hardware.l2_bytes,
        "whole_l2": math.prod(read.shape) * size / hardware.l2_bytes,
        "step_bytes": gap(inner),
        "step_clash": clashing(inner),
        "row_clash": clashing(rows),
        "is_window": not read.is_plain,
    }
