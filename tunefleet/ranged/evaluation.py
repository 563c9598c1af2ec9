"""Writes a block's expression for one element, or for a vector of them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import tvm
from tvm import tirx

from tunefleet.compiler.patches import bfloat16_rounding, gelu, masked_vectors, vector_math
from tunefleet.core import dtypes
from tunefleet.ranged.code import Code, Value, number, vector_type
from tunefleet.ranged.indices import Atom, Index
from tunefleet.ranged.memory import (
    Lanes,
    Register,
    Stored,
    from_storage,
    reinterpreted,
    rounded,
    to_storage,
    upper_half,
    working_type,
)
from tunefleet.ranged.program import Block, Tensor, Term

Source = Stored | Block | Value
"""A tensor is loaded, or computed where it is read, or its one element in use is at hand."""
Point = Mapping[Atom, Index]

_DIVISIONS = ("Div", "Mod", "FloorDiv", "FloorMod")
_SIZE_BITS, _INFINITY = 0x7FFF_FFFF, 0x7F80_0000


@dataclass(frozen=True, eq=False)
class Evaluator:
    code: Code
    sources: Mapping[Tensor, Source]
    copies: Mapping[Tensor, Stored] = field(default_factory=dict)
    """What a register tile reads in place of some sources. Each may hold only a part."""

    def with_sources(self, sources: Mapping[Tensor, Source]) -> "Evaluator":
        return replace(self, sources={**self.sources, **sources})

    def stored(self, tensor: Tensor) -> Stored:
        source = self.sources[tensor]
        assert isinstance(source, Stored)
        return source

    def element(self, block: Block, at: Sequence[Index], lanes: Lanes) -> Value:
        """The block's value, at an index for each of its axes."""
        return self.value(block.value, dict(zip(block.axes, at, strict=True)), lanes)

    def read(self, tensor: Tensor, at: Sequence[Index], lanes: Lanes) -> Value:
        source = self.sources[tensor]
        if isinstance(source, Block):
            return self.element(source, at, lanes)
        return source if isinstance(source, Value) else source.load(self.code, at, lanes)

    def bits(self, tensor: Tensor, at: Sequence[Index], lanes: Lanes) -> Value:
        """What `read` gives, in the type that it has in memory."""
        if isinstance(source := self.sources[tensor], Stored):
            return source.load(self.code, at, lanes, as_stored=True)
        value = self.read(tensor, at, lanes)
        if isinstance(source, Block):
            return stored_form(self.code, source, value)
        return to_storage(self.code, value, tensor.dtype)

    def value(self, term: Term, point: Point, lanes: Lanes) -> Value:
        """It has one lane if it is the same in all."""
        if term.kind == "number":
            # TVM crashes on a constant in bfloat16.
            return rounded(self.code, number(term.detail, working_type(term.dtype)), term.dtype)
        used = tuple(index.name for axis, index in point.items() if axis in term.variables)
        key = self, term, used, lanes, self.code.stores
        return self.code.recall(key) or self.code.name(self._compute(term, point, lanes), key)

    def combined(self, kind: str, total: Value, term: Term, point: Point, lanes: Lanes) -> Value:
        """A step of a reduction."""
        return operation(kind, total.dtype, total, self._operand(kind, term, point, lanes))

    def position(self, term: Term, point: Point, lanes: Lanes) -> Index:
        if term.kind == "index":
            index: Index = term.detail.substitute(point)
            return index
        if term.kind == "Add" and term.dtype in ("int32", "int64"):
            first, second = (self.position(part, point, lanes) for part in term.operands)
            return first + second
        limits = np.iinfo(term.dtype if term.dtype != "uint64" else "int64")
        return self.code.variable(self.value(term, point, lanes), limits.min, limits.max)

    def _operand(self, kind: str, term: Term, point: Point, lanes: Lanes) -> Value:
        """TVM fuses a product into a sum only if the product has no name."""
        if kind == "Add" and term.kind == "Mul" and term.dtype in dtypes.FLOATS:
            return self._compute(term, point, lanes)
        return self.value(term, point, lanes)

    def _compute(self, term: Term, point: Point, lanes: Lanes) -> Value:
        code, kind, dtype = self.code, term.kind, working_type(term.dtype)
        if kind == "index":
            return code.index(term.detail.substitute(point), lanes.count).cast(dtype)
        if kind == "holds":
            index = term.detail.substitute(point)
            # A border between two vectors is on the same side of all their lanes.
            coarse = index // lanes.count if index.varies else index
            return code.holds(index if coarse.varies else coarse, lanes.count)
        if kind == "load":
            at = [self.position(index, point, lanes) for index in term.operands]
            return self.read(term.detail, at, lanes)
        if kind == "if":
            return self._branch(term, point, lanes)
        if kind == "rounded":
            return from_storage(self._rounded(term, point, lanes), term.dtype)
        if kind == "Add" and (erf := _erf_beside_one(term)):
            x = self.value(erf.operands[0], point, lanes)

            def named(part: Any) -> Any:
                return code.name(Value(part, dtype, x.lanes)).expression

            return Value(gelu.one_plus_erf(x.expression, named, x.lanes), dtype, x.lanes)
        operands = [self._operand(kind, operand, point, lanes) for operand in term.operands]
        if kind == "Cast":
            result = rounded(code, operands[0], term.dtype)
            if dtype in dtypes.FLOATS and term.operands[0].dtype not in dtypes.FLOATS:
                # TVM would go on to bound the float as it does an integer, and fail.
                return Register(code, result, result.lanes).get()
            return result
        if kind == "from_bits":
            return from_storage(operands[0], term.dtype)
        if kind == "call":
            return self._call(term.detail, dtype, operands)
        if kind == "And" and (decided := _decided_conjunction(operands)):
            return decided
        if kind in _DIVISIONS and dtype in dtypes.INTEGERS and lanes.mask and operands[1].lanes > 1:
            operands[1] = operation("Select", dtype, lanes.mask, operands[1], number(1, dtype))
        return operation(kind, dtype, *operands)

    def _rounded(self, term: Term, point: Point, lanes: Lanes) -> Value:
        if not self.code.has_bfloat16:
            return self.value(term.detail, point, lanes)
        x = self.value(term.operands[0], point, lanes)
        instruction, dtype = bfloat16_rounding.instruction(x.lanes), vector_type("uint16", x.lanes)
        return Value(self.code.call(instruction, dtype, x.expression), "uint16", x.lanes)

    def _branch(self, term: Term, point: Point, lanes: Lanes) -> Value:
        test, yes, no = term.operands
        holds = self.value(test, point, lanes)
        if isinstance(holds.expression, tirx.IntImm):
            return self.value(yes if holds.expression.value else no, point, lanes)
        if holds.lanes == 1:
            return self._lazily(
                holds, lambda: self.value(yes, point, lanes), lambda: self.value(no, point, lanes)
            )
        branches = (
            self._in_lanes(yes, point, lanes, holds),
            self._in_lanes(no, point, lanes, operation("Not", "bool", holds)),
        )
        return operation("Select", working_type(term.dtype), holds, *branches)

    def _in_lanes(self, term: Term, point: Point, lanes: Lanes, chosen: Value) -> Value:
        if not term.operands:
            return self.value(term, point, lanes)
        if lanes.mask:
            chosen = operation("Select", "bool", lanes.mask, chosen, number(False, "bool"))
        mask = self.code.name(chosen)
        is_needed = self.code.call(masked_vectors.any_lane(lanes.count), "bool", mask.expression)
        return self._lazily(
            Value(is_needed, "bool"),
            lambda: self.value(term, point, Lanes(lanes.count, mask)),
            lambda: number(0, working_type(term.dtype)),
        )

    def _lazily(self, test: Value, *branches: Callable[[], Value]) -> Value:
        """Statements, since TVM's passes fail on names inside a conditional expression."""
        code, written = self.code, []
        for branch in branches:
            with code.scope() as scope:
                written.append((scope, branch()))
        lanes = max(value.lanes for _, value in written)
        result = Register(code, number(0, written[0][1].dtype), lanes)
        for scope, value in written:
            scope.statements.append(result.assignment(value))
        code.add(tirx.IfThenElse(test.expression, *(scope.as_statement() for scope, _ in written)))
        return result.get()

    def _call(self, operator: Any, dtype: str, operands: list[Value]) -> Value:
        name, lanes = str(operator.name), max((each.lanes for each in operands), default=1)
        if name == "tirx.erf" and dtype in ("float16", "float32"):
            wide = operands[0].cast("float32").expression
            result = self.code.call(
                vector_math.vector_erf(lanes), vector_type("float32", lanes), wide
            )
            return Value(result, "float32", lanes).cast(dtype)
        if name == "tirx.isnan" and operands[0].dtype == "float32":
            # TVM would test each lane alone.
            bits = reinterpreted(operands[0], "uint32")
            size = operation("BitwiseAnd", "uint32", bits, number(_SIZE_BITS, "uint32"))
            return operation("GT", "bool", size, number(_INFINITY, "uint32"))
        if lanes > 1 and not operator.get_attr("TVectorizable"):
            each = [
                self._call(operator, dtype, [lanes_at(x, [n % x.lanes]) for x in operands])
                for n in range(lanes)
            ]
            return Value(tirx.Shuffle([x.expression for x in each], [*range(lanes)]), dtype, lanes)
        self.code.imports.update(vector_math.exp_for(name, dtype, lanes))
        arguments = [operand.spread(lanes) for operand in operands]
        return Value(
            tvm.ir.Call(operator, arguments, ret_ty=vector_type(dtype, lanes)), dtype, lanes
        )


