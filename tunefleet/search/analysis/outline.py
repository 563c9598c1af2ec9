"""A function's blocks after the cheap ones are inlined, and which of them feed which."""

from collections.abc import Collection

import tvm
from tvm import s_tir

from tunefleet.search.analysis.blocks import (
    Block,
    Unrecognised,
    consumers_of,
    is_output,
    read_blocks,
)


class Outline:
    """Raises `Unrecognised`."""

    def __init__(self, module: tvm.IRModule, kept: Collection[str] = ()) -> None:
        self.schedule = s_tir.Schedule(module, seed=1, error_render_level="fast")
        self.blocks = _inline_cheap_blocks(self.schedule, {*kept})

    def only_consumer(self, block: Block) -> Block | None:
        consumers = consumers_of(block, self.blocks)
        return consumers[0] if len(consumers) == 1 and not is_output(block, self.schedule) else None

    def producers(self, block: Block) -> list[Block]:
        """The elementwise blocks that only this one reads."""
        return [
            other
            for other in self.blocks[: self.blocks.index(block)]
            if self.only_consumer(other) is block and other.extents and not other.reduced
        ]

    def epilogue(self, block: Block) -> Block | None:
        """The consumer, if it maps each sum to one element and needs nothing computed later."""
        consumer = self.only_consumer(block)
        if consumer is None or consumer.reduced or consumer.in_place:
            return None
        if consumer.extents != block.writes[0].shape:
            return None
        own_element = all(
            axis == position or consumer.extents[position] == 1
            for read in consumer.reads_of(block)
            for position, axis in enumerate(read.plain)
        )
        later = self.blocks[self.blocks.index(block) + 1 :]
        return consumer if own_element and not any(map(consumer.reads_of, later)) else None


def _inline_cheap_blocks(schedule: s_tir.Schedule, refused: set[str]) -> list[Block]:
    """Fold elementwise blocks into their consumers where that repeats no real work."""
    while True:
        blocks = read_blocks(schedule)
        if any(b.reads_of(later) for n, b in enumerate(blocks) for later in blocks[n + 1 :]):
            raise Unrecognised("one of its blocks reads what a later one writes")
        block = next(
            (b for b in blocks if b.name not in refused and _is_cheap(b, blocks, schedule)), None
        )
        if block is None:
            return blocks
        try:
            schedule.compute_inline(schedule.get_sblock(block.name))
        except s_tir.ScheduleError:
            refused.add(block.name)


def _is_cheap(block: Block, blocks: list[Block], schedule: s_tir.Schedule) -> bool:
    if block.reduced or block.in_place or is_output(block, schedule):
        return False
    uses = sum(other.size * len(other.reads_of(block)) for other in blocks)
    if block.costly or block.branch_axes is not None:
        return 0 < uses <= block.size
    only_forwards = len(block.reads) == 1 and not any(
        b.reduced for b in consumers_of(block, blocks)
    )
    return uses > 0 and (only_forwards or uses <= 4 * block.size)
