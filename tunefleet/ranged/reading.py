"""Reads a TIR function into a `Program`, or finds that it is not one."""

from collections.abc import Sequence
from typing import Any

import tvm
from tvm import s_tir, tirx

from tunefleet.compiler import rounding
from tunefleet.core import dtypes
from tunefleet.core.ranges import SizeRange
from tunefleet.ranged.indices import OPERATIONS, ZERO, Atom, Index
from tunefleet.ranged.program import Block, Program, Tensor, Term
from tunefleet.search.analysis.blocks import Unrecognised

_INDEX_TYPES = ("int32", "int64")
_COMBINERS = ("Add", "Mul", "Min", "Max")
_BINARY = {
    *_COMBINERS,
    *("Sub", "Div", "Mod", "FloorDiv", "FloorMod", "EQ", "NE", "LT", "LE", "GT", "GE"),
    *("And", "Or", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "LShift", "RShift"),
}
_ON_INDICES = {
    "Add": Index.__add__,
    "Sub": Index.__sub__,
    "Mul": Index.__mul__,
    "Min": Index.min,
    "Max": Index.max,
}
_DIVISIONS = {"FloorDiv": "div", "FloorMod": "mod", "Div": "div", "Mod": "mod"}
_GAPS = {"GE": (1, 0), "GT": (1, 1), "LE": (-1, 0), "LT": (-1, 1)}
"""A comparison of `a` with `b` holds if `sign * (a - b) - gap >= 0`."""


def read_program(
    function: tirx.PrimFunc, sizes: Sequence[Any], ranges: Sequence[SizeRange]
) -> Program:
    """`sizes` are variables of the function. Raises `Unrecognised`."""
    if not isinstance(function.body, s_tir.SBlockRealize) or function.body.block.match_buffers:
        raise Unrecognised
    root = function.body.block
    atoms = tuple(Atom(f"size{n}", each.min, each.max) for n, each in enumerate(ranges))
    known = {v: _index_term(Index.of(a), _dtype(v)) for v, a in zip(sizes, atoms, strict=True)}
    buffers = {n: p for n, p in enumerate(function.params) if tirx.is_buffer_var(p)}
    shapes = _Reader(known, {})
    tensors = {b: shapes.tensor(b) for b in (*buffers.values(), *root.alloc_buffers)}
    nests = root.body.seq if isinstance(root.body, tirx.SeqStmt) else [root.body]
    blocks = tuple(_Reader(known, tensors).block(nest, n) for n, nest in enumerate(nests))
    pending = [block.output for block in blocks]
    for block in blocks:
        if any(load.tensor in pending for load in block.loads()) or block.output in pending[1:]:
            raise Unrecognised
        del pending[0]
    if len({block.name for block in blocks}) < len(blocks):
        raise Unrecognised
    return Program(atoms, {n: tensors[buffer] for n, buffer in buffers.items()}, blocks)


def _dtype(expression: Any) -> str:
    if (dtype := str(getattr(expression.ty, "dtype", ""))) not in dtypes.SUPPORTED:
        raise Unrecognised
    return dtype


def _index_term(index: Index, dtype: str) -> Term:
    return Term("index", dtype, detail=index)


