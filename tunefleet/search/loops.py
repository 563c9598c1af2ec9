"""Loop rewrites that the stages share."""

import itertools
import math
from typing import Any

from tvm import s_tir

from tunefleet.core.hardware import Hardware
from tunefleet.search.analysis.blocks import Block
from tunefleet.search.choices import Chooser

LAUNCH_CYCLES = 3000
"""Roughly what waking the thread pool costs."""

_ALWAYS_PARALLEL = 1 << 18


def lanes_of(hardware: Hardware, item_size: int) -> int:
    return max(1, hardware.vector_bits // (8 * item_size))


def choose_cores(chooser: Chooser, hardware: Hardware, work: int) -> int:
    """All of the device's cores, unless the work is so small that one core may be faster."""
    if work >= _ALWAYS_PARALLEL or chooser.flag("parallel", hardware.cores > 1):
        return hardware.cores
    return 1


def fuse(schedule: s_tir.Schedule, loops: list[Any]) -> Any:
    return schedule.fuse(*loops) if len(loops) > 1 else loops[0]


def extent_of(schedule: s_tir.Schedule, loop: Any) -> int:
    extent = schedule.get(loop).extent
    return int(getattr(extent, "value", 0))


def peel(schedule: s_tir.Schedule, loop: Any) -> None:
    """Have lowering cut the loop where the conditions inside it change."""
    schedule.annotate(loop, "pragma_loop_partition_hint", 1)


def peel_tail(schedule: s_tir.Schedule, steps: Any, lanes: Any) -> None:
    """Have lowering make the last, partial step a shorter vector, so that none checks bounds."""
    for loop in (steps, lanes):
        peel(schedule, loop)


def vectorize(schedule: s_tir.Schedule, loop: Any, width: int, unroll: bool = False) -> None:
    """Vectorise an innermost loop in steps of `width` elements."""
    extent = extent_of(schedule, loop)
    if extent <= 1:
        return
    if extent <= width:
        schedule.vectorize(loop)
        return
    outer, inner = schedule.split(loop, [None, width])
    schedule.vectorize(inner)
    if unroll:
        schedule.unroll(outer)
    if extent % width:
        peel_tail(schedule, outer, inner)


def vectorize_block(schedule: s_tir.Schedule, block: Block, loop: Any, width: int) -> None:
    """Vectorise an elementwise block's last loop, or leave it to LLVM if it branches inside."""
    if block.branch_axes is None or len(block.extents) - 1 not in block.branch_axes:
        vectorize(schedule, loop, width)


def parallelize_outer(schedule: s_tir.Schedule, loops: list[Any], cores: int) -> None:
    """Spread as few leading loops over the cores as share the work evenly."""
    for count in range(1, len(loops) + 1):
        jobs = math.prod(extent_of(schedule, loop) for loop in loops[:count])
        if (
            cores > 1
            and jobs > 1
            and (jobs % cores == 0 or jobs > 8 * cores or count == len(loops))
        ):
            schedule.parallel(fuse(schedule, loops[:count]))
            return


def hide_own_read(schedule: s_tir.Schedule, handle: Any, block: Block) -> None:
    """TVM will not parallelise a block that reads its output, even element for element."""
    own = [
        position
        for position, region in enumerate(schedule.get(handle).reads)
        if any(region.source.name == write.name for write in block.writes)
    ]
    schedule.unsafe_hide_buffer_access(handle, "read", own)


def read_position(schedule: s_tir.Schedule, handle: Any, buffer: Any) -> int:
    """By its name, if the buffer is that of a twin with other sizes."""
    read = [region.source for region in schedule.get(handle).reads]
    own = (n for n, source in enumerate(read) if source.same_as(buffer))
    return next(itertools.chain(own, (n for n, x in enumerate(read) if x.name == buffer.name)))
