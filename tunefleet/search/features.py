"""The features that a prior reads. Each describes one stage of a candidate.

A CPU's sizes are shares of its caches and registers, so that they mean the same on another.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tunefleet.search.messages import OWN_CPU_SPACE, OWN_GPU_SPACE

Features = Mapping[str, float]
Floats = np.ndarray[Any, np.dtype[np.float64]]

ESTIMATE = "log_cycles"
"""The space's own estimate of a whole candidate."""
STAGE_CYCLES = "stage_cycles_1"
"""The same of one stage. Its number is the schema's version: raise it when a feature, or the
estimate, changes its meaning. Trials that were stored with another then train no prior."""

_OF_AN_OPERAND = """pack is_constant strip_l1 panel_l2 whole_l2 step_bytes step_clash row_clash
    is_window"""
_OF_TILES = """lane_use padding scatters guarded prefetches
    imbalance depth passes unroll vector_panels_first vector_tiles_first
    copy_share near_share far_share cold_share step_over_least steps_share producer_placement
    producer_repeats tiled_axes tiles_across tiles_down panel_is_whole_rows reduction_loops
    inner_turns output_run_bytes output_panel_l1 output_l2 has_epilogue"""
_OF_ROWS = """row_tile chunks rows_l1 rows_l2 row_vectors sum_vectors sum_tail costly_vectors
    costly_tail plain_vectors plain_tail folding_share"""
_OF_A_CPU = (
    STAGE_CYCLES,
    "register_share",
    "panels_a_core",
    *_OF_TILES.split(),
    *(f"{side}_{name}" for side in ("vector", "scalar") for name in _OF_AN_OPERAND.split()),
    *_OF_ROWS.split(),
)
_OF_A_GPU = """busy_share stalled_share l2_share memory_share threads registers shared_bytes
    active_warps waves unit tile1 tile2 tile3 lanes0 lanes1 chunks pipelined useful steps item_size
    is_gathered sums stages overlaps band spare_registers copy_instructions warp_tile0 warp_tile1
    turned0 turned1 staged_along_depth0 staged_along_depth1 own_rows own_columns rows_width
    columns_width row_threads lanes holds own reducers"""
SCHEMAS = {OWN_CPU_SPACE: _OF_A_CPU, OWN_GPU_SPACE: (STAGE_CYCLES, *_OF_A_GPU.split())}
"""By the name of each space that has a prior."""
_ABSENT = -1.0


def stages_of(features: Features, schema: Sequence[str]) -> Iterator[list[float]]:
    """A row for each, in the schema's order. The later stages' names end in their numbers."""
    for position in itertools.count():
        ending = f".{position}" if position else ""
        if STAGE_CYCLES + ending not in features:
            return
        yield [features.get(name + ending, _ABSENT) for name in schema]
