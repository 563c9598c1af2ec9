"""Replaces each loop nest that carries a recipe with a pipelined one."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib import resources
from typing import Any

import tvm
from tvm import s_tir, tirx
from tvm.backend.cuda.op import cuda_func_call

from tunefleet.compiler.cuda.pipelines import recipe as shapes
from tunefleet.compiler.cuda.pipelines.extraction import Gather, Scatter, Sizes, read_nest
from tunefleet.compiler.cuda.pipelines.instructions import instruction_for
from tunefleet.compiler.cuda.pipelines.recipe import FRAGMENT, MARK, WARP, Recipe, Side, Unit
from tunefleet.compiler.ir import find_all, rewritten, with_buffers
from tunefleet.core.ranges import SizeRange

_SECTOR_BYTES = 32
_MOST_LANES = 4
"""TVM computes on wider vectors only for some types."""


def pipelined(
    module: tvm.IRModule,
    extents: Iterable[Sequence[Any]] = (),
    ranges: Mapping[Any, SizeRange] = {},
) -> tvm.IRModule:
    """If sizes vary, `extents` has each nest's batches, rows, columns and depth."""
    given = iter(extents)
    if not any(MARK in loop.annotations for loop in find_all(module["main"].body, tirx.For)):
        return module

    def written(loop: Any) -> Any:
        if MARK not in loop.annotations:
            return loop
        recipe = Recipe.model_validate_json(str(loop.annotations[MARK]))
        fixed = recipe.batches, *(side.size for side in recipe.sides), recipe.depth
        recipe = _with_whole_loads(recipe, sizes := Sizes(next(given, fixed), ranges))
        return _Kernel(recipe, sizes, *read_nest(loop, recipe, sizes)).nest()

    return rewritten(rewritten(module, tirx.For, written), s_tir.SBlock, _without_unused_buffers)


def _with_whole_loads(recipe: Recipe, sizes: Sizes) -> Recipe:
    """A size that varies may be a multiple of the lanes only by chance."""
    sides = tuple(
        side
        if sizes.is_multiple(sizes.depth if side.lies_along_depth else own, side.lanes)
        else side.model_copy(update={"lanes": 1})
        for side, own in zip(recipe.sides, sizes.own, strict=True)
    )
    return recipe.model_copy(update={"sides": sides})


def _without_unused_buffers(block: Any) -> Any:
    if not block.alloc_buffers:
        return block
    used = {store.buffer for store in find_all(block.body, tirx.BufferStore)}
    used |= {write.source for inner in find_all(block.body, s_tir.SBlock) for write in inner.writes}
    return with_buffers(block, [buffer for buffer in block.alloc_buffers if buffer in used])


@dataclass(frozen=True)
class _Copy:
    """A thread's share of copying one tile. What passes through registers needs both halves."""

    start: Any
    end: Any


