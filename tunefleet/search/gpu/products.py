"""Sums of products, seen as one matrix product whatever their axes: matmuls and convolutions.

The axes fall into four groups, by which operands have them, and each group is fused into one.
Operands are gathered into that form only as their tiles are copied to shared memory.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tvm import s_tir, tirx

from tunefleet.core.hardware import Hardware
from tunefleet.search import loops as rewrite
from tunefleet.search.analysis.blocks import Access, Block
from tunefleet.search.choices import Chooser, ceil_div
from tunefleet.search.gpu import machine, threads

BATCH, ROWS, COLUMNS, DEPTH = range(4)

_MOST_COPY_LANES = 8
_MOST_CHUNKS = 16
_FEWEST_STEPS_A_CHUNK = 4
_SUMMING_THREADS = 128


@dataclass(frozen=True)
class Operand:
    read: Access
    own: int
    """`ROWS` or `COLUMNS`."""
    along: int
    """The group along which it lies in memory."""
    run: int
    """How many of its elements follow each other there."""

    def lane_options(self, tile: Sequence[int]) -> list[int]:
        most = min(_MOST_COPY_LANES, machine.WIDEST_LOAD_BYTES // self.read.item_size)
        most = min(most, 4) if self.read.item_size == 1 else most
        common = math.gcd(self.run, tile[self.along])
        return [lanes for lanes in machine.powers_of_two(1, most) if common % lanes == 0]


class Product:
    """Raises `ValueError` for a block that is none. The columns are where the output's rows run."""

    def __init__(
        self, block: Block, producers: list[Block], epilogue: Block | None, hardware: Hardware
    ) -> None:
        self.block, self.producers, self.epilogue = block, producers, epilogue
        self.hardware = hardware
        long_axes = [axis for axis, extent in enumerate(block.extents) if extent > 1]
        written = [axis for axis in block.writes[0].plain if axis in long_axes]
        if not (block.is_product and block.reduced and written):
            raise ValueError("it is no sum of products")
        left, right = sorted(block.reads, key=lambda read: written[-1] in read.axes)
        kinds = {(True, True): BATCH, (True, False): ROWS, (False, True): COLUMNS}
        self.groups: list[list[int]] = [[], [], [], []]
        for axis in long_axes:
            kind = kinds.get((axis in left.axes, axis in right.axes))
            if kind is None or (kind != BATCH if axis in block.reduced else axis not in written):
                raise ValueError("an axis belongs to no group")
            self.groups[DEPTH if axis in block.reduced else kind].append(axis)
        if left.name == right.name or not all(self.groups[ROWS:]):
            raise ValueError("it reuses neither operand")
        self.sizes = [math.prod(block.extents[axis] for axis in group) for group in self.groups]
        self.operands = self._operand(left, ROWS), self._operand(right, COLUMNS)
        self.output_run = self._run(block.writes[0], COLUMNS)

    def _operand(self, read: Access, own: int) -> Operand:
        is_near = read.stride(self.groups[own][-1]) in (1, 2)
        along = own if is_near and self._run(read, DEPTH) == 1 else DEPTH
        return Operand(read, own, along, self._run(read, along))

    def _run(self, access: Access, group: int) -> int:
        run = 1
        for axis in reversed(self.groups[group]):
            if axis not in access.plain or access.stride(axis) != run:
                break
            run *= self.block.extents[axis]
        return run


@dataclass(frozen=True)
class Tiling:
    """What a block of threads works on, and how it fetches it."""

    tile: tuple[int, int, int, int]
    """By group."""
    threads: int
    chunks: int
    """Parts of the depth that blocks sum apart, where the output has too few tiles for the GPU."""
    lanes: tuple[int, ...]
    """Of each operand's loads."""
    pipelined: bool
    """Whether the next tiles are fetched while these are multiplied."""

    def steps(self, work: Product) -> int:
        return ceil_div(work.sizes[DEPTH], self.tile[DEPTH] * self.chunks)

    def blocks(self, work: Product) -> int:
        return self.chunks * math.prod(map(ceil_div, work.sizes[:DEPTH], self.tile))

    def elements(self, operand: Operand) -> int:
        return self.tile[operand.own] * self.tile[DEPTH]

    def tile_bytes(self, work: Product) -> int:
        return sum(self.elements(operand) * operand.read.item_size for operand in work.operands)

    def copy_instructions(self, work: Product, layouts: Sequence[int]) -> float:
        """Of one thread in one step. `layouts` has the group that each copy lies along."""
        total = 0.0
        for operand, lanes, layout in zip(work.operands, self.lanes, layouts, strict=True):
            is_gathered = (
                not operand.read.is_plain or work.sizes[operand.own] % self.tile[operand.own]
            )
            each = 2 + (1 if layout == operand.along else lanes) + (8 if is_gathered else 0)
            total += each * ceil_div(self.elements(operand), self.threads * lanes)
        return total

    def describe(self, work: Product, kernel: machine.Kernel) -> tuple[float, dict[str, float]]:
        cycles, features = kernel.describe()
        padded = self.blocks(work) * self.steps(work) * math.prod(self.tile)
        features |= {f"tile{group}": self.tile[group] for group in (ROWS, COLUMNS, DEPTH)}
        features |= {f"lanes{n}": lanes for n, lanes in enumerate(self.lanes)}
        features |= {"chunks": self.chunks, "pipelined": self.pipelined}
        features |= {"useful": work.block.size / padded, "steps": self.steps(work)}
        features |= {"item_size": work.operands[0].read.item_size}
        features |= {"is_gathered": not all(each.read.is_plain for each in work.operands)}
        if self.chunks > 1:
            cycles += _summing_kernel(work, self).describe()[0]
        return cycles, features