def stored_form(code: Code, block: Block, value: Value) -> Value:
    """An element that is rounded already need not be rounded again."""
    if block.output.dtype == "bfloat16" and _is_exact(block.value):
        return upper_half(value)
    return to_storage(code, value, block.output.dtype)


def _is_exact(term: Term) -> bool:
    if term.kind == "if":
        return all(map(_is_exact, term.operands[1:]))
    return term.kind in ("rounded", "load") or (term.kind == "number" and term.detail == 0)


def operation(kind: str, dtype: str, *operands: Value) -> Value:
    lanes = max(operand.lanes for operand in operands)
    return Value(
        getattr(tirx, kind)(*(operand.spread(lanes) for operand in operands)), dtype, lanes
    )


def lanes_at(value: Value, positions: Sequence[int]) -> Value:
    if value.lanes == 1:
        return value
    return Value(tirx.Shuffle([value.expression], list(positions)), value.dtype, len(positions))


def _erf_beside_one(total: Term) -> Term | None:
    for call, other in (total.operands, total.operands[::-1]):
        is_erf = call.kind == "call" and call.detail.name == "tirx.erf" and call.dtype == "float32"
        if is_erf and other.kind == "number" and other.detail == 1:
            return call
    return None


def _decided_conjunction(operands: list[Value]) -> Value | None:
    for known, other in (operands, operands[::-1]):
        if isinstance(known.expression, tirx.IntImm):
            return other if known.expression.value else known
    return None
