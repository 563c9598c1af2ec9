"""How a program is run at one tuned size: its stages, in terms of its own blocks and axes."""

from dataclasses import dataclass
from typing import Literal

from tunefleet.ranged.panels import Panels
from tunefleet.ranged.program import Block, Tensor, Term
from tunefleet.search.cpu.tiles import Placement


@dataclass(frozen=True)
class Strips:
    """A layout in strips one tile wide, each of which is read from its start to its end."""

    dimension: int
    width: int
    lanes: int
    word_dimension: int | None = None
    """For a dot product, each four bytes along it are one word."""


@dataclass(frozen=True)
class Pack:
    tensor: Tensor
    strips: Strips
    placement: Placement | None
    """None for a constant, which is packed ahead of time."""
    is_transposed: bool = False
    """Whether its source's neighbours in memory lie along the dimension before the strips'."""


@dataclass(frozen=True)
class Rows:
    """Blocks that run back to back on a few rows at a time."""

    blocks: tuple[Block, ...]
    panels: Panels
    """Over the leading axes that the blocks share. If there is only one, over all of its output."""
    lanes: tuple[int, ...]
    """For each block."""
    vectors: tuple[int, ...]
    """For each block, how many vectors of partial results a row has."""
    private: frozenset[Tensor] = frozenset()
    """The outputs that nothing else reads."""
    chunks: int = 1
    """The parts that one long reduction is cut into for the cores."""


@dataclass(frozen=True)
class Tiles:
    """A reduction in register tiles, with what runs inside its loops."""

    block: Block
    epilogue: Block | None
    panels: Panels
    tile_order: tuple[int, ...]
    vector_axis: int
    lanes: int
    row_axis: int | None
    """Apart from the vector axis, the only one that the tile may not divide."""
    blocking: tuple[int, int] | None
    """A reduced axis, and how much of it is done for a whole panel at a time."""
    unroll: int
    dot_axis: int | None
    packs: tuple[Pack, ...]
    producers: tuple[tuple[Block, Placement], ...]
    prefetch: Literal["next strip", "rest of the strip"] | None = None
    """What it fetches of its packed constant while it makes its passes over one part of it."""
    dot_kind: str | None = None
    """As `word_dot` names it, if its operands' type does not say enough."""

    @property
    def factors(self) -> list[Term]:
        """A dot product's two loads. The first is broadcast, and the second is packed in words."""
        loads = (factor.operands[0] for factor in self.block.value.operands)
        return sorted(loads, key=lambda load: self.block.axes[self.vector_axis] in load.variables)

    @property
    def blocks(self) -> tuple[Block, ...]:
        return (*(block for block, _ in self.producers), self.block, *filter(None, [self.epilogue]))


@dataclass(frozen=True)
class Variant:
    inlined: frozenset[Block]
    stages: tuple[Rows | Tiles, ...]

    @property
    def layouts(self) -> list[tuple[Tensor, Strips]]:
        """Of the constants."""
        packs = (pack for stage in self.stages if isinstance(stage, Tiles) for pack in stage.packs)
        return list(dict.fromkeys((p.tensor, p.strips) for p in packs if p.placement is None))