def decide_chunks(work: Product, chooser: Chooser, tile: Sequence[int]) -> int:
    tiles = math.prod(map(ceil_div, work.sizes[:DEPTH], tile))
    steps = ceil_div(work.sizes[DEPTH], tile[DEPTH])
    most = min(_MOST_CHUNKS, 4 * work.hardware.cores // tiles, steps // _FEWEST_STEPS_A_CHUNK)
    counts = [n for n in range(1, most + 1) if steps % n == 0 or n & (n - 1) == 0]
    return chooser.choose("chunks", counts or [1])


def decide_tiling(
    work: Product, chooser: Chooser, rows: int, columns: int, depth: int, thread_count: int
) -> Tiling:
    tile = (1, rows, columns, depth)
    steps, chunks = ceil_div(work.sizes[DEPTH], depth), decide_chunks(work, chooser, tile)
    lanes = [
        chooser.choose(f"lanes{n}", operand.lane_options(tile)[-2:])
        for n, operand in enumerate(work.operands)
    ]
    pipelined = chooser.flag("pipelined", ceil_div(steps, chunks) > 1)
    return Tiling(tile, thread_count, chunks, tuple(lanes), pipelined)


def _summing_kernel(work: Product, tiling: Tiling) -> machine.Kernel:
    size = work.block.writes[0].item_size * tiling.chunks
    return machine.Kernel(
        work.hardware,
        blocks=ceil_div(math.prod(work.sizes[:DEPTH]), _SUMMING_THREADS),
        threads=_SUMMING_THREADS,
        registers=32,
        busy_cycles=4 * tiling.chunks,
        stalled_cycles=machine.MEMORY_LATENCY,
        loaded_bytes=_SUMMING_THREADS * size,
        distinct_bytes=math.prod(work.sizes[:DEPTH]) * size,
    )


def sizes_in(schedule: s_tir.Schedule, work: Product) -> list[Any]:
    """Those of the groups, which vary if the function is not the one that was analysed."""
    extents = _extents_in(schedule, work)
    return [math.prod(extents[axis] for axis in group) for group in work.groups]


def _extents_in(schedule: s_tir.Schedule, work: Product) -> list[Any]:
    axes = schedule.get(schedule.get_sblock(work.block.name)).iter_vars
    return [int(n) if isinstance(n := axis.dom.extent, tirx.IntImm) else n for axis in axes]


class Matrices:
    """Rewrites the block as a padded matrix product. `layouts` is as for `copy_instructions`."""

    def __init__(
        self, schedule: s_tir.Schedule, work: Product, tiling: Tiling, layouts: Sequence[int]
    ) -> None:
        self._schedule, self._work, self._tiling, self._layouts = schedule, work, tiling, layouts
        self.handle = schedule.get_sblock(work.block.name)
        self._extents, self._sizes = _extents_in(schedule, work), sizes_in(schedule, work)
        self._gatherers: list[Any] = []
        self._sources: list[Any] = []
        self._storers: list[Any] = []
        self._reshape()
        *self.batches, self.rows, self.columns, self.depth = schedule.get_loops(self.handle)
        if tiling.chunks > 1:
            self._sum_in_chunks()

    def stage(self, position: int, scope: str, step: Any, bound: dict[str, int]) -> Any:
        """Have the threads copy a tile each step. `bound` has their extents, by tag."""
        schedule, operand = self._schedule, self._work.operands[position]
        index = rewrite.read_position(schedule, self.handle, self._sources[position])
        copy = schedule.cache_read(self.handle, index, scope)
        schedule.compute_at(copy, step, preserve_unit_loops=True)
        slow, fast = schedule.get_loops(copy)[-2:]
        if self._layouts[position] != operand.along:
            schedule.reorder(fast, slow)
            slow, fast = fast, slow
        factors = [None, *bound.values(), self._tiling.lanes[position]]
        _, *workers, lanes = schedule.split(schedule.fuse(slow, fast), factors)
        for loop, tag in zip(workers, bound, strict=True):
            schedule.bind(loop, tag)
        threads.vectorize(schedule, lanes)
        if self._tiling.pipelined:
            schedule.annotate(copy, "tirx.manifest_shared_memory_local_stage", 1)
            schedule.annotate(copy, "double_buffer_scope", 0)
        return copy

    def finish(self, step: Any) -> None:
        """Once both operands are staged, and the sums have a block that stores them."""
        schedule = self._schedule
        for gatherer in reversed(self._gatherers):
            schedule.compute_inline(gatherer)
        threads.inline(schedule, self._work.producers)
        for storer in self._storers:
            schedule.reverse_compute_inline(storer)
        if self._tiling.pipelined:
            # Both loads, then the previous step's arithmetic, then both stores.
            schedule.annotate(step, "software_pipeline_order", [0, 3, 1, 4, 2])
            schedule.annotate(step, "software_pipeline_stage", [0, 0, 0, 0, 1])

    def _reshape(self) -> None:
        schedule, work, tiling = self._schedule, self._work, self._tiling
        batch = [BATCH] if work.groups[BATCH] else []
        for operand, layout in zip(work.operands, self._layouts, strict=True):
            index = rewrite.read_position(schedule, self.handle, operand.read.buffer)
            gatherer = schedule.reindex(self.handle, ("read", index))
            order = [operand.own, DEPTH] if layout == DEPTH else [DEPTH, operand.own]
            fusing = self._fusing(
                self._axes_of(schedule.get(gatherer).writes[0].source), [*batch, *order]
            )
            schedule.transform_layout(gatherer, ("write", 0), fusing)
            self._gatherers.append(gatherer)
        storer = schedule.reindex(self.handle, ("write", 0))
        fusing = self._fusing(
            self._axes_of(schedule.get(storer).reads[0].source), [*batch, ROWS, COLUMNS]
        )
        schedule.transform_layout(storer, ("read", 0), fusing)
        fusing = self._fusing(range(len(work.block.extents)), [*batch, ROWS, COLUMNS, DEPTH])
        iterators = schedule.get(self.handle).iter_vars
        index_type = str(iterators[0].var.ty.dtype)
        schedule.transform_block_layout(
            self.handle, tirx.IndexMap.from_func(fusing, len(iterators), index_dtype=index_type)
        )

        multiples = [*tiling.tile[:DEPTH], tiling.tile[DEPTH] * tiling.chunks]
        padded = {
            group
            for group, size in enumerate(self._sizes)
            if multiples[group] > 1 and (not isinstance(size, int) or size % multiples[group])
        }
        if padded:
            schedule.pad_einsum(self.handle, multiples[BATCH if batch else ROWS :])
        for operand, gatherer in zip(work.operands, list(self._gatherers), strict=True):
            if padded & {operand.own, DEPTH}:
                (gatherer,) = schedule.get_consumers(gatherer)
                self._gatherers.append(gatherer)
            self._sources.append(schedule.get(gatherer).writes[0].source)
        self._storers = [*(schedule.get_consumers(self.handle) if padded - {DEPTH} else ()), storer]
        if work.epilogue is not None:
            self._storers.append(schedule.get_sblock(work.epilogue.name))

    def _axes_of(self, buffer: Any) -> list[int]:
        """Read from the block, since `reindex` keeps some axes of length one and drops others."""
        block = self._schedule.get(self.handle)
        (used,) = (each for each in (*block.reads, *block.writes) if each.source.same_as(buffer))
        axes = {iterator.var: axis for axis, iterator in enumerate(block.iter_vars)}
        return [axes.get(span.min, -1) for span in used.region]

    def _fusing(self, axes: Sequence[int], groups: list[int]) -> Callable[..., list[Any]]:
        work = self._work

        def fused(*index: Any) -> list[Any]:
            named, result = dict(zip(axes, index, strict=True)), []
            for first, *others in (work.groups[group] for group in groups):
                position = named[first]
                for axis in others:
                    position = position * self._extents[axis] + named[axis]
                result.append(position)
            return result

        return fused

    def _sum_in_chunks(self) -> None:
        """The chunks become a batch, and a second kernel adds them up and stores the result."""
        schedule, total = self._schedule, self.handle
        chunk, _ = schedule.split(self.depth, [self._tiling.chunks, None])
        self.handle = schedule.rfactor(chunk, 0)
        *batches, self.rows, self.columns, chunk, self.depth = schedule.get_loops(self.handle)
        schedule.reorder(chunk, self.rows, self.columns)
        self.batches = [*batches, chunk]

        store = schedule.cache_write(total, 0, "local")
        *outputs, chunk = schedule.get_loops(total)
        blocks, workers = schedule.split(schedule.fuse(*outputs), [None, _SUMMING_THREADS])
        schedule.reverse_compute_at(store, workers)
        threads.bind_grid(schedule, blocks)
        schedule.bind(workers, "threadIdx.x")
        threads.unroll(schedule, chunk)
        for storer in self._storers:
            schedule.reverse_compute_inline(storer)
        self._storers = []
