"""Writes a tiling's trace without rewriting the function, in a tenth of TVM's time.

A draft answers the calls that `tile_schedule` makes of a `Schedule`. It follows only each block's
loops and their extents, and checks nothing, so the search holds it to TVM before it trusts it.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import tvm
from tvm import tirx

from tunefleet.compiler import traces
from tunefleet.kernel import TraceJson
from tunefleet_scheduler.search.blocks import Access, Block
from tunefleet_scheduler.search.choices import ceil_div
from tunefleet_scheduler.search.outline import Outline

_KEEP_UNIT_LOOPS, _AT_THE_DEFAULT_PLACE = 1, -1
_SIDES = ("read", "write")


@dataclass(eq=False)
class _Loop:
    extent: int
    block: Block | None = None
    axis: int | None = None
    """With the block, set for a part of one of the function's own loops."""


@dataclass(eq=False)
class _Nest:
    loops: list[_Loop]
    buffer: Any
    """The function's own buffer that it writes, or copies."""
    block: Block | None = None
    rank: int = field(init=False)

    def __post_init__(self) -> None:
        self.rank = len(self.loops)


@dataclass(eq=False)
class _Name:
    """What a trace calls a loop or a block. Each instruction gives out new ones."""

    text: str
    target: Any

    def same_as(self, other: "_Name") -> bool:
        return self is other


class Start:
    """What all the drafts of a function share."""

    def __init__(self, outline: Outline) -> None:
        self.blocks = outline.blocks
        self.instructions: list[Any] = traces.encode(outline.schedule.trace)[0]
        probe = outline.schedule.copy()
        found = {block.name: probe.get(probe.get_sblock(block.name)) for block in self.blocks}
        self.regions = {name: list(block.reads) for name, block in found.items()}
        variables = (iterator.var for block in found.values() for iterator in block.iter_vars)
        self.index_dtype = next((str(variable.ty) for variable in variables), "int64")