class _Reader:
    def __init__(self, variables: dict[Any, Term], tensors: dict[Any, Tensor]) -> None:
        self._variables, self._tensors = dict(variables), tensors
        self._made: dict[tuple[Any, ...], Term] = {}

    def tensor(self, buffer: Any) -> Tensor:
        is_dense = not buffer.strides and getattr(buffer.elem_offset, "value", None) == 0
        if not is_dense or str(buffer.dtype) not in dtypes.SUPPORTED:
            raise Unrecognised
        return Tensor(str(buffer.name), str(buffer.dtype), tuple(map(self._extent, buffer.shape)))

    def block(self, nest: Any, number: int) -> Block:
        block, extents = self._enter(nest)
        axes = [Atom(f"axis{number}.{n}", 0, max(e.high - 1, 0)) for n, e in enumerate(extents)]
        for iterator, axis, extent in zip(block.iter_vars, axes, extents, strict=True):
            index = ZERO if extent == 1 else Index.of(axis)
            self._variables[iterator.var] = self._index(index, _dtype(iterator.var))
        own = self._target(block.body)
        kinds = [iterator.iter_type for iterator in block.iter_vars]
        spatial = [n for n, kind in enumerate(kinds) if kind == tirx.IterVar.DataPar]
        reduced = [n for n, kind in enumerate(kinds) if kind == tirx.IterVar.CommReduce]
        if len(spatial) + len(reduced) < len(kinds) or bool(reduced) != (block.init is not None):
            raise Unrecognised
        order = []
        for at, size in zip(own.operands, own.detail.shape, strict=True):
            named = [n for n in spatial if extents[n] == size and n not in order]
            order += [n for n in named if at.detail == (0 if size == 1 else axes[n])][:1]
        if len(order) != len(own.operands) or len(order) != len(spatial):
            raise Unrecognised
        order += reduced
        value, combiner, start = self._term(block.body.value), None, None
        if reduced:
            combiner, start = value.kind, self._start(block.init, own)
            if combiner not in _COMBINERS or value.operands[0] is not own:
                raise Unrecognised
            value = value.operands[1]
        return Block(
            name=str(block.name_hint),
            output=own.detail,
            axes=tuple(axes[n] for n in order),
            extents=tuple(extents[n] for n in order),
            value=value,
            combiner=combiner,
            start=start,
            written_order=tuple(order.index(n) for n in range(len(order))),
        )

    def _enter(self, statement: Any) -> tuple[Any, list[Index]]:
        """The block in a plain nest of loops, and the extent of each of its axes."""
        loops = []
        while isinstance(statement, tirx.For):
            if getattr(statement.min, "value", None) != 0 or statement.step is not None:
                raise Unrecognised
            loops.append(statement)
            statement = statement.body
        if not isinstance(statement, s_tir.SBlockRealize):
            raise Unrecognised
        block, values = statement.block, list(statement.iter_values)
        extents = [self._extent(loop.extent) for loop in loops]
        if not loops and all(getattr(value, "value", None) == 0 for value in values):
            # A scalar's block has one axis, which it never names.
            values = []
        in_order = len(values) == len(loops) == len(block.iter_vars) and all(
            value.same_as(loop.loop_var) or (extent == 1 and getattr(value, "value", None) == 0)
            for value, loop, extent in zip(values, loops, extents, strict=True)
        )
        is_whole = getattr(statement.predicate, "value", 0) == 1
        if not is_whole or block.match_buffers or block.alloc_buffers:
            raise Unrecognised
        if not in_order:
            if loops or values:
                raise Unrecognised
            block = s_tir.SBlock([], [], [], block.name_hint, block.body, block.init)
        return block, extents

    def _target(self, store: Any) -> Term:
        """A load of the element that the statement stores."""
        if not isinstance(store, tirx.BufferStore):
            raise Unrecognised
        return self._load(store.buffer, store.indices)

    def _start(self, init: Any, own: Term) -> Term:
        if self._target(init) is not own:
            raise Unrecognised
        start = self._term(init.value)
        if start.variables or any(part.kind == "load" for part in start.parts):
            raise Unrecognised
        return start

    def _extent(self, size: Any) -> Index:
        if (term := self._term(size)).kind != "index":
            raise Unrecognised
        extent: Index = term.detail
        return extent.max(0)

    def _make(self, kind: str, dtype: str, *operands: Term, detail: Any = None) -> Term:
        # The text tells 0.0 from -0.0, and makes one NaN equal another.
        key = kind, dtype, operands, repr(detail) if kind == "number" else detail
        return self._made.setdefault(key, Term(kind, dtype, operands, detail))

    def _index(self, index: Index, dtype: str) -> Term:
        return self._make("index", dtype, detail=index)

    def _load(self, buffer: Any, indices: Any) -> Term:
        if (tensor := self._tensors.get(buffer)) is None:
            raise Unrecognised
        return self._make("load", tensor.dtype, *map(self._term, indices), detail=tensor)

    def _term(self, node: Any) -> Term:
        kind, dtype = type(node).__name__, _dtype(node)
        if isinstance(node, tvm.ir.TensorLoad):
            return self._load(node.source, node.indices)
        if isinstance(node, tirx.Var) and node in self._variables:
            variable: Term = self._variables[node]
            return variable
        if isinstance(node, tirx.IntImm) and dtype in _INDEX_TYPES:
            return self._index(Index.of(int(node.value)), dtype)
        if isinstance(node, tirx.IntImm | tirx.FloatImm):
            return self._make("number", dtype, detail=node.value)
        if kind in _BINARY:
            return self._binary(kind, dtype, self._term(node.a), self._term(node.b))
        if kind in ("Not", "BitwiseNot"):
            return self._make(kind, dtype, self._term(node.a))
        if kind == "Cast":
            return self._cast(self._term(node.value), dtype)
        if kind == "Select":
            return self._select(node, dtype)
        if kind == "Let":
            self._variables[node.var] = self._term(node.value)
            return self._term(node.body)
        if isinstance(node, tvm.ir.Call) and isinstance(node.op, tvm.ir.Op):
            return self._call(node, dtype)
        raise Unrecognised

    def _cast(self, value: Term, dtype: str) -> Term:
        if value.kind == "index" and dtype in _INDEX_TYPES:
            is_kept = dtype == "int64" or -(2**31) <= value.detail.low <= value.detail.high < 2**31
            if is_kept:
                return self._index(value.detail, dtype)
        return self._make("Cast", dtype, value)

    def _binary(self, kind: str, dtype: str, a: Term, b: Term) -> Term:
        if a.kind == b.kind == "index":
            if kind in _ON_INDICES:
                return self._index(_ON_INDICES[kind](a.detail, b.detail), dtype)
            if kind in _GAPS:
                sign, gap = _GAPS[kind]
                return self._make("holds", dtype, detail=(a.detail - b.detail) * sign - gap)
            if kind == "EQ":
                return self._make(
                    "And", dtype, *(self._binary(k, dtype, a, b) for k in ("GE", "LE"))
                )
            rounds_down = kind.startswith("Floor") or a.detail.low >= 0
            if kind in _DIVISIONS and rounds_down and b.detail.low >= 0:
                return self._index(OPERATIONS[_DIVISIONS[kind]](a.detail, b.detail), dtype)
        return self._make(kind, dtype, a, b)

    def _select(self, node: Any, dtype: str) -> Term:
        """TVM lets a `Select` guard a load, too."""
        test, *branches = map(self._term, (node.condition, node.true_value, node.false_value))
        tested = {part for part in test.parts if part.kind == "load"}
        loads = [p for b in branches for p in b.parts if p.kind == "load" and p not in tested]
        looks_up = any(index.kind != "index" for load in loads for index in load.operands)
        bounds = any(part.kind == "index" for part in test.parts) and not tested
        guards = looks_up or bounds or any(part.kind == "holds" for part in test.parts)
        return self._make("if" if loads and guards else "Select", dtype, test, *branches)

    def _call(self, node: Any, dtype: str) -> Term:
        name, operands = str(node.op.name).rpartition(".")[2], tuple(map(self._term, node.args))
        if name == "likely":
            return operands[0]
        if name == "if_then_else":
            return self._make("if", dtype, *operands)
        if name == "reinterpret" and (operands[0].dtype, dtype) == ("uint16", "bfloat16"):
            if (unrounded := rounding.operand_of(node)) is not None:
                return self._make("rounded", dtype, self._term(unrounded), detail=operands[0])
            return self._make("from_bits", dtype, *operands)
        is_pure = node.op.get_attr("TCallEffectKind") == tirx.CallEffectKind.Pure.value
        types = {dtype, *(operand.dtype for operand in operands)}
        if not is_pure or name == "address_of" or (name == "reinterpret" and "bfloat16" in types):
            raise Unrecognised
        return self._make("call", dtype, *operands, detail=node.op)
