"""Which leading axes of a block count rows, and which of them several blocks can share."""

from tunefleet.search.analysis.blocks import Block


def row_depth(block: Block) -> int:
    """How many leading axes count rows. The rest are columns."""
    if block.reduced:
        return block.reduced[0]
    return max(len(block.extents) - 1, 0)


def shared_depth(blocks: list[Block]) -> int:
    """How many leading axes the blocks can share: each row must depend only on itself."""
    depth = max(row_depth(block) for block in blocks)
    while depth and not all(_stays_in_its_row(block, blocks, depth) for block in blocks):
        depth -= 1
    return depth


def _stays_in_its_row(block: Block, group: list[Block], depth: int) -> bool:
    rows = tuple(range(depth))
    extents = group[0].extents[:depth]

    def names_its_row(plain: tuple[int | None, ...]) -> bool:
        return len(plain) >= depth and all(plain[a] == a or extents[a] == 1 for a in rows)

    if block.spatial[:depth] != rows or block.extents[:depth] != extents:
        return False
    exchanged = [*block.writes, *(read for other in group for read in block.reads_of(other))]
    return all(names_its_row(access.plain) for access in exchanged)
