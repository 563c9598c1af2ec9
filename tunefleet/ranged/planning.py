"""Takes numbers and placements from a plan tuned at one size, where they are right at all sizes.

A size of 1, or two equal sizes, make fusions look possible that are not. So everything that could
change a result is decided here again, on the symbolic program.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from tunefleet.core import dtypes
from tunefleet.core.hardware import Hardware
from tunefleet.ranged import boxes
from tunefleet.ranged.indices import Atom, Index, product_of
from tunefleet.ranged.memory import item_bytes
from tunefleet.ranged.padding import interior_of
from tunefleet.ranged.panels import Panels, plain_panels
from tunefleet.ranged.program import Block, Program, Tensor, is_known
from tunefleet.ranged.rows import last_long_axis
from tunefleet.ranged.stages import Pack, Rows, Strips, Tiles, Variant
from tunefleet.search.choices import Plan, ceil_div
from tunefleet.search.cpu.rows import RowPlan
from tunefleet.search.cpu.tile_schedule import TilePlan
from tunefleet.search.cpu.tiles import Placement, Tiling

_MOST_PARTIAL_RESULTS = 16
_DOT_TYPES = (
    ("uint8", "int8", "int32"),
    ("bfloat16", "bfloat16", "float32"),
    ("int16", "int16", "int32"),
)


@dataclass(frozen=True)
class Planner:
    program: Program
    hardware: Hardware
    sizes: Mapping[Atom, Index]
    """Those that the plans are for."""
    constants: Collection[Tensor]
    cores: int
    inlined: frozenset[Block] = frozenset()

    def untuned(self) -> Variant:
        return Variant(frozenset(), tuple(self.alone(block) for block in self.program.blocks))

    def variant(self, plans: Sequence[Plan]) -> Variant:
        """Blocks that no plan names are inlined."""
        named = {name for plan in plans for name in block_names(plan)}
        inlined = frozenset(block for block in self.program.blocks if block.name not in named)
        if any(block.combiner or self.program.is_parameter(block.output) for block in inlined):
            return self.untuned()
        planner = replace(self, inlined=inlined)
        stages = tuple(stage for plan in plans for stage in planner._stages(plan))
        pending = {block.output for block in self.program.blocks}
        for block in (block for stage in stages for block in stage.blocks):
            if any(load.tensor in pending for load in block.loads(inlined)):
                return self.untuned()
            pending.discard(block.output)
        return Variant(inlined, stages)

    def alone(self, block: Block) -> Rows:
        return self._rows([block], block.rank, {}, [0])

    def _stages(self, plan: Plan) -> Iterator[Rows | Tiles]:
        blocks = {block.name: block for block in self.program.blocks}
        if isinstance(plan, RowPlan):
            widths = zip(plan.stage.blocks, plan.widths, strict=True)
            if group := {blocks[b.name]: width for b, width in widths if b.name in blocks}:
                yield from self._row_stages(plan, group)
            return
        assert isinstance(plan, TilePlan)
        work, tiling = plan.work, plan.tiling
        epilogue = blocks.get(work.epilogue.name) if work.epilogue else None
        if (block := blocks.get(work.block.name)) is None:
            yield from (self.alone(blocks[n]) for n in block_names(plan) if n in blocks)
            return
        placed = dict(zip((b.name for b in work.producers), tiling.producers, strict=True))
        packs = dict(zip((read.name for read in work.block.reads), tiling.packs, strict=True))
        producers = [blocks[name] for name in placed if name in blocks]
        stage = self._tiles(block, tiling, packs)
        inside = []
        for producer in producers:
            place = self._placement(stage, producer, placed[producer.name])
            if place is Placement.UP_FRONT:
                yield self.alone(producer)
            else:
                inside.append((producer, place))
        fused = epilogue if epilogue and self._is_epilogue(block, epilogue) else None
        yield replace(stage, producers=tuple(inside), epilogue=fused)
        if epilogue and not fused:
            yield self.alone(epilogue)

    def _usual(self, extents: Sequence[Index]) -> int:
        return max(1, product_of(extents).substitute(self.sizes).high)

    def _lanes(self, block: Block) -> int:
        """As many as a register holds of the widest type along the block's vector axis."""
        axis = last_long_axis(block.extents)
        loads = block.loads(self.inlined)
        along = [x.tensor for x in loads if axis is not None and block.axes[axis] in x.variables]
        types = {tensor.dtype for tensor in (*along, block.output)}
        sizes = [max(item_bytes(t), 4 if t in dtypes.FLOATS else 1) for t in types]
        return max(1, self.hardware.vector_bits // (8 * max(sizes)))

    def _is_private(self, block: Block, readers: Collection[Block]) -> bool:
        found = self.program.readers(block.output, self.inlined)
        return not self.program.is_parameter(block.output) and set(found) <= set(readers)

    def _row_stages(self, plan: RowPlan, widths: dict[Block, int]) -> Iterator[Rows]:
        blocks = list(widths)
        order = blocks[0].written_order
        tiles = {order[axis]: size for axis, size in enumerate(plan.tiles) if axis < len(order)}
        depth = plan.stage.depth
        while depth and not self._share_rows(blocks, depth):
            depth -= 1
        if depth and len(blocks) > 1:
            yield self._rows(blocks, depth, tiles, list(widths.values()))
            return
        for block, width in widths.items():
            stage = self._rows([block], block.rank, tiles, [width])
            yield replace(stage, chunks=plan.chunks) if block.combiner else stage

    def _share_rows(self, blocks: list[Block], depth: int) -> bool:
        """Whether each row of each block needs only that row of the others."""
        written = {block.output for block in blocks}
        return all(
            block.rank >= depth
            and block.extents[:depth] == blocks[0].extents[:depth]
            and all(
                load.at[:depth] == tuple(map(block.own_index, range(depth)))
                for load in block.loads(self.inlined)
                if load.tensor in written
            )
            for block in blocks
        )

    def _rows(
        self, blocks: list[Block], depth: int, tiles: Mapping[int, int], widths: list[int]
    ) -> Rows:
        lanes, first = [self._lanes(block) for block in blocks], blocks[0]
        tile = [tiles.get(axis, 1) for axis in range(depth)]
        if len(blocks) == 1 and not first.combiner:
            along = last_long_axis(first.extents)
            tile = [4 * lanes[0] if axis == along else 1 for axis in range(depth)]
        room = max(1, _MOST_PARTIAL_RESULTS // math.prod(tile))
        vectors = [min(room, ceil_div(w or 4 * n, n)) for w, n in zip(widths, lanes, strict=True)]
        work = sum(self._usual(block.extents[depth:]) for block in blocks)
        panels = plain_panels(tile, self.cores).enlarged(first.extents, self.sizes, work)
        private = frozenset(
            block.output for block in blocks[:-1] if self._is_private(block, blocks)
        )
        return Rows(tuple(blocks), panels, tuple(lanes), tuple(vectors), private)

    def _is_epilogue(self, block: Block, consumer: Block) -> bool:
        own = tuple(map(consumer.own_index, range(consumer.rank)))
        return (
            consumer.extents == block.output.shape
            and not consumer.combiner
            and self._is_private(block, [consumer])
            and all(x.at == own for x in consumer.loads(self.inlined) if x.tensor is block.output)
        )

    def _placement(self, stage: Tiles, producer: Block, wanted: Placement) -> Placement:
        block = stage.block
        loads = [load for load in block.loads(self.inlined) if load.tensor is producer.output]
        if not loads or not self._is_private(producer, [block]):
            return Placement.UP_FRONT
        packed = {pack.tensor for pack in stage.packs}
        if wanted >= Placement.IN_TILE and any(
            x.tensor in packed for x in producer.loads(self.inlined)
        ):
            wanted = Placement.IN_PANEL
        for pack in stage.packs:
            if pack.tensor is producer.output and pack.placement:
                return min(wanted, pack.placement)
        is_padding = interior_of(producer, block, loads, boxes.whole(block.extents)) is not None
        is_cheap = not any(part.kind == "call" for part in producer.value.parts)
        return (
            Placement.INLINED if wanted is Placement.IN_TILE and is_padding and is_cheap else wanted
        )

    def _tiles(self, block: Block, tiling: Tiling, packs: Mapping[str, Placement]) -> Tiles:
        ours, rank = block.written_order, block.rank
        written = [ours.index(axis) for axis in range(len(ours))]
        axis, tile = ours[tiling.vector_axis], [tiling.tile[written[a]] for a in range(rank)]
        panel = [tiling.panel[written[a]] for a in range(rank)]
        lanes = max(1, self.hardware.vector_bits // (8 * item_bytes(block.output.dtype)))
        row_axis = self._fit_tile(block, tile, axis, lanes)
        loads = block.loads(self.inlined)
        rows = [a for a in range(rank) if a != axis]
        batch = [a for a in rows if all(block.own_index(a) in load.at for load in loads)]
        rows = [a for a in rows if a not in batch]
        orders = (*batch, *rows, axis), (*batch, axis, *rows)
        counts = tuple(ceil_div(size, step) for size, step in zip(panel, tile, strict=True))
        panels = Panels(tuple(tile), counts, orders[tiling.vector_panels_first], self.cores)
        work = ceil_div(self._usual(block.extents[rank:]), 4)
        blocked = tiling.blocked_axis
        stage = Tiles(
            block=block,
            epilogue=None,
            panels=panels.enlarged(block.extents, self.sizes, work),
            tile_order=orders[tiling.vector_tiles_first],
            vector_axis=axis,
            lanes=lanes,
            row_axis=row_axis,
            blocking=None if blocked is None else (ours[blocked], tiling.panel[blocked]),
            unroll=tiling.unroll,
            dot_axis=None,
            packs=(),
            producers=(),
            prefetch=None if tiling.prefetched is None else "next strip",
        )
        stage = replace(stage, packs=tuple(self._packs(stage, packs)))
        return _with_dot(stage, ours[tiling.dot.axis], tiling.dot.kind) if tiling.dot else stage

    def _fit_tile(self, block: Block, tile: list[int], axis: int, lanes: int) -> int | None:
        """Leaves whole vectors, and one other axis that the tile may not divide, which it gives."""
        if block.extents[axis] % tile[axis] != 0:
            tile[axis] = ceil_div(tile[axis], lanes) * lanes
        rows = [a for a, size in enumerate(tile) if size > 1 and a != axis]
        ragged = [a for a in rows if block.extents[a] % tile[a] != 0]
        for other in ragged[:-1]:
            tile[ragged[-1]], tile[other] = tile[ragged[-1]] * tile[other], 1
        return max(ragged or rows, default=None)

    def _packs(self, stage: Tiles, wanted: Mapping[str, Placement]) -> Iterator[Pack]:
        block, width = stage.block, stage.panels.tile[stage.vector_axis]
        axis, loads = block.axes[stage.vector_axis], block.loads(self.inlined)
        for load in loads:
            along = [n for n, index in enumerate(load.at) if axis in index.variables]
            tensor = load.tensor
            if len(along) != 1 or sum(other.tensor is tensor for other in loads) > 1:
                continue
            (dimension,), extent = along, block.extents[stage.vector_axis]
            is_plain = load.at[dimension] == axis and tensor.shape[dimension] == extent
            if not is_plain or not all(map(is_known, load.at)):
                continue
            strips = Strips(dimension, width, stage.lanes)
            if tensor in self.constants:
                yield Pack(tensor, strips, None)
            elif place := wanted.get(tensor.name):
                yield Pack(tensor, strips, place)


def block_names(plan: Plan) -> list[str]:
    if isinstance(plan, RowPlan):
        return [block.name for block in plan.stage.blocks]
    assert isinstance(plan, TilePlan)
    return [b.name for b in (*plan.work.producers, plan.work.block, plan.work.epilogue) if b]


def _with_dot(stage: Tiles, axis: int, kind: str | None) -> Tiles:
    """One instruction for a word of products, if the block has its types and a packed operand."""
    block, term = stage.block, stage.block.value
    factors = [factor.operands[0].kind for factor in term.operands if factor.kind == "Cast"]
    if (term.kind, block.combiner, factors) != ("Mul", "Add", ["load", "load"]):
        return stage
    (data, weights), own = stage.factors, block.axes[axis]
    if (data.dtype, weights.dtype, block.output.dtype) not in _DOT_TYPES:
        return stage
    pack = next((each for each in stage.packs if each.tensor is weights.detail), None)
    along = [n for n, index in enumerate(weights.operands) if own in index.variables]
    if (
        pack is None
        or len(along) != 1
        or weights.operands[along[0]].detail != own
        or pack.tensor.shape[along[0]] != block.extents[axis]
        or not data.operands
        or data.operands[-1].detail != own
        or block.axes[stage.vector_axis] in data.variables
        or pack.strips.width % stage.lanes
    ):
        return stage
    in_words = replace(pack, strips=replace(pack.strips, word_dimension=along[0]))
    packs = tuple(in_words if each is pack else each for each in stage.packs)
    return replace(stage, dot_axis=axis, dot_kind=kind, packs=packs)