class Draft:
    def __init__(self, start: Start) -> None:
        self._start = start
        self._instructions = list(start.instructions)
        self._names = sum(len(outputs) for *_, outputs in self._instructions)
        self._by_name = {
            block.name: _Nest(_loops_of(block, block.extents), block.writes[0].buffer, block)
            for block in start.blocks
        }
        self._nests = list(self._by_name.values())

    @property
    def trace(self) -> TraceJson:
        return [self._instructions, []]

    def get(self, name: _Name) -> SimpleNamespace:
        if isinstance(target := name.target, _Loop):
            return SimpleNamespace(extent=SimpleNamespace(value=target.extent))
        reads = self._start.regions[target.block.name] if target.block else []
        return SimpleNamespace(iter_vars=range(target.rank), reads=reads)

    def get_sblock(self, name: str) -> _Name:
        return self._record("GetSBlock", [], [name, "main"], [self._by_name[name]])[0]

    def get_loops(self, block: _Name) -> list[_Name]:
        return self._record("GetLoops", [block], [], block.target.loops)

    def get_consumers(self, block: _Name) -> list[_Name]:
        """Of a padded block, whose only one copies its sums out."""
        return self._record("GetConsumers", [block], [], [self._copy(block.target.block.writes[0])])

    def cache_read(self, block: _Name, position: int, scope: str) -> _Name:
        copy = self._copy(self._read_at(block, position))
        return self._record("CacheRead", [block, []], [position, scope], [copy])[0]

    def cache_write(self, block: _Name, position: int, scope: str) -> _Name:
        copy = self._copy(block.target.block.writes[position])
        return self._record("CacheWrite", [block, []], [position, scope], [copy])[0]

    def reindex(self, block: _Name, buffer: tuple[str, int]) -> _Name:
        read = self._read_at(block, buffer[1])
        copy = self._by_name[f"{read.name}_reindex_pad"] = self._copy(read)
        return self._record("ReIndex", [block], [buffer[1], _SIDES.index(buffer[0])], [copy])[0]

    def pad_einsum(self, block: _Name, padding: list[int]) -> None:
        nest = block.target
        pairs = zip(nest.block.extents, padding, strict=True)
        extents = [ceil_div(extent, step) * step for extent, step in pairs]
        nest.loops = _loops_of(nest.block, extents)
        for read in nest.block.reads:
            self._by_name[f"{read.name}_pad"] = self._copy(read, read.spans(extents))
        self._record("PadEinsum", [block], [list(padding)])

    def compute_inline(self, block: _Name) -> None:
        self._record("ComputeInline", [block], [])

    def compute_at(self, block: _Name, loop: _Name, preserve_unit_loops: bool) -> None:
        self._move(block.target, loop.target, is_read=True)
        self._record("ComputeAt", [block, loop], [int(preserve_unit_loops), _AT_THE_DEFAULT_PLACE])

    def reverse_compute_at(self, block: _Name, loop: _Name, preserve_unit_loops: bool) -> None:
        self._move(block.target, loop.target, is_read=False)
        attributes = [int(preserve_unit_loops), _AT_THE_DEFAULT_PLACE]
        self._record("ReverseComputeAt", [block, loop], attributes)

    def split(self, loop: _Name, factors: list[Any]) -> list[_Name]:
        """The first factor is None."""
        whole, sizes = loop.target, factors[1:]
        extents = [ceil_div(whole.extent, math.prod(sizes)), *sizes]
        parts = [_Loop(extent, whole.block, whole.axis) for extent in extents]
        self._replace([whole], parts)
        return self._record("Split", [loop, "None", *sizes], [True, False], parts)

    def fuse(self, *loops: _Name) -> _Name:
        parts = [loop.target for loop in loops]
        fused = _Loop(math.prod(part.extent for part in parts), parts[0].block)
        self._replace(parts, [fused])
        return self._record("Fuse", loops, [_KEEP_UNIT_LOOPS], [fused])[0]

    def reorder(self, *loops: _Name) -> None:
        order = [loop.target for loop in loops]
        for nest in self._nests:
            if order[0] in nest.loops:
                following = iter(order)
                nest.loops = [next(following) if each in order else each for each in nest.loops]
        self._record("Reorder", loops, [])

    def parallel(self, loop: _Name) -> None:
        self._record("Parallel", [loop], [])

    def unroll(self, loop: _Name) -> None:
        self._record("Unroll", [loop], [])

    def vectorize(self, loop: _Name) -> None:
        self._record("Vectorize", [loop], [])

    def annotate(self, loop: _Name, key: str, value: int) -> None:
        self._record("Annotate", [loop, value], [key])

    def transform_layout(
        self,
        block: _Name,
        buffer: tuple[str, int],
        layout: Callable[..., Any],
        assume_injective_transform: bool,
    ) -> None:
        index_map = _index_map(layout, len(block.target.buffer.shape), self._start.index_dtype)
        attributes = [buffer[1], _SIDES.index(buffer[0]), None, assume_injective_transform]
        self._record("TransformLayout", [block, index_map], attributes)

    def decompose_reduction(self, block: _Name, loop: _Name) -> _Name:
        nest = block.target
        cut = nest.loops.index(loop.target)
        inner = [_Loop(each.extent) for each in nest.loops[cut:] if each.axis in nest.block.spatial]
        self._nests.append(init := _Nest(nest.loops[:cut] + inner, nest.buffer))
        return self._record("DecomposeReduction", [block, loop], [], [init])[0]

    def _record(
        self, kind: str, inputs: Sequence[Any], attributes: list[Any], made: Sequence[Any] = ()
    ) -> list[_Name]:
        names = [
            _Name(f"{'l' if isinstance(target, _Loop) else 'b'}{number}", target)
            for number, target in enumerate(made, self._names)
        ]
        self._names += len(names)
        given = [each.text if isinstance(each, _Name) else each for each in inputs]
        self._instructions.append([kind, given, attributes, [name.text for name in names]])
        return names

    def _read_at(self, block: _Name, position: int) -> Access:
        source = self.get(block).reads[position].source
        reads: Sequence[Access] = block.target.block.reads
        return next(read for read in reads if read.buffer.same_as(source))

    def _copy(self, access: Access, extents: Sequence[int] | None = None) -> _Nest:
        self._nests.append(copy := _Nest(list(map(_Loop, extents or access.shape)), access.buffer))
        return copy

    def _replace(self, old: list[_Loop], new: list[_Loop]) -> None:
        for nest in self._nests:
            if old[0] in nest.loops:
                first = nest.loops.index(old[0])
                nest.loops[first : first + len(old)] = new

    def _move(self, nest: _Nest, under: _Loop, is_read: bool) -> None:
        """It then covers what the loop's own block reads of it there, or else what that writes."""
        block: Any = under.block
        host = self._by_name[block.name].loops
        cut = host.index(under) + 1
        covered = [1] * len(block.extents)
        for loop in host[cut:]:
            covered[loop.axis or 0] *= loop.extent
        if is_read:
            access = next(read for read in block.reads if read.buffer.same_as(nest.buffer))
        else:
            access = block.writes[0]
        limits = (loop.extent for loop in nest.loops)
        nest.loops = host[:cut] + list(map(_Loop, map(min, access.spans(covered), limits)))


def is_regular(block: Block) -> bool:
    """Whether a draft can tell what a tile reads: each buffer once, at indices that are linear."""
    is_linear = all(0 not in terms.values() for read in block.reads for terms in read.terms)
    return is_linear and len({read.name for read in block.reads}) == len(block.reads)


def _loops_of(block: Block, extents: Sequence[int]) -> list[_Loop]:
    return [_Loop(extent, block, axis) for axis, extent in enumerate(extents)]


@lru_cache(maxsize=1024)
def _index_map(layout: Callable[..., Any], rank: int, dtype: str) -> str:
    return str(tvm.ir.save_json(tirx.IndexMap.from_func(layout, ndim=rank, index_dtype=dtype)))