class _Kernel:
    def __init__(
        self, recipe: Recipe, sizes: Sizes, gathers: list[Gather], scatter: Scatter
    ) -> None:
        self._recipe, self._gathers, self._scatter = recipe, gathers, scatter
        self._sizes, self._steps = (
            sizes,
            tirx.ceildiv(sizes.depth, recipe.tile_depth * recipe.chunks),
        )
        self._block, self._thread = tirx.Var("block", "int32"), tirx.Var("thread", "int32")
        self._buffers: list[Any] = []
        self._shared = self._allocate("staged", recipe.shared_bytes, "uint8", "shared.dyn")
        self._sum_type = str(scatter.total.source.dtype)
        self._sums = self._allocate("sums", recipe.sums, self._sum_type, "local")
        self._held: dict[int, Any] = {}

        down, across = map(tirx.ceildiv, sizes.own, (side.tile for side in recipe.sides))
        self._blocks = recipe.chunks * sizes.batches * down * across
        matrix, tile = self._block // (down * across), self._block % (down * across)
        self._chunk, self._batch = matrix // sizes.batches, matrix % sizes.batches
        row = tile // (recipe.band * across) * recipe.band + tile % recipe.band
        column = tile // recipe.band % across
        self._corner = row * recipe.sides[0].tile, column * recipe.sides[1].tile

        instruction, self._definition = instruction_for(recipe)
        tiles = ", ".join(
            f"tunefleet::Tile<{side.item_size}, {side.tile}, {side.warps}, {recipe.tile_depth}, "
            f"{side.is_staged_along_depth:d}, {recipe.staged_bytes(side)}, {recipe.strip(n)}, "
            f"{recipe.panel(n)}>"
            for n, side in enumerate(recipe.sides)
        )
        self._product = (
            f"Product<{recipe.unit:d}, {instruction}, {tiles}, {recipe.ahead}, {recipe.overlaps:d}>"
        )

    def nest(self) -> Any:
        recipe, zero = self._recipe, tirx.const(0, self._sum_type)
        body = [
            _unrolled(recipe.sums, lambda n: tirx.BufferStore(self._sums, zero, [n])),
            _unrolled(recipe.ahead, self._fill),
            tirx.For(
                step := tirx.Var("step", "int32"),
                0,
                self._steps,
                tirx.ForKind.SERIAL,
                self._step(step),
            ),
            _call(f"{self._product}::finish", _start(self._sums), source=self._definition),
            self._store(),
        ]
        limit = "tirx.launch_bounds_min_blocks_per_sm", tirx.const(recipe.resident_blocks)
        kernel = tirx.SeqStmt([*map(tirx.AllocBuffer, self._buffers), *body])
        threads = _bound(
            self._thread, recipe.threads, "threadIdx.x", tirx.AttrStmt(0, *limit, kernel)
        )
        # The compiler unrolls faster than it reads unrolled source.
        return _bound(self._block, self._blocks, "blockIdx.x", threads, pragma_unroll_explicit=0)

    def _fill(self, step: Any) -> Any:
        copies = [self._copy(position, step) for position in (0, 1)]
        return tirx.SeqStmt([*(c.start for c in copies), _commit(), *(c.end for c in copies)])

    def _step(self, step: Any) -> Any:
        copies = [self._copy(position, step + self._recipe.ahead) for position in (0, 1)]
        operands = _start(self._sums), _start(self._shared), step % self._recipe.stages
        begin, multiply = (_call(f"{self._product}::{x}", *operands) for x in ("begin", "multiply"))
        # Registers are stored last, so that the arithmetic hides the wait for them.
        starts, ends = [c.start for c in copies], [c.end for c in copies]
        return tirx.SeqStmt([begin, *starts, _commit(), multiply, *ends])

    def _copy(self, position: int, step: Any) -> _Copy:
        recipe, side, gather = self._recipe, self._recipe.sides[position], self._gathers[position]
        share, stage = _Share(recipe, side, self._thread), step % recipe.stages
        first = self._corner[position], (self._chunk * self._steps + step) * recipe.tile_depth
        size, shared = side.lanes * side.item_size, (_start(self._shared), stage)

        def source(turn: Any, line: Any = 0) -> tuple[list[Any], Any]:
            own, depth = map(sum, zip(first, share.place(turn, line), strict=True))
            is_inside = tirx.all(
                own < self._sizes.own[position], depth < self._sizes.depth, step < self._steps
            )
            loads = (
                [own, depth // side.lanes] if side.lies_along_depth else [own // side.lanes, depth]
            )
            return [self._batch, *loads], is_inside

        def run_of_memory(*where: Any) -> list[Any]:
            assert gather.plain is not None
            coordinates, is_inside = source(*where)
            element, is_read = (gather.at(part, coordinates) for part in gather.plain)
            return [tirx.address_of(element), tirx.And(is_inside, is_read)]

        def fetch(turn: Any) -> Any:
            name = f"{self._product}::fetch<{position}, {size}>"
            return _call(name, *shared, *share.place(turn), *run_of_memory(turn))

        if gather.plain and side.can_bypass_registers:
            return _Copy(share.each(fetch), tirx.Evaluate(0))
        if position not in self._held:
            count = share.turns * share.lines * side.lanes
            self._held[position] = self._allocate(f"held{position}", count, side.dtype, "local")
        held = self._held[position]

        def load(turn: Any, line: Any) -> Any:
            at = (turn * share.lines + line) * side.lanes
            if gather.plain:
                return _call(f"load<{size}>", _start(held, at), *run_of_memory(turn, line))
            coordinates, is_inside = source(turn, line)

            def element(lane: Any) -> Any:
                value, zero = gather.at(gather.value, coordinates, lane), tirx.const(0, side.dtype)
                return tirx.BufferStore(
                    held, tirx.if_then_else(is_inside, value, zero), [at + lane]
                )

            return _in_vectors(side.lanes, element, gather.value)

        def put(turn: Any, lane: Any) -> Any:
            count, stride = (share.lines, side.lanes) if side.is_turned else (side.lanes, 1)
            name = f"{self._product}::put<{position}, {count}, {stride}>"
            at = turn * share.lines * side.lanes + lane
            return _call(name, *shared, *share.place(turn, 0, lane), _start(held, at))

        puts = side.lanes if side.is_turned else 1
        return _Copy(
            share.each(lambda turn: _unrolled(share.lines, lambda line: load(turn, line))),
            share.each(lambda turn: _unrolled(puts, lambda lane: put(turn, lane))),
        )

    def _store(self) -> Any:
        recipe, (rows, columns) = self._recipe, self._sizes.own
        width = recipe.strip(1) if recipe.unit == Unit.FMA else _MOST_LANES
        leading = [self._chunk] * (recipe.chunks > 1) + [self._batch] * (recipe.batches > 1)

        def group(number: Any) -> Any:
            row, column = map(sum, zip(self._corner, self._place_of(number, width), strict=True))
            is_whole = self._sizes.is_multiple(columns, width)

            def element(lane: Any) -> Any:
                total = self._sums[number * width + lane]
                stored = self._scatter.at([*leading, row, column + lane], total)
                return stored if is_whole else _when(column + lane < columns, stored)

            # Rows of such a length start anywhere, and a vector must be aligned.
            lanes = _in_vectors(width, element, self._scatter.statement) if is_whole else None
            return _when(
                tirx.all(row < rows, column < columns),
                _unrolled(width, element) if lanes is None else lanes,
            )

        return _unrolled(recipe.sums // width, group)

    def _place_of(self, group: Any, width: int) -> tuple[Any, Any]:
        """Within the block's tile, of a thread's group of neighbouring sums."""
        recipe, (rows, columns), lane = self._recipe, self._recipe.sides, self._thread % WARP
        down, across = self._thread // WARP % rows.warps, self._thread // WARP // rows.warps
        left = across * columns.warp_tile
        if recipe.unit == Unit.FMA:
            strips, height = columns.warp_tile // (shapes.LANES_ACROSS * width), recipe.strip(0)
            own, strip = group // strips, group % strips
            row = (own // height * shapes.LANES_DOWN + lane // shapes.LANES_ACROSS) * height
            column = (strip * shapes.LANES_ACROSS + lane % shapes.LANES_ACROSS) * width
            return down * rows.warp_tile + row + own % height, left + column
        together, fragments = 4 if recipe.unit == Unit.WGMMA else 1, columns.warp_tile // FRAGMENT
        top = down // together * together * rows.warp_tile + down % together * FRAGMENT
        row = group // 2 // fragments * together * FRAGMENT + group % 2 * 8 + lane // 4
        return (
            top + row,
            left + group // 2 % fragments * FRAGMENT + lane % 2 * 8 + lane // 2 % 2 * 4,
        )

    def _allocate(self, name: str, count: int, dtype: str, scope: str) -> Any:
        self._buffers.append(tirx.decl_buffer((count,), dtype, name, scope=scope, layout=None))
        return self._buffers[-1]


class _Share:
    """Which parts of a tile a thread copies, one in each turn."""

    def __init__(self, recipe: Recipe, side: Side, thread: Any) -> None:
        self._side, self._thread, self._threads = side, thread, recipe.threads
        slow, fast = (side.tile, recipe.tile_depth)[:: 1 if side.lies_along_depth else -1]
        self.lines = max(1, 4 // side.item_size) if side.is_turned else 1
        """A part that is turned has so many, that each store is a whole word."""
        self._down, self._near = slow // self.lines, fast // side.lanes
        self._parts = self._down * self._near
        if side.is_turned:
            # Threads then spread over lines too, or they would all store into one bank.
            self._near = math.gcd(self._near, _SECTOR_BYTES // (side.lanes * side.item_size))
        self.turns = -(-self._parts // self._threads)

    def each(self, body: Callable[[Any], Any]) -> Any:
        return _unrolled(self.turns, lambda n: _when(self._number(n) < self._parts, body(n)))

    def place(self, turn: Any, line: Any = 0, lane: Any = 0) -> tuple[Any, Any]:
        """Its own index and its depth."""
        number = self._number(turn)
        slow = number // self._near % self._down * self.lines + line
        load = number // (self._near * self._down) * self._near + number % self._near
        fast = load * self._side.lanes + lane
        return (slow, fast) if self._side.lies_along_depth else (fast, slow)

    def _number(self, turn: Any) -> Any:
        return turn * self._threads + self._thread


def _loop(extent: int, body: Callable[[Any], Any], kind: Any) -> Any:
    counter = tirx.Var("n", "int32")
    return tirx.For(counter, 0, extent, kind, body(counter)) if extent > 1 else body(tirx.const(0))


def _unrolled(extent: int, body: Callable[[Any], Any]) -> Any:
    return _loop(extent, body, tirx.ForKind.UNROLLED)


def _in_vectors(count: int, body: Callable[[Any], Any], work: Any) -> Any:
    types = {str(load.source.dtype) for load in find_all(work, tvm.ir.TensorLoad)}
    types |= {str(store.buffer.dtype) for store in find_all(work, tirx.BufferStore)}
    is_awkward = any(name == "bool" or name.endswith("64") for name in types)
    lanes = 1 if is_awkward else min(count, _MOST_LANES)
    return _unrolled(
        count // lanes,
        lambda n: _loop(lanes, lambda lane: body(n * lanes + lane), tirx.ForKind.VECTORIZED),
    )


def _bound(counter: Any, extent: Any, tag: str, body: Any, **annotations: int) -> Any:
    threads = tirx.IterVar(None, tirx.Var(tag, "int32"), tirx.IterVar.ThreadIndex, tag)
    return tirx.For(counter, 0, extent, tirx.ForKind.THREAD_BINDING, body, threads, annotations)


def _when(condition: Any, body: Any) -> Any:
    return tirx.IfThenElse(condition, body, None)


def _start(buffer: Any, index: Any = 0) -> Any:
    """After `address_of`, TVM would cut the buffer down to the elements that it saw."""
    return buffer.access_ptr("r", offset=index)


def _call(name: str, *arguments: Any, source: str = "") -> Any:
    """TVM prints each name's source once, before all kernels."""
    return tirx.Evaluate(cuda_func_call(f"tunefleet::{name}", *arguments, source_code=source))


def _commit() -> Any:
    return _call("commit", source=_header())


@cache
def _header() -> str:
    return resources.files(__package__).joinpath("products.cuh").read_text()
