"""What a function's blocks read and write, in plain numbers."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from tunefleet.compiler.ir import called_operations, find_all

_CHEAP_OPERATIONS = {"prim.if_then_else", "tirx.fabs", "prim.likely"}


class Unrecognised(Exception):
    """The function is not a plain sequence of loop nests. Any message says how."""


@dataclass(frozen=True)
class Access:
    """One load or store. Axes are positions among the block's iteration variables."""

    buffer: Any
    name: str
    shape: tuple[int, ...]
    item_size: int
    terms: tuple[dict[int, int], ...]
    """For each dimension, the coefficient of each axis; 0 where the index is not linear in it."""
    plain: tuple[int | None, ...]
    """For each dimension, the axis that is its whole index."""
    steps: dict[int, int]
    """Axes that appear only as `axis // step`, as the channels of a grouped convolution do."""
    axes: frozenset[int]

    @cached_property
    def is_plain(self) -> bool:
        """Whether every index is one axis, unlike a convolution's window."""
        return None not in self.plain

    def stride(self, axis: int) -> int | None:
        """Elements between neighbours along an axis; None if the distance varies."""
        return self._strides.get(axis, 0)

    @cached_property
    def _strides(self) -> dict[int, int | None]:
        found: dict[int, int | None] = {}
        for dimension, terms in enumerate(self.terms):
            pitch = math.prod(self.shape[dimension + 1 :])
            for axis, coefficient in terms.items():
                known = found.get(axis, 0)
                found[axis] = (
                    known + coefficient * pitch if coefficient and known is not None else None
                )
        return found

    def footprint(self, tile: list[int]) -> int:
        """Elements touched while each axis runs over `tile[axis]` values."""
        spans = []
        for size, terms in zip(self.shape, self.terms, strict=True):
            span = 1
            for axis, coefficient in terms.items():
                span += (abs(coefficient) or 1) * ((tile[axis] - 1) // self.steps.get(axis, 1))
            spans.append(min(span, size) if len(terms) > 1 else span)
        return math.prod(spans)


@dataclass(frozen=True, eq=False)
class Block:
    name: str
    extents: tuple[int, ...]
    spatial: tuple[int, ...]
    reduced: tuple[int, ...]
    writes: tuple[Access, ...]
    reads: tuple[Access, ...]
    """Every load, except those of what the block itself writes."""
    branch_axes: frozenset[int] | None
    """The axes that its conditions depend on; None if it has no condition."""
    costly: bool
    """Whether it calls something like `exp`, which should not be computed twice."""
    is_product: bool
    """Whether it only adds up products of two loads, each perhaps cast."""
    in_place: bool
    """Whether an elementwise block updates the element that it reads, as in `C += A`."""

    @cached_property
    def size(self) -> int:
        return math.prod(self.extents)

    def reads_of(self, other: "Block") -> list[Access]:
        """This block's loads of what the other block writes."""
        return [r for r in self.reads if any(r.buffer.same_as(w.buffer) for w in other.writes)]


def read_blocks(schedule: s_tir.Schedule) -> list[Block]:
    """The function's blocks in order. Each must sit alone in a serial nest of fixed loops."""
    root = schedule.mod["main"].body
    if not isinstance(root, s_tir.SBlockRealize):
        raise Unrecognised("it has no root block")
    body = root.block.body
    nests = body.seq if isinstance(body, tirx.SeqStmt) else [body]
    blocks = [_read_nest(nest) for nest in nests]
    written = [access.buffer for block in blocks for access in block.writes]
    if len({block.name for block in blocks}) < len(blocks):
        raise Unrecognised("two of its blocks have one name")
    if len(set(written)) < len(written):
        raise Unrecognised(f"it stores to '{max(written, key=written.count).name}' in two places")
    return blocks


def consumers_of(block: Block, blocks: list[Block]) -> list[Block]:
    return [other for other in blocks if other.reads_of(block)]


def is_output(block: Block, schedule: s_tir.Schedule) -> bool:
    parameters = schedule.mod["main"].params
    return any(access.buffer.same_as(p) for access in block.writes for p in parameters)


def _read_nest(statement: Any) -> Block:
    loops = []
    while isinstance(statement, tirx.For):
        if statement.kind != tirx.ForKind.SERIAL or statement.annotations:
            raise Unrecognised(f"its loop over '{statement.loop_var.name}' is scheduled already")
        loops.append(statement)
        statement = statement.body
    if not isinstance(statement, s_tir.SBlockRealize):
        raise Unrecognised("one of its loop nests holds something other than a single block")
    block = statement.block
    its_block = f"its block '{block.name_hint}'"
    if find_all(block.body, tirx.For, tirx.While, s_tir.SBlock) or block.match_buffers:
        raise Unrecognised(f"{its_block} has loops, blocks or views of buffers inside")
    if not isinstance(statement.predicate, tirx.IntImm):
        raise Unrecognised(f"{its_block} has a predicate")
    if not _binds_in_order(statement, loops):
        raise Unrecognised(f"the axes of {its_block} are not loops of fixed lengths, in order")
    kinds = [iterator.iter_type for iterator in block.iter_vars]
    spatial = tuple(i for i, kind in enumerate(kinds) if kind == tirx.IterVar.DataPar)
    reduced = tuple(i for i, kind in enumerate(kinds) if kind == tirx.IterVar.CommReduce)
    if len(spatial) + len(reduced) < len(kinds) or (reduced and block.init is None):
        raise Unrecognised(f"{its_block} is a scan, or a reduction without T.init")

    variables = [iterator.var for iterator in block.iter_vars]
    stores = find_all(block.body, tirx.BufferStore)
    writes = tuple(_access(store.buffer, store.indices, variables) for store in stores)
    loads = [
        _access(n.source, n.indices, variables) for n in find_all(block.body, tvm.ir.TensorLoad)
    ]
    own = [(r, w) for r in loads for w in writes if r.buffer.same_as(w.buffer)]
    if not writes:
        raise Unrecognised(f"{its_block} stores nothing")
    if any(r.plain != w.plain or r.terms != w.terms for r, w in own):
        raise Unrecognised(f"{its_block} reads other elements of what it writes")
    conditions = _conditions(block.body)
    return Block(
        name=str(block.name_hint),
        extents=tuple(int(loop.extent) for loop in loops),
        spatial=spatial,
        reduced=reduced,
        writes=writes,
        reads=tuple(load for load in loads if not any(load is r for r, _ in own)),
        branch_axes=_axes_in(conditions, variables) if conditions else None,
        costly=bool(called_operations(block.body) - _CHEAP_OPERATIONS),
        is_product=_is_product(stores[0].value),
        in_place=bool(own) and not reduced,
    )


def _binds_in_order(realize: Any, loops: list[Any]) -> bool:
    if len(loops) != len(realize.iter_values):
        return False
    return all(
        isinstance(loop.extent, tirx.IntImm)
        and isinstance(loop.min, tirx.IntImm)
        and loop.min.value == 0
        and (value.same_as(loop.loop_var) or loop.extent.value == 1)
        for loop, value in zip(loops, realize.iter_values, strict=True)
    )


def _is_product(value: Any) -> bool:
    if not isinstance(value, tirx.Add) or not isinstance(value.b, tirx.Mul):
        return False
    factors = (f.value if isinstance(f, tirx.Cast) else f for f in (value.b.a, value.b.b))
    return all(isinstance(term, tvm.ir.TensorLoad) for term in (value.a, *factors))


def _conditions(body: Any) -> list[Any]:
    calls = [c for c in find_all(body, tvm.ir.Call) if getattr(c.op, "name", "").endswith("_else")]
    return [call.args[0] for call in calls] + [n.condition for n in find_all(body, tirx.IfThenElse)]


def _axes_in(expression: Any, variables: list[Any]) -> frozenset[int]:
    used = find_all(tvm_ffi.convert(expression), tirx.Var)
    return frozenset(i for i, v in enumerate(variables) if any(v.same_as(u) for u in used))


def _access(buffer: Any, indices: Any, variables: list[Any]) -> Access:
    if not all(isinstance(size, tirx.IntImm) for size in buffer.shape):
        raise Unrecognised(f"the shape of '{buffer.name}' is not fixed")
    terms, plain, steps = [], [], {}
    for index in indices:
        coefficients = {}
        for axis in _axes_in(index, variables):
            linear = tvm.sym.detect_linear_equation(index, [variables[axis]])
            is_linear = len(linear) > 0 and isinstance(linear[0], tirx.IntImm)
            coefficients[axis] = int(linear[0]) if is_linear else 0
            for division in find_all(index, tirx.FloorDiv):
                if division.a.same_as(variables[axis]) and isinstance(division.b, tirx.IntImm):
                    steps[axis] = int(division.b)
        terms.append(coefficients)
        plain.append(next((i for i, v in enumerate(variables) if index.same_as(v)), None))
    return Access(
        buffer=buffer,
        name=str(buffer.name),
        shape=tuple(int(size) for size in buffer.shape),
        item_size=max(1, buffer.dtype.bits // 8),
        terms=tuple(terms),
        plain=tuple(plain),
        steps=steps,
        axes=frozenset(axis for coefficients in terms for axis in coefficients),
    )
