"""Loop rewrites that a GPU's stages share."""

import math
from collections.abc import Iterable
from typing import Any

from tvm import s_tir

from tunefleet.search import loops as rewrite
from tunefleet.search.analysis.blocks import Access, Block
from tunefleet.search.gpu.machine import WIDEST_LOAD_BYTES

_MOST_LANES = 4
"""TVM computes on wider vectors only for some types."""


def lane_options(block: Block, extent: int) -> list[int]:
    """Vector widths for computing a block along an axis of this extent."""
    accesses = (*block.reads, *block.writes)
    if any(str(access.buffer.dtype) == "bool" for access in accesses):
        return [1]
    most = min(_MOST_LANES, WIDEST_LOAD_BYTES // max(access.item_size for access in accesses))
    return [lanes for lanes in (1, 2, 4) if lanes <= most and extent % lanes == 0]


def distinct_bytes(accesses: Iterable[Access]) -> int:
    return sum({a.name: math.prod(a.shape) * a.item_size for a in accesses}.values())


def fuse_or_add(schedule: s_tir.Schedule, loops: list[Any], inside: Any) -> Any:
    """One loop for all of these. If there are none, a new one goes around `inside`."""
    return rewrite.fuse(schedule, loops) if loops else schedule.add_unit_loop(inside)


def bind_grid(schedule: s_tir.Schedule, loop: Any) -> None:
    schedule.bind(loop, "blockIdx.x")
    # The compiler unrolls faster than it reads unrolled source.
    schedule.annotate(loop, "pragma_unroll_explicit", 0)


def vectorize(schedule: s_tir.Schedule, loop: Any) -> None:
    if rewrite.extent_of(schedule, loop) > 1:
        schedule.vectorize(loop)


def unroll(schedule: s_tir.Schedule, *loops: Any) -> None:
    for loop in loops:
        if rewrite.extent_of(schedule, loop) > 1:
            schedule.unroll(loop)


def inline(schedule: s_tir.Schedule, blocks: Iterable[Block]) -> None:
    for block in blocks:
        schedule.compute_inline(schedule.get_sblock(block.name))
